"""Cuts a product along its inputs, where its rows alone would leave most of the GPU idle.

Each split leaves a float32 term. XLA adds them up in the kernel that also does what follows.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.matmul.operands import Fused
from pallas_kernels.target import Gpu

MAX_SPLITS = 16
MIN_STEPS = 6  # a shorter loop gains less than adding up costs


def divide(tokens: int, programs: int, width: int, columns: int, gpu: Gpu) -> tuple[int, int]:
    """Returns the number of splits and the inputs of each, for a loop of `columns` a step."""
    steps, most = triton.cdiv(width, columns), min(MAX_SPLITS, gpu.multiprocessors // programs)
    if tokens == 1 or steps < MIN_STEPS or most < 2:  # one token's programs take few rows anyway
        return 1, width
    each = max(2, triton.cdiv(steps, most))
    return triton.cdiv(steps, each), each * columns


@triton.jit
def bounds(WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """Returns the first and end column of this program's split, which is its second index."""
    if SPAN == WIDTH:
        return 0, WIDTH
    else:
        begin = tl.program_id(1) * SPAN
        return begin, tl.minimum(begin + SPAN, WIDTH)


def add_up(terms: jax.Array, fused: Fused, dtype: DTypeLike) -> jax.Array:
    """Sums [splits, tokens, weight rows] to [tokens, outputs]. A lone split is already done."""
    first, *others = jnp.unstack(terms)
    if not others:
        return first
    y = sum(others, first)
    if fused.bias is not None:
        y += fused.bias
    if fused.gate:
        y = apply_gate(y, fused.gate)
    return (y if fused.residual is None else y + fused.residual).astype(dtype)
