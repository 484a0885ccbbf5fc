"""The tiled product. Each tile of tokens has its own expert, and a dense layer is one expert.

Tiles gather their rows of x and scatter their results, so no sorted copy is ever made.
"""

from typing import Any

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.fp8 import Fp8
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.matmul import rounding
from pallas_kernels.matmul.operands import Fused, activate, bias_of, scales_of, unpack, weight_row
from pallas_kernels.matmul.rounding import MIN_GROUP, Rounded, takes_fp8
from pallas_kernels.matmul.tiles import choose_tiles
from pallas_kernels.norm import rms_norm
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import narrow, scale_for, widen

type Grouping = tuple[jax.Array, jax.Array]  # each tile's pairs [tiles, tile] and expert [tiles]

_MIN_GROUP, _FP8_POINTER = tl.constexpr(MIN_GROUP), tl.constexpr(tl.pointer_type(tl.float8e4nv))


@triton.jit
def _load(pointers, columns, live, SHAPE: tl.constexpr, TILES: tl.constexpr):
    if SHAPE.inputs % TILES.columns != 0:
        live = columns < SHAPE.inputs if live is None else live & (columns < SHAPE.inputs)
    if live is None:
        return tl.load(pointers + columns)
    else:
        return tl.load(pointers + columns, live, 0.0)


@triton.jit
def _dot(x, weights, total, TILES: tl.constexpr):
    if TILES.swapped:
        return tl.dot(weights, x.T, total, input_precision="ieee")
    else:
        return tl.dot(x, weights.T, total, input_precision="ieee")


@triton.jit
def _group_scales(scales, expert, block, group, SHAPE: tl.constexpr, TILES: tl.constexpr):
    """Loads a group's scales [rows]. One that holds for a whole tile is applied only once."""
    outputs: tl.constexpr = TILES.rows // SHAPE.parts
    if SHAPE.scale_rows < outputs:
        rows = weight_row(block * TILES.rows + tl.arange(0, TILES.rows), SHAPE)
        return tl.load(scales_of(scales, expert, rows, SHAPE) + group)
    else:
        first = tl.load(scales_of(scales, expert, block * outputs, SHAPE) + group)
        second = first
        if SHAPE.parts == 2:
            up = block * outputs + SHAPE.outputs
            second = tl.load(scales_of(scales, expert, up, SHAPE) + group)
        return tl.where(tl.arange(0, TILES.rows) % 2 == 0, first, second)


