"""The linear layer in XLA, which on a GPU calls cuBLAS."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import fp8, mixed_input
from pallas_kernels.fp8 import Fp8
from pallas_kernels.gate import Activation
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.invariance import in_blocks
from pallas_kernels.matrix import Matrix
from pallas_kernels.mixed_input import GroupQuantized
from pallas_kernels.norm.reference import rms_norm


def linear(
    x: jax.Array,
    weight: Matrix,
    norm: jax.Array | None,
    eps: float,
    bias: jax.Array | None,
    gate: Activation | None,
    residual: jax.Array | None,
    dtype: DTypeLike,
) -> jax.Array:
    if isinstance(weight, GroupQuantized):
        values = mixed_input.dequantize(weight).astype(x.dtype)
    else:
        values = fp8.dequantize(weight) if isinstance(weight, Fp8) else weight

    def apply(x: jax.Array, residual: jax.Array | None) -> jax.Array:
        if norm is not None:
            x = rms_norm(x, norm, eps)
        if isinstance(weight, Fp8):
            x = fp8.round_inputs(x, weight)
        elif isinstance(weight, GroupQuantized) and weight.order is not None:
            # A CPU would take the gather's result transposed, and then sum in 16 bits.
            x = jax.lax.optimization_barrier(mixed_input.in_order(x, weight))
        # Without this a GPU multiplies float32 with ten bits of mantissa.
        precision = "highest" if x.dtype == jnp.float32 else None
        wide = jnp.promote_types(x.dtype, dtype)
        y = jnp.einsum("ti,oi->to", x, values, precision=precision, preferred_element_type=wide)
        y = y.astype(dtype)
        if bias is not None:
            y += bias
        if gate:
            y = apply_gate(y, gate).astype(dtype)
        return y if residual is None else y + residual

    return in_blocks(apply, x, residual)
