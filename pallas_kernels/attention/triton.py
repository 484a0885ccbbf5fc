"""Paged attention as two Triton kernels around one inner loop.

`decode_attention` gives each token its own programs, split along the context when there are too
few to fill the GPU. `prefill_attention` takes a block of tokens at a time. Either is right for any
token, and `num_decodes` only says where one hands over to the other. In both, the query heads that
share a KV head are rows of one tile, so that they read its pages once.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.tiles import (
    Heads,
    Tiles,
    count_splits,
    decode_tiles,
    invariant_tiles,
    prefill_tiles,
)
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import widen

# A batch this small is left to the decode kernel, which saves a launch in every layer.
MAX_DECODE_ONLY_TOKENS = 32
MAX_MERGED_VALUES = 2048  # by one program


@triton.jit
def _first_visible(positions, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    if WINDOW is None:
        return 0
    elif CHUNKED:
        return positions // WINDOW * WINDOW
    else:
        return tl.maximum(positions - WINDOW + 1, 0)


@triton.jit
def _last_visible(horizons, tokens, position):
    """Padding sees nothing, whatever its horizon."""
    return position if horizons is None else tl.where(position < 0, -1, tl.load(horizons + tokens))


@triton.jit
def _shared(x):
    """x itself. Without this Triton widens x in each warp that multiplies by it, and gathers its
    bytes one at a time. With it, the warps widen a part each and share the result."""
    if x.dtype == tl.float32:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)


@triton.jit
def _widen_keys(keys, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Keeps the NaN that marks a failed token, which `widen` may turn into 480."""
    keys = widen(keys, dtype, NATIVE)
    if not NATIVE:
        # Only that, of all FP8 values, overflows here. Infinity times zero is NaN.
        largest: tl.constexpr = 65504.0 if dtype == tl.float16 else 3.4e38
        keys = tl.fma(keys * (largest / 464), tl.zeros_like(keys), keys)
    return keys