@triton.jit
def tile_and_block(SHAPE: tl.constexpr, TILES: tl.constexpr):
    """Returns this program's tile of tokens and block of weight rows."""
    blocks: tl.constexpr = (SHAPE.parts * SHAPE.outputs + TILES.rows - 1) // TILES.rows
    first_tile = tl.program_id(0) // (TILES.band * blocks) * TILES.band
    band = tl.minimum(TILES.band, tl.num_programs(0) // blocks - first_tile)
    in_band = tl.program_id(0) % (TILES.band * blocks)
    return first_tile + in_band % band, in_band // band


@triton.jit
def grouped_matmul(
    x,
    x_scales,
    weight,
    scales,
    grouping,
    routing_weights,
    bias,
    residual,
    num_pairs,
    out,
    out_scales,
    SHAPE: tl.constexpr,
    REPEATS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILES: tl.constexpr,
):
    """Multiplies a tile of tokens, or of one expert's pairs.

    Each row of x serves REPEATS pairs, and each tile of the grouping is SPLITS of ours.

    Given `out_scales`, it rounds its result to FP8.
    """
    blocks: tl.constexpr = (SHAPE.parts * SHAPE.outputs + TILES.rows - 1) // TILES.rows
    tile, block = tile_and_block(SHAPE, TILES)
    pairs = tile * TILES.tokens + tl.arange(0, TILES.tokens)
    if grouping is None:
        expert, live = tl.zeros_like(tile), pairs < num_pairs
    else:
        expert, pairs = tl.load(grouping[1] + tile // SPLITS), tl.load(grouping[0] + pairs)
        if tl.load(grouping[0] + tile * TILES.tokens) < 0:
            return
        live = pairs >= 0
    tokens = tl.where(live, pairs, 0) // REPEATS
    rows = weight_row(block * TILES.rows + tl.arange(0, TILES.rows), SHAPE)
    if x_scales is not None:  # casting the values instead would take them through registers
        x, weight = x.to(_FP8_POINTER), weight.to(_FP8_POINTER)
    x += tokens.to(tl.int64)[:, None] * SHAPE.inputs
    weight += (expert.to(tl.int64) * (SHAPE.parts * SHAPE.outputs) + rows[:, None]) * SHAPE.inputs

    total = tl.full((TILES.tokens, TILES.rows), 0.0, tl.float32)
    if TILES.swapped:
        total = tl.full((TILES.rows, TILES.tokens), 0.0, tl.float32)
    for start in tl.range(0, SHAPE.inputs, TILES.columns, num_stages=TILES.stages):
        columns = start + tl.arange(0, TILES.columns)[None, :]
        inputs = _load(x, columns, live[:, None], SHAPE, TILES)
        weights = _load(weight, columns, None, SHAPE, TILES)
        if scales is not None and x_scales is None:
            weights = widen(weights, inputs.dtype, False)

        if SHAPE.group is None:
            total = _dot(inputs, weights, total, TILES)
        elif SHAPE.group < _MIN_GROUP:  # only awkward shards: each weight finds its own scale
            groups = tl.minimum(columns // SHAPE.group, SHAPE.scale_width - 1)
            weights *= tl.load(scales_of(scales, expert, rows[:, None], SHAPE) + groups)
            total = _dot(inputs, weights.to(inputs.dtype), total, TILES)
        else:
            group = start // SHAPE.group
            factor = _group_scales(scales, expert, block, group, SHAPE, TILES)
            factor = factor[:, None] if TILES.swapped else factor[None, :]
            if x_scales is not None:
                own = tl.load(x_scales + tokens * SHAPE.scale_width + group)
                factor *= own[None, :] if TILES.swapped else own[:, None]
            total += _dot(inputs, weights, None, TILES) * factor

    y = total.T if TILES.swapped else total
    if scales is not None and SHAPE.group is None:
        y *= tl.load(scales_of(scales, expert, rows, SHAPE))[None, :]
        if x_scales is not None:
            y *= tl.load(x_scales + tokens)[:, None]
    if routing_weights is not None:
        y *= tl.load(routing_weights + pairs, live)[:, None]
    if bias is not None and grouping is not None:
        bias = bias_of(bias, expert, SHAPE)
    y = activate(y, bias, rows, SHAPE)

    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    offsets = pairs.to(tl.int64)[:, None] * SHAPE.outputs + outputs
    inside = live[:, None] & (outputs < SHAPE.outputs)
    if residual is not None:
        y = y.to(out.dtype.element_ty) + tl.load(residual + offsets, inside)
    if out_scales is not None:
        scale = scale_for(tl.max(tl.abs(y), axis=1))
        tl.store(out_scales + pairs * blocks + block, scale, live)
        y = narrow(y * (1.0 / scale)[:, None], True)
    tl.store(out + offsets, y, inside)


def multiply_for(
    following: jax.Array | Fp8 | None,
    x: jax.Array | Rounded,
    weight: jax.Array | Fp8,
    fused: Fused,
    dtype: DTypeLike,
    gpu: Gpu,
    grouping: Grouping | None = None,
    pairs: int | None = None,
) -> jax.Array | Rounded:
    """As `multiply`. It rounds the result for the `following` weight, if a tile holds a group."""
    if not isinstance(x, Rounded):
        if isinstance(weight, Fp8) and takes_fp8(weight, gpu):
            x = rounding.round_for(weight, x, fused.norm, fused.eps, gpu)
        elif fused.norm is not None:
            x = rms_norm(x, fused.norm, fused.eps, gpu=gpu)
    inputs, x_scales = x if isinstance(x, Rounded) else (x, None)
    values, scales, shape = unpack(weight, fused.gate)
    pairs = pairs or len(inputs)
    groups, tokens = (1, pairs) if grouping is None else grouping[0].shape
    sizes = (inputs.dtype.itemsize, values.dtype.itemsize)
    tiles = choose_tiles(groups, tokens, shape, *sizes, gpu)
    splits = triton.cdiv(tokens, tiles.tokens)
    if grouping is not None:  # only one expert's tiles share weights
        tiles = tiles._replace(band=min(tiles.band, max(4, pairs // len(values) // tiles.tokens)))

    outputs = [jax.ShapeDtypeStruct((pairs, shape.outputs), dtype)]
    if isinstance(following, Fp8) and takes_fp8(following, gpu) and not batch_invariant.value:
        measured = following.input_scale is None and following.input_cap is None
        if measured and following.group == tiles.rows // shape.parts:
            outputs = rounding.outputs_for(pairs, following)
    unused: dict[str, Any] = {} if len(outputs) == 2 else {"out_scales": None}
    results = triton_launch.launch(
        grouped_matmul,
        *(inputs, x_scales, values, scales, grouping and tuple(grouping)),
        *(fused.routing_weights, fused.bias, fused.residual, None if grouping else pairs),
        outputs=outputs,
        grid=(groups * splits * triton.cdiv(shape.parts * shape.outputs, tiles.rows),),
        gpu=gpu,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        SHAPE=shape,
        REPEATS=pairs // len(inputs),
        SPLITS=splits,
        TILES=tiles,
        **unused,
    )
    return Rounded(*results) if len(results) == 2 else results[0]


def multiply(
    x: jax.Array | Rounded,
    weight: jax.Array | Fp8,
    fused: Fused,
    dtype: DTypeLike,
    gpu: Gpu,
    grouping: Grouping | None = None,
    pairs: int | None = None,
) -> jax.Array:
    """Multiplies x [tokens, in] to [tokens, out] or, with a grouping of `pairs`, [pairs, out]."""
    y = multiply_for(None, x, weight, fused, dtype, gpu, grouping, pairs)
    assert not isinstance(y, Rounded)
    return y
