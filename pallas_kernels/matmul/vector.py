"""One token's product, which is bound by reading the weights: they are widened, and x is kept."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.fp8 import Fp8
from pallas_kernels.matmul.operands import (
    Fused,
    Shape,
    activate,
    bias_of,
    scales_of,
    summed_biases,
    unpack,
    weight_row,
)
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import widen

# Inputs that a thread takes at a time. With more, x and FP8 weights would be laid out differently.
RUN = 8


class Tiles(NamedTuple):
    """The sizes of a program's work.

    Each thread takes one run of every row. Any other layout would need shared memory.
    """

    rows: int  # of the weight, for each program
    warps: int
    unroll: int


@triton.jit
def per_term(values, terms, COUNT: tl.constexpr, other):
    """Loads `values[terms]` as scalars, which suits whatever layout `terms` has."""
    result = tl.where(terms == 0, tl.load(values), other)
    for term in tl.static_range(1, COUNT):
        result = tl.where(terms == term, tl.load(values + term), result)
    return result


@triton.jit
def _run_scales(scales, experts, block, groups, SHAPE: tl.constexpr, ROWS: tl.constexpr):
    """Loads the scales [ROWS, runs] for the expert and the group of each run."""
    distinct: tl.constexpr = SHAPE.parts if SHAPE.scale_rows * SHAPE.parts >= ROWS else ROWS
    result = tl.full((ROWS, groups.shape[0]), 0.0, tl.float32)
    for lane in tl.static_range(distinct):
        row = weight_row(block * ROWS + lane, SHAPE)
        scale = tl.load(scales_of(scales, experts, row, SHAPE) + groups)
        result = tl.where(tl.arange(0, ROWS)[:, None] % distinct == lane, scale[None, :], result)
    return result


@triton.jit
def finish_rows(
    y,
    experts,
    routing_weights,
    bias,
    residual,
    out,
    SHAPE: tl.constexpr,
    SUMMED: tl.constexpr,
    TERMS: tl.constexpr,
):
    """Applies the bias, the gate and the residual to a program's y [1, rows], and stores it."""
    block, pair = tl.program_id(0), tl.program_id(1)
    rows = weight_row(block * y.shape[1] + tl.arange(0, y.shape[1]), SHAPE)
    if bias is not None and SUMMED:
        y += summed_biases(bias, experts, routing_weights, rows, SHAPE, TERMS)[None, :]
    else:
        if bias is not None and experts is not None:
            bias = bias_of(bias, tl.load(experts + pair), SHAPE)
        y = activate(y, bias, rows, SHAPE)
    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    if residual is not None:
        y += tl.load(residual + outputs, outputs < SHAPE.outputs).to(tl.float32)
    tl.store(out + pair * SHAPE.outputs + outputs, y, outputs < SHAPE.outputs)


