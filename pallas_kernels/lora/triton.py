"""LoRA's two products. A program takes one segment, and loops to that segment's own rank."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from pallas_kernels import triton_launch
from pallas_kernels.gate import Activation
from pallas_kernels.gate.triton import bounded, damping
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.lora_pool.pool import BLOCK, locate, look_up, operands, sizes
from pallas_kernels.lora_pool.segments import RANK_BLOCK
from pallas_kernels.target import Gpu


class Tiles(NamedTuple):
    columns: int
    warps: int
    stages: int = 1
    splits: int = 1


@triton.jit
def _in_low(token, part, split, SIZES: tl.constexpr):
    return ((token * SIZES.parts + part) * SIZES.splits + split) * SIZES.padded_rank


@triton.jit
def _window(first, WIDTH: tl.constexpr, TOTAL: tl.constexpr):
    if first is None:
        return 0
    elif WIDTH % 8 == 0 and TOTAL % 8 == 0:
        return tl.load(first) // 8 * 8  # it is a multiple already, and now the compiler knows
    else:
        return tl.load(first)


@triton.jit
def lora_shrink(
    x,
    adapters,
    members,
    first_input,
    low,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    REPEATS: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    SHARE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    segment, split = tl.program_id(0), tl.program_id(1)
    tokens = look_up(members + segment * TILE + tl.arange(0, TILE))[:, None]
    a, rank = locate(adapters, segment, tl.num_programs(0), SIZES)
    x += (tokens // REPEATS).to(tl.int64) * WIDTH + _window(first_input, SIZES.inputs, WIDTH)
    # All parts go through one product, so that x is read once.
    parts = tl.arange(0, LANES) // BLOCK
    low += _in_low(tokens, parts[None, :], split, SIZES)
    for block in range(0, rank, BLOCK):
        rows = block + tl.arange(0, LANES) % BLOCK
        pointers = a + (rows.to(tl.int64) * SIZES.lora_pool_columns + parts * SIZES.inputs)[:, None]
        live = ((rows < rank) & (parts < SIZES.parts))[:, None]
        total = tl.zeros((TILE, LANES), tl.float32)
        for start in tl.range(0, SHARE, COLUMNS, num_stages=STAGES):
            columns = split * SHARE + start + tl.arange(0, COLUMNS)[None, :]
            inputs = tl.load(x + columns, (tokens >= 0) & (columns < SIZES.inputs), 0.0)
            weights = tl.load(pointers + columns, live & (columns < SIZES.inputs), 0.0)
            total = tl.dot(inputs, weights.T, total, input_precision="ieee")
        tl.store(low + rows[None, :], total, (tokens >= 0) & (parts < SIZES.parts)[None, :])


@triton.jit
def _block_product(total, low, b, block, rank, live, inside, SIZES: tl.constexpr):
    rows = block + tl.arange(0, BLOCK)
    pointers = b + rows.to(tl.int64)[:, None] * SIZES.lora_pool_columns
    weights = tl.load(pointers, (rows < rank)[:, None] & inside, 0.0)
    # One load for all splits: each separate one would take its own trip through shared memory.
    splits = tl.arange(0, SIZES.padded_splits)[None, :, None]
    pointers = low[:, :, None] + _in_low(0, 0, splits, SIZES) + rows[None, None, :]
    pieces = tl.load(pointers, live[:, :, None] & (splits < SIZES.splits) & (block < rank), 0.0)
    reduced = tl.sum(pieces, axis=1).to(weights.dtype)
    return tl.dot(reduced, weights, total, input_precision="ieee")


@triton.jit
def _add_term(total, low, b, rank, live, inside, SIZES: tl.constexpr):
    total = _block_product(total, low, b, 0, rank, live, inside, SIZES)
    if SIZES.max_rank > BLOCK:
        for block in range(BLOCK, rank, BLOCK):
            total = _block_product(total, low, b, block, rank, live, inside, SIZES)
    return total


@triton.jit
def lora_expand(
    low,
    adapters,
    members,
    first_output,
    y,
    gated,
    GATE: tl.constexpr,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Adds to y in place or, given `gated`, writes there the gated sum."""
    block, segment = tl.program_id(0), tl.program_id(1)
    tokens = look_up(members + segment * TILE + tl.arange(0, TILE))[:, None]
    a, rank = locate(adapters, segment, tl.num_programs(1), SIZES)
    if gated is None:
        if rank == 0:
            return
    live = tokens >= 0

    # No block of columns spans two parts.
    past_first = block - tl.cdiv(SIZES.first, COLUMNS)
    per_part: tl.constexpr = (SIZES.other + COLUMNS - 1) // COLUMNS
    part = tl.where(past_first < 0, 0, 1 + past_first // per_part)
    columns = tl.where(part == 0, block, past_first % per_part) * COLUMNS
    columns += tl.arange(0, COLUMNS)[None, :]
    inside = columns < tl.where(part == 0, SIZES.first, SIZES.other)
    columns += tl.where(part == 0, 0, SIZES.first + (part - 1) * SIZES.other)

    y += tokens.to(tl.int64) * WIDTH + _window(first_output, SIZES.first, WIDTH) + columns
    b = a + SIZES.parts * SIZES.inputs + columns
    low += _in_low(tokens, part, 0, SIZES)
    base = tl.load(y, live & inside, 0.0)
    zero = tl.zeros((TILE, COLUMNS), tl.float32)
    if gated is None:
        tl.store(y, base + _add_term(zero, low, b, rank, live, inside, SIZES), live & inside)
    else:
        up = tl.load(y + SIZES.first, live & inside, 0.0)
        gate = base + _add_term(zero, low, b, rank, live, inside, SIZES)
        low, b = low + _in_low(0, 1, 0, SIZES), b + SIZES.first
        up += _add_term(zero, low, b, rank, live, inside, SIZES)
        gate, up = bounded(gate, up, GATE)
        gated += tokens.to(tl.int64) * SIZES.first + columns
        tl.store(gated, gate * up / damping(gate, GATE), live & inside)


def _fitted(columns: int, width: int) -> int:
    return min(columns, max(16, next_power_of_2(width)))


def shrink_tiles(tokens: int, tile: int, inputs: int, itemsize: int, gpu: Gpu) -> Tiles:
    """Returns the tiles for A x. With few tokens, the inputs are split to fill the GPU."""
    columns = _fitted((256 if tile > 16 else 512) // itemsize, inputs)
    wanted = 8 if batch_invariant.value else 2 * gpu.multiprocessors // max(8, tokens // tile)
    return Tiles(columns, 4, 3, max(1, min(wanted, 8, inputs // columns)))


def expand_tiles(tile: int, outputs: int) -> Tiles:
    return Tiles(_fitted(128 if tile > 16 else 256, outputs), 4)


def shrink(x: jax.Array, adapters: Adapters, rows: int, gpu: Gpu) -> jax.Array:
    members, parts = adapters.segments.tokens, len(adapters.outputs)
    segments, tile = members.shape
    spread = members.size if adapters.experts > 1 else rows  # pairs seldom fill their tiles
    tiles = shrink_tiles(spread, tile, adapters.inputs, x.dtype.itemsize, gpu)
    share = cdiv(adapters.inputs, tiles.splits * tiles.columns) * tiles.columns
    splits = cdiv(adapters.inputs, share)
    (low,) = triton_launch.launch(
        lora_shrink,
        *(x, operands(adapters), members, adapters.first_input),
        outputs=[jax.ShapeDtypeStruct((rows, parts, splits, adapters.padded_rank), jnp.float32)],
        grid=(segments, splits),
        gpu=gpu,
        num_warps=tiles.warps,
        num_stages=1,
        SIZES=sizes(adapters, splits),
        WIDTH=x.shape[1],
        REPEATS=rows // len(x),
        TILE=tile,
        LANES=RANK_BLOCK * next_power_of_2(parts),
        SHARE=share,
        COLUMNS=tiles.columns,
        STAGES=tiles.stages,
    )
    return low


def expand(
    y: jax.Array, low: jax.Array, adapters: Adapters, gate: Activation | None, gpu: Gpu
) -> jax.Array:
    gated = gate is not None
    members, widths = adapters.segments.tokens, adapters.outputs[: 1 if gated else None]
    segments, tile = members.shape
    tiles = expand_tiles(tile, sum(widths))
    halved = jax.ShapeDtypeStruct((len(y), widths[0]), y.dtype)
    result: dict[str, Any] = {"outputs": [halved]} if gated else {"updates": [y], "gated": None}
    (y,) = triton_launch.launch(
        lora_expand,
        *(low, operands(adapters), members, adapters.first_output, *[y] * gated),
        **result,
        grid=(sum(cdiv(width, tiles.columns) for width in widths), segments),
        gpu=gpu,
        num_warps=tiles.warps,
        num_stages=1,
        GATE=gate,
        SIZES=sizes(adapters, low.shape[2]),
        WIDTH=y.shape[1],
        TILE=tile,
        COLUMNS=tiles.columns,
    )
    return y
