"""Rounds activations to FP8 for the tensor cores, with the RMSNorm before in the same pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.fp8 import Fp8
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import narrow, scale_for

MIN_GROUP = 32  # the depth of one FP8 instruction


class Rounded(NamedTuple):
    values: jax.Array  # uint8 [rows, in]
    scales: jax.Array  # float32 [rows, groups], in the groups of the weight that they are for


def takes_fp8(weight: jax.Array | Fp8, gpu: Gpu) -> bool:
    """Whether it goes to FP8 tensor cores. Other FP8 weights are widened in the kernel."""
    if not isinstance(weight, Fp8) or not gpu.has_fp8:
        return False
    return weight.rounds_inputs and (weight.group or MIN_GROUP) >= MIN_GROUP


@triton.jit
def round_to_fp8(
    x,
    norm,
    fixed_scale,
    num_rows,
    values,
    scales,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Eight at a time suits both types, so nothing goes through shared memory.
    columns = tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    y = tl.load(x + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(y * y, axis=1, keep_dims=True) / WIDTH + EPS)
        y *= tl.load(norm + columns, columns < WIDTH, 0.0).to(tl.float32)

    y = y.reshape(ROWS, COLUMNS // GROUP, GROUP)
    if fixed_scale is None:
        peak = tl.max(tl.abs(y), axis=2)
        scale = scale_for(peak if CAP is None else tl.minimum(peak, CAP))
    else:
        scale = tl.zeros((ROWS, COLUMNS // GROUP), tl.float32) + tl.load(fixed_scale)
    rounded = narrow(y * (1.0 / scale)[:, :, None], True).reshape(ROWS, COLUMNS)
    tl.store(values + rows * WIDTH + columns, rounded, inside)
    groups, count = tl.arange(0, COLUMNS // GROUP)[None, :], tl.cdiv(WIDTH, GROUP)
    tl.store(scales + rows * count + groups, scale, (rows < num_rows) & (groups < count))


def outputs_for(rows: int, weight: Fp8) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct((rows, weight.shape[-1]), jnp.uint8),
        jax.ShapeDtypeStruct((rows, weight.scales.shape[-1]), jnp.float32),
    ]


def round_for(weight: Fp8, x: jax.Array, norm: jax.Array | None, eps: float, gpu: Gpu) -> Rounded:
    count, width = x.shape
    columns = triton.next_power_of_2(width)
    many = count > 8 * gpu.multiprocessors and not batch_invariant.value
    rows = max(1, 4096 // columns) if many else 1
    values, scales = triton_launch.launch(
        round_to_fp8,
        *(x, norm, weight.input_scale, count),
        outputs=outputs_for(count, weight),
        grid=(triton.cdiv(count, rows),),
        gpu=gpu,
        num_warps=min(16, max(4, columns // 1024)),
        WIDTH=width,
        EPS=eps,
        CAP=weight.input_cap,
        GROUP=min(columns, weight.group or columns),
        ROWS=rows,
        COLUMNS=columns,
    )
    return Rounded(values, scales)