@triton.jit
def _attend(
    softmax,
    q,
    scale,
    positions,
    horizons,
    cache,
    pages,
    begin,
    end,
    gap,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    SHARE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Adds keys [begin, end) to a running softmax. Unless MASKED, every row sees them all.

    A `gap` is the start and the length of some to leave out.
    """
    peak, total, values = softmax
    dims = tl.arange(0, q.shape[1])[None, :]
    for step in range(begin, end if gap is None else end - gap[1], KEYS):
        start = step if gap is None else step + tl.where(step < gap[0], 0, gap[1])
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        if MASKED:
            page = tl.load(pages + keys // PAGE, keys < end, 0)
            mask = (keys < end)[:, None] & (dims < DIM)
        else:
            page = tl.load(pages + keys // PAGE)
            mask = dims < DIM
        row = page.to(tl.int64) * (KV_HEADS * 2 * PAGE * DIM) + (keys % PAGE) * DIM
        k = tl.load(cache + row[:, None] + dims, mask, 0.0)
        if k.dtype == tl.uint8:
            k = _widen_keys(k, q.dtype, NATIVE)
            if SHARE and q.shape[0] > 16:  # with fewer rows, each warp has keys of its own
                k = _shared(k)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if MASKED:
            visible = keys[None, :] <= (positions if horizons is None else horizons)[:, None]
            if WINDOW is not None:
                visible &= keys[None, :] >= _first_visible(positions, WINDOW, CHUNKED)[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        v = tl.load(cache + PAGE * DIM + row[:, None] + dims, mask, 0.0)
        if v.dtype == tl.uint8:
            v = widen(v, q.dtype, NATIVE)
            if SHARE:
                v = _shared(v)
        values = tl.dot(weights.to(v.dtype), v, values * decay[:, None], input_precision="ieee")
    return peak, total, values


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr):
    # A finite peak, so that a row which sees nothing in a block does not become NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit
def _average(values, total, cache_scales):
    value_scale = 1.0 if cache_scales is None else tl.load(cache_scales + 1)
    return values * (value_scale / tl.where(total == 0.0, 1.0, total))


@triton.jit
def decode_attention(
    queries,
    cache,
    slots,
    positions,
    horizons,
    page_table,
    cache_scales,
    num_decodes,
    out,
    log_totals,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    SHARE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    kv_head, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if num_decodes is not None:
        if token >= tl.load(num_decodes):
            return
    position = tl.load(positions + token)
    horizon = _last_visible(horizons, token, position)
    pages = page_table + tl.load(slots + token) * TABLE_WIDTH
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    heads = (token * KV_HEADS + kv_head) * GROUP + rows
    mask = (rows < GROUP)[:, None] & (dims < DIM)
    q = tl.load(queries + heads[:, None] * DIM + dims, mask, 0.0)
    scale = SCALE if cache_scales is None else SCALE * tl.load(cache_scales)

    first = _first_visible(position, WINDOW, CHUNKED) // KEYS * KEYS
    share = tl.cdiv(horizon + 1 - first, SPLITS * KEYS) * KEYS
    begin = first + split * share
    end = tl.minimum(begin + share, horizon + 1)
    peak, total, values = _attend(
        *(_empty_softmax(ROWS, DIM_BLOCK), q, scale, tl.full((ROWS,), 0, tl.int32) + position),
        None if horizons is None else tl.full((ROWS,), 0, tl.int32) + horizon,
        *(cache + kv_head * 2 * PAGE * DIM, pages, begin, end, None),
        *(WINDOW, CHUNKED, NATIVE, SHARE, KV_HEADS, PAGE, DIM, KEYS),
        MASKED=True,
    )
    parts = heads * SPLITS + split
    tl.store(
        out + parts[:, None] * DIM + dims, _average(values, total[:, None], cache_scales), mask
    )
    if SPLITS > 1:
        tl.store(log_totals + parts, peak + tl.log2(tl.maximum(total, 1e-30)), rows < GROUP)


@triton.jit
def merge_splits(
    parts,
    log_totals,
    num_decodes,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    head, dims = tl.program_id(0), tl.arange(0, DIM_BLOCK)
    if num_decodes is not None:
        if head // HEADS >= tl.load(num_decodes):
            return
    if DIM_BLOCK < DIM:
        dims += tl.program_id(1) * DIM_BLOCK
    splits = head * SPLITS + tl.arange(0, SPLITS)[:, None]
    values = tl.load(parts + splits * DIM + dims[None, :], dims[None, :] < DIM, 0.0)
    log_total = tl.load(log_totals + splits)
    weights = tl.exp2(log_total - tl.max(log_total))
    tl.store(out + head * DIM + dims, tl.sum(values * weights, 0) / tl.sum(weights), dims < DIM)


@triton.jit
def prefill_attention(
    queries,
    cache,
    slots,
    positions,
    horizons,
    page_table,
    cache_scales,
    num_decodes,
    num_tokens,
    out,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    SHARE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IN_ORDER: tl.constexpr,
):
    TOKENS: tl.constexpr = ROWS // GROUP
    kv_head = tl.program_id(0)
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # late tokens have most work, so start first
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    cache += kv_head * 2 * PAGE * DIM
    start = tl.maximum(block * TOKENS, tl.load(num_decodes))
    stop = tl.minimum((block + 1) * TOKENS, num_tokens)

    # A block that straddles sequences takes them in turn, so the grid need not know their lengths.
    while start < stop:
        slot, position = tl.load(slots + start), tl.load(positions + start)
        length = tl.sum(
            (tl.load(slots + start + rows, start + rows < stop, -2) == slot).to(tl.int32)
        )
        pages = page_table + slot * TABLE_WIDTH
        heads = ((start + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
        mask = (rows // GROUP < length)[:, None] & (dims < DIM)
        q = tl.load(queries + heads[:, None] * DIM + dims, mask, 0.0)
        scale = SCALE if cache_scales is None else SCALE * tl.load(cache_scales)

        # Every row sees all keys from `begin` to `diagonal`, so those need no mask.
        softmax = _empty_softmax(ROWS, DIM_BLOCK)
        horizon = _last_visible(horizons, start, position)
        begin, diagonal = 0, (horizon + 1) // KEYS * KEYS
        first, done = diagonal, None
        if WINDOW is not None:
            first = _first_visible(position, WINDOW, CHUNKED) // KEYS * KEYS
            if not IN_ORDER:
                last_first = _first_visible(position + length - 1, WINDOW, CHUNKED)
                begin = tl.minimum(tl.cdiv(last_first, KEYS) * KEYS, diagonal)
                done = (begin, diagonal - begin)
        if WINDOW is None or not IN_ORDER:  # a window's masked edge comes before these keys
            softmax = _attend(
                *(softmax, q, scale, position, None, cache, pages, begin, diagonal, None),
                *(WINDOW, CHUNKED, NATIVE, SHARE, KV_HEADS, PAGE, DIM, KEYS),
                MASKED=False,
            )
        if horizons is None:
            lasts, end = None, tl.where(position < 0, 0, position + length)
        else:
            lasts = tl.load(horizons + start + tl.minimum(rows // GROUP, length - 1))
            end = _last_visible(horizons, start + length - 1, position) + 1
        _, total, values = _attend(
            *(softmax, q, scale, position + rows // GROUP, lasts, cache, pages, first, end, done),
            *(WINDOW, CHUNKED, NATIVE, SHARE, KV_HEADS, PAGE, DIM, KEYS),
            MASKED=True,
        )
        tl.store(
            out + heads[:, None] * DIM + dims, _average(values, total[:, None], cache_scales), mask
        )
        start += length


def _settings(tiles: Tiles, gpu: Gpu) -> dict[str, Any]:
    return {
        "ROWS": tiles.rows,
        "KEYS": tiles.keys,
        # The large products of Hopper and Blackwell take their operands from shared memory anyway.
        "SHARE": tiles.rows < 64 or gpu.compute_capability not in range(90, 120),
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def paged_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    cache_scales: jax.Array | None,
    scale: float,
    window: int | None,
    chunked: bool,
    dtype: DTypeLike,
    gpu: Gpu,
    chunks: jax.Array | None = None,
) -> jax.Array:
    """`chunks` is another kernel's result for all but the decodes, which this then fills in."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, page_size, _ = cache.shape
    max_sequences, table_width = batch.page_table.shape
    group, dim_block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    shape = Heads(kv_heads, group, dim_block, queries.dtype.itemsize)
    places = (batch.slots, batch.positions, batch.horizons, batch.page_table)
    inputs = (queries, cache, *places, cache_scales)
    constants: dict[str, Any] = {
        "SCALE": scale * math.log2(math.e),
        "WINDOW": window,
        "CHUNKED": chunked,
        "NATIVE": gpu.has_fp8 and queries.dtype != jnp.bfloat16,  # no instruction makes that
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "PAGE": page_size,
        "TABLE_WIDTH": table_width,
        "DIM": dim,
        "DIM_BLOCK": dim_block,
    }

    decode_only = tokens <= MAX_DECODE_ONLY_TOKENS and chunks is None
    decodes = tokens if decode_only else min(tokens, max_sequences)
    num_decodes = None if decode_only else batch.num_decodes
    result: dict[str, Any] = {"updates": [chunks]}
    if chunks is None:
        result = {"outputs": [jax.ShapeDtypeStruct(queries.shape, dtype)]}
    pinned = invariant_tiles(shape, gpu) if batch_invariant.value else None
    tiles = pinned or decode_tiles(shape, cache_scales is not None, gpu)
    # A window may start in the middle of a tile, and so touch one more.
    blocks = triton.cdiv(window or table_width * page_size, tiles.keys) + (window is not None)
    splits = 1 if pinned else count_splits(shape, decodes, blocks, gpu)
    parts = jax.ShapeDtypeStruct((decodes, heads, splits, dim), jnp.float32)
    split = {"outputs": [parts, parts.update(shape=parts.shape[:-1])]}
    out, *log_totals = triton_launch.launch(
        decode_attention,
        *(*inputs, num_decodes),
        **split if splits > 1 else result | {"log_totals": None},
        grid=(kv_heads, splits, decodes),
        gpu=gpu,
        SPLITS=splits,
        **constants | _settings(tiles, gpu),
    )
    if splits > 1:
        merged = min(dim_block, MAX_MERGED_VALUES // splits)
        (out,) = triton_launch.launch(
            merge_splits,
            *(out, *log_totals, num_decodes),
            **result,
            grid=(decodes * heads, triton.cdiv(dim, merged)),
            gpu=gpu,
            num_warps=1 if splits <= 8 else 4,
            HEADS=heads,
            DIM=dim,
            DIM_BLOCK=merged,
            SPLITS=splits,
        )
    if chunks is None and not decode_only:
        tiles = pinned or prefill_tiles(shape, tokens, gpu)
        (out,) = triton_launch.launch(
            prefill_attention,
            *(*inputs, batch.num_decodes, tokens),
            updates=[out],
            grid=(kv_heads, triton.cdiv(tokens, tiles.rows // group)),
            gpu=gpu,
            IN_ORDER=pinned is not None,
            **constants | _settings(tiles, gpu),
        )
    return out