@triton.jit
def matrix_vector(
    x,
    weight,
    scales,
    experts,
    norm,
    routing_weights,
    bias,
    residual,
    out,
    SHAPE: tl.constexpr,
    EPS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SUMMED: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
    UNROLL: tl.constexpr,
    NATIVE: tl.constexpr,
):
    """A program takes a few rows of one pair's expert, or adds up those of TERMS pairs.

    The terms lie side by side, each with STEP columns at a time.
    """
    block, pair = tl.program_id(0), tl.program_id(1)
    rows = weight_row(block * ROWS + tl.arange(0, ROWS), SHAPE)
    lanes, runs = tl.arange(0, THREADS * RUN)[None, :], tl.arange(0, THREADS) * RUN
    owners, run_owners = tl.zeros_like(lanes), tl.zeros_like(runs)
    if experts is not None:
        owners = per_term(experts + pair, lanes // STEP, TERMS, -1)
        run_owners = tl.maximum(per_term(experts + pair, runs // STEP, TERMS, -1), 0)
    x += (pair + lanes // STEP) * X_STRIDE
    weight += (owners.to(tl.int64) * (SHAPE.parts * SHAPE.outputs) + rows[:, None]) * SHAPE.inputs

    total = tl.zeros((ROWS, THREADS), tl.float32)
    squares = tl.zeros((1, THREADS * RUN), tl.float32)
    for start in tl.range(0, SHAPE.inputs, STEP, loop_unroll_factor=UNROLL):
        columns = tl.max_contiguous(start + lanes % STEP, (1, RUN))
        inside = owners >= 0
        if SHAPE.inputs % STEP != 0:
            inside &= columns < SHAPE.inputs
        weights = tl.load(weight + columns, inside, 0, eviction_policy="evict_first")
        inputs = tl.load(x + columns, inside, 0.0).to(tl.float32)
        if norm is not None:
            squares += inputs * inputs
            inputs *= tl.load(norm + columns, inside, 0.0).to(tl.float32)
        weights = weights.to(tl.float32) if scales is None else widen(weights, tl.float32, NATIVE)
        part = tl.sum((weights * inputs).reshape(ROWS, THREADS, RUN), axis=2)
        if SHAPE.group is not None:
            groups = tl.minimum((start + runs % STEP) // SHAPE.group, SHAPE.scale_width - 1)
            part *= _run_scales(scales, run_owners, block, groups, SHAPE, ROWS)
        total += part

    if scales is not None and SHAPE.group is None:
        total *= _run_scales(scales, run_owners, block, tl.zeros_like(runs), SHAPE, ROWS)
    if routing_weights is not None:
        total *= per_term(routing_weights + pair, runs // STEP, TERMS, 0.0)[None, :]
    y = tl.sum(total, axis=1)[None, :]
    if norm is not None:  # its factor is one number, so it can wait until after the product
        y *= tl.rsqrt(tl.sum(squares) / SHAPE.inputs + EPS)
    finish_rows(y, experts, routing_weights, bias, residual, out, SHAPE, SUMMED, TERMS)


def choose_tiles(shape: Shape, itemsize: int, terms: int, products: int) -> Tiles:
    """Returns the tiles that were quickest on an H100. `warps` is for each term."""
    warps = min(4, max(1, (shape.inputs & -shape.inputs) // 256), max(1, 8 // terms))
    if itemsize > 1:
        if terms == 1:
            return Tiles(2, warps, 4)
        return Tiles(8 if terms > 4 and shape.outputs > 2048 else 4, warps, 1)
    rows = products * shape.parts * shape.outputs  # with plenty, programs need read little ahead
    if shape.parts == 2 and (rows >= 12288 if shape.group else shape.outputs > 8192):
        return Tiles(4 if shape.group else 8, 1, 1)
    if shape.group and rows >= 8192 and shape.inputs <= 2048:
        return Tiles(8, min(2, warps), 4)
    if shape.group and rows < 8192 and (shape.parts == 2 or shape.inputs > 4096):
        return Tiles(4, warps, 8)
    if shape.group is None and shape.outputs > shape.inputs and shape.parts == 1:
        return Tiles(8, warps, 1)
    return Tiles(4, warps, 1 if shape.group else 4)


def multiply(
    x: jax.Array,
    weight: jax.Array | Fp8,
    fused: Fused,
    dtype: DTypeLike,
    gpu: Gpu,
    experts: jax.Array | None = None,
    *,
    summed: bool = False,
) -> jax.Array:
    """Multiplies x [1, in] to [1, out].

    With `experts` [1, pairs], x may have a row for each pair, and the result has unless `summed`.
    A sum has no gate, and its routing weights also multiply the experts' biases.
    """
    assert not (summed and fused.gate)
    values, scales, shape = unpack(weight, fused.gate)
    pairs = 1 if experts is None else experts.size
    terms = pairs if summed else 1
    tiles = choose_tiles(shape, values.dtype.itemsize, terms, pairs // terms)
    run = min(RUN, shape.group or RUN)
    step, warps = 32 * tiles.warps * run, min(32, tiles.warps * triton.next_power_of_2(terms))
    (y,) = triton_launch.launch(
        matrix_vector,
        *(
            x,
            values,
            scales,
            experts,
            fused.norm,
            fused.routing_weights,
            fused.bias,
            fused.residual,
        ),
        outputs=[jax.ShapeDtypeStruct((pairs // terms, shape.outputs), dtype)],
        grid=(triton.cdiv(shape.parts * shape.outputs, tiles.rows), pairs // terms),
        gpu=gpu,
        num_warps=warps,
        num_stages=1,
        SHAPE=shape,
        EPS=fused.eps,
        X_STRIDE=shape.inputs if len(x) > 1 else 0,
        SUMMED=summed,
        TERMS=terms,
        ROWS=tiles.rows,
        THREADS=32 * tiles.warps * triton.next_power_of_2(terms),
        RUN=run,
        STEP=step,
        UNROLL=min(tiles.unroll, triton.cdiv(shape.inputs, step)),
        NATIVE=gpu.has_fp8,
    )
    return y
