"""The linear layer on packed weights, which it unpacks in registers as it streams them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.gate import count_parts
from pallas_kernels.matmul import splits
from pallas_kernels.matmul.operands import Fused, Shape, activate, weight_row
from pallas_kernels.norm import rms_norm
from pallas_kernels.packed import RAISED, Packed, quarter_of
from pallas_kernels.target import Gpu

# `unpack` on two words at once. A lop3 of 0xEA is (x & mask) | rest. An A100 has no bfloat16 mul.
_UNPACK = tl.constexpr(f"""{{
    .reg .b32 part, rest, factor, zero;
    shl.b32 part, $6, 1;
    and.b32 rest, part, 0x80008000;
    shr.u32 part, $6, 11;
    lop3.b32 rest, part, 0x00070007, rest, 0xEA;
    shr.u32 part, $5, 8;
    lop3.b32 rest, part, 0x00780078, rest, 0xEA;
    shr.u32 part, $4, 4;
    lop3.b32 $3, part, 0x07800780, rest, 0xEA;
    and.b32 $0, $4, 0x87FF87FF;
    and.b32 $1, $5, 0x87FF87FF;
    and.b32 $2, $6, 0x87FF87FF;
    mov.b32 factor, {(RAISED + 127 << 7) * 0x10001};
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, $0, factor, zero;
    fma.rn.bf16x2 $1, $1, factor, zero;
    fma.rn.bf16x2 $2, $2, factor, zero;
    fma.rn.bf16x2 $3, $3, factor, zero;
}}""")


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the weight
    columns: int  # of each quarter
    warps: int
    stages: int
    unroll: int | None = None


@triton.jit
def _load(pointers, columns, END: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr):
    if WHOLE:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < END, 0, eviction_policy=EVICT)


@triton.jit
def packed_linear(
    x,
    words,
    norm,
    bias,
    residual,
    num_tokens,
    out,
    SHAPE: tl.constexpr,
    QUARTER: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    TILES: tl.constexpr,
):
    """Multiplies by some rows of a packed weight.

    Only one token may have a `norm`. A split takes SPAN columns of each quarter.
    """
    block, lanes = tl.program_id(0), tl.arange(0, TILES.tokens)[:, None]
    rows = weight_row(block * TILES.rows + tl.arange(0, TILES.rows), SHAPE)
    scales = words + SHAPE.parts * SHAPE.outputs * 3 * QUARTER + rows
    words += rows.to(tl.int64)[:, None] * (3 * QUARTER)
    x += tl.minimum(lanes, num_tokens - 1) * SHAPE.inputs
    whole: tl.constexpr = SHAPE.inputs == 4 * QUARTER and QUARTER % TILES.columns == 0

    total = tl.full(
        (TILES.rows, TILES.columns if TILES.tokens == 1 else TILES.tokens), 0.0, tl.float32
    )
    squares = tl.full((1, TILES.columns), 0.0, tl.float32)
    begin, end = splits.bounds(QUARTER, SPAN)
    for start in tl.range(
        begin, end, TILES.columns, num_stages=TILES.stages, loop_unroll_factor=TILES.unroll
    ):
        columns = start + tl.arange(0, TILES.columns)[None, :]
        a = _load(words, columns, QUARTER, whole, "evict_first")
        b = _load(words + QUARTER, columns, QUARTER, whole, "evict_first")
        c = _load(words + 2 * QUARTER, columns, QUARTER, whole, "evict_first")
        kinds: tl.constexpr = (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16)
        quarters = tl.inline_asm_elementwise(
            _UNPACK, "=r,=r,=r,=r,r,r,r", [a, b, c], kinds, True, 2
        )
        for part in tl.static_range(4):
            own = part * QUARTER + columns
            inputs = _load(x, own, min(SHAPE.inputs, (part + 1) * QUARTER), whole, "")
            if TILES.tokens == 1:
                inputs = inputs.to(tl.float32)
                if norm is not None:
                    squares += inputs * inputs
                    inputs *= _load(norm, own, SHAPE.inputs, whole, "").to(tl.float32)
                total += quarters[part].to(tl.float32) * inputs
            else:
                total = tl.dot(quarters[part], inputs.T, total)

    if TILES.tokens == 1:
        total = tl.sum(total, axis=1, keep_dims=True)
        if norm is not None:
            total *= tl.rsqrt(tl.sum(squares) / SHAPE.inputs + EPS)
    scale = tl.load(scales).to(tl.bfloat16, bitcast=True).to(tl.float32)
    y = activate(total.T * scale[None, :], bias, rows, SHAPE)
    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    offsets = (tl.program_id(1) * num_tokens + lanes) * SHAPE.outputs + outputs
    inside = (lanes < num_tokens) & (outputs < SHAPE.outputs)
    if residual is not None:
        y += tl.load(residual + offsets, inside).to(tl.float32)
    tl.store(out + offsets, y, inside)


def choose_tiles(tokens: int, rows: int, quarter: int, gpu: Gpu) -> Tiles:
    """Returns the tiles that were quickest on an H100, for models of 1B and 8B weights."""
    widest, is_tall = max(16, triton.next_power_of_2(quarter)), rows > 64 * gpu.multiprocessors
    if tokens > 32 and is_tall and gpu.compute_capability == 90:  # or x outweighs the weights
        return Tiles(64, 128, min(64, widest), 8, 3)
    if 1 < tokens <= 8 and quarter >= 1024 and rows >= 4096 and gpu.compute_capability == 90:
        return Tiles(8, 32, 128, 2, 3 if is_tall else 4)  # so many programs that none is split
    if tokens > 1:
        is_deep = not is_tall and (tokens <= 32 or gpu.compute_capability >= 90)  # or it cannot fit
        stages = (4 if is_deep else 3) if gpu.roomy else 2
        return Tiles(max(16, triton.next_power_of_2(tokens)), 64, min(64, widest), 4, stages)
    if 256 < quarter <= 320:  # nearly half of a wide tile's lanes would be masked
        return Tiles(1, 4 if is_tall and rows <= 65536 else 2, 64, 1, 1, unroll=5)
    if is_tall:
        columns = min(1024, widest)
        is_sparse = rows > 65536 and 4 * quarter < 3 * columns  # many lanes are masked
        each = (4096 if is_sparse else 2048) // max(256, columns)
    else:  # as few warps for each program as still fill the GPU
        columns = min(
            widest, 256 if rows >= 4096 or quarter <= 512 else 512 if rows >= 2048 else 1024
        )
        each = 2
    return Tiles(1, each, columns, max(1, columns // 256), 1)


def multiply(x: jax.Array, weight: Packed, fused: Fused, dtype: DTypeLike, gpu: Gpu) -> jax.Array:
    tokens, rows, quarter = len(x), weight.shape[0], quarter_of(weight.inputs)
    if fused.norm is not None and tokens > 1:  # every program repeating it costs more than a kernel
        x, fused = rms_norm(x, fused.norm, fused.eps, gpu=gpu), fused._replace(norm=None)
    tiles = choose_tiles(tokens, rows, quarter, gpu)
    programs = triton.cdiv(rows, tiles.rows)
    count, span = splits.divide(tokens, programs, quarter, tiles.columns, gpu)
    own, kind = (fused, dtype) if count == 1 else (Fused(), jnp.float32)
    parts = count_parts(own.gate)
    (terms,) = triton_launch.launch(
        packed_linear,
        *(x, weight.words, own.norm, own.bias, own.residual, tokens),
        outputs=[jax.ShapeDtypeStruct((count, tokens, rows // parts), kind)],
        grid=(programs, count),
        gpu=gpu,
        num_warps=tiles.warps,
        SHAPE=Shape(weight.inputs, rows // parts, parts, own.gate),
        QUARTER=quarter,
        SPAN=span,
        EPS=own.eps,
        TILES=tiles,
    )
    return splits.add_up(terms, fused, dtype)
