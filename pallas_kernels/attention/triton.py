"""Paged attention in Triton: one kernel, which carries out a schedule's tasks.

It is launched with tiles of many rows, for chunks and for prefixes that many tokens share, and then
with tiles of few. The query heads of a KV head are rows of one tile, and so read its pages once.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.attention import schedule
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.tiles import next_power_of_2
from pallas_kernels.triton_fp8 import widen

FIRST_TOKEN, NUM_TOKENS = tl.constexpr(schedule.FIRST_TOKEN), tl.constexpr(schedule.NUM_TOKENS)
FIRST_KEY, END_KEY = tl.constexpr(schedule.FIRST_KEY), tl.constexpr(schedule.END_KEY)
SLOT, PART = tl.constexpr(schedule.SLOT), tl.constexpr(schedule.PART)
NEXT, IS_SPLIT = tl.constexpr(schedule.NEXT), tl.constexpr(schedule.IS_SPLIT)
TASK_WORDS = tl.constexpr(schedule.TASK_WORDS)
FIRST_PART, NUM_PARTS = tl.constexpr(schedule.FIRST_PART), tl.constexpr(schedule.NUM_PARTS)
ARRIVALS, TOKEN_WORDS = tl.constexpr(schedule.ARRIVALS), tl.constexpr(schedule.TOKEN_WORDS)


@triton.jit
def _first_visible(positions, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    if CHUNKED:
        return positions // WINDOW * WINDOW
    else:
        return tl.maximum(positions - WINDOW + 1, 0)


@triton.jit
def _shared(x):
    """x itself. Without this Triton widens x in each warp that multiplies by it, and gathers its
    bytes one at a time. With it, the warps widen a part each and share the result."""
    if x.dtype == tl.float32:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)


@triton.jit
def widen_keys(keys, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Widens FP8 keys, and keeps the NaN of a failed token, which `widen` may turn into 480."""
    keys = widen(keys, dtype, NATIVE)
    if not NATIVE:
        # Only that, of all FP8 values, overflows here. Infinity times zero is NaN.
        largest: tl.constexpr = 65504.0 if dtype == tl.float16 else 3.4e38
        keys = tl.fma(keys * (largest / 464), tl.zeros_like(keys), keys)
    return keys


@triton.jit
def _tile(step, gap, KEYS: tl.constexpr):
    """Returns the keys of a loop's step. A `gap` is the start and size of some to skip."""
    start = step if gap is None else step + tl.where(step < gap[0], 0, gap[1])
    return tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)


@triton.jit
def _pages_of(keys, pages, listed, PAGE: tl.constexpr):
    return tl.load(pages + keys // PAGE, keys < listed, 0)


@triton.jit
def _attend(
    softmax,
    q,
    scale,
    cache,
    pages,
    listed,
    upcoming,
    begin,
    end,
    NATIVE: tl.constexpr,
    SHARE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    firsts=None,
    lasts=None,
    written=None,
    gap=None,
):
    """Adds keys [begin, end) to a running softmax.

    Each row sees those from its `firsts` to its `lasts`, or else all. None sees key `written` or
    later, and the page table ends at key `listed`. If `upcoming` holds the first tile's pages, each
    step looks up the next one's, so that all of Triton's stages go to keys and values.
    """
    peak, total, values = softmax
    dims = tl.arange(0, q.shape[1])[None, :]
    for step in range(begin, end if gap is None else end - gap[1], KEYS):
        keys = _tile(step, gap, KEYS)
        if upcoming is not None:
            page, upcoming = upcoming, _pages_of(_tile(step + KEYS, gap, KEYS), pages, listed, PAGE)
        elif lasts is not None:
            page = _pages_of(keys, pages, listed, PAGE)
        else:
            page = tl.load(pages + keys // PAGE)
        mask = dims < DIM if lasts is None else (keys < written)[:, None] & (dims < DIM)
        row = page.to(tl.int64) * (KV_HEADS * 2 * PAGE * DIM) + (keys % PAGE) * DIM
        k = tl.load(cache + row[:, None] + dims, mask, 0.0)
        if k.dtype == tl.uint8:
            k = widen_keys(k, q.dtype, NATIVE)
            if SHARE and q.shape[0] > 16:  # with fewer rows, each warp has keys of its own
                k = _shared(k)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if lasts is not None:
            visible = keys[None, :] <= lasts[:, None]
            if firsts is not None:
                visible &= keys[None, :] >= firsts[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        if len(total.shape) == 1:
            peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        else:
            peak, total = new_peak, total * decay[:, None] + weights
        v = tl.load(cache + PAGE * DIM + row[:, None] + dims, mask, 0.0)
        if v.dtype == tl.uint8:
            v = widen(v, q.dtype, NATIVE)
            if SHARE:
                v = _shared(v)
        values = tl.dot(weights.to(v.dtype), v, values * decay[:, None], input_precision="ieee")
    return peak, total, values


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, KEYS: tl.constexpr, DIM_BLOCK: tl.constexpr):
    # The warps share out a narrow tile's keys. Adding those up only at the end spares barriers.
    total = tl.zeros((ROWS, KEYS) if ROWS <= 16 else (ROWS,), tl.float32)
    # A finite peak, so that a row which sees nothing in a block does not become NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, total, tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit
def _rows_of(first, count, ROWS: tl.constexpr, GROUP: tl.constexpr):
    """Returns each row's token, its head within the group, and whether the row is real."""
    rows = tl.arange(0, ROWS)
    return first + tl.minimum(rows // GROUP, count - 1), rows % GROUP, rows // GROUP < count


@triton.jit
def _again(x):
    """Returns x. What follows from it is worked out anew, and takes no registers in a loop."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)


@triton.jit
def _merge(
    first,
    count,
    token_words,
    counters,
    parts,
    log_totals,
    out,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
):
    """Merges the partial results of those of a task's tokens whose other tasks have all ended."""
    kv_head = tl.program_id(0)
    for token in tl.range(first, first + count, num_stages=1):
        own = token_words + token * TOKEN_WORDS
        first_part, num_parts = tl.load(own + FIRST_PART), tl.load(own + NUM_PARTS)
        awaited = tl.load(own + ARRIVALS) - 1
        tl.debug_barrier()  # so that the whole program's stores come before its arrival
        if awaited > 0:
            counter = counters + first_part // 2 * KV_HEADS + kv_head
            awaited -= tl.atomic_add(counter, 1, sem="acq_rel")
            if awaited == 0:
                tl.store(counter, 0)
        if awaited <= 0:
            # In this order of axes, Triton leaves the values where it has read them.
            dims = tl.arange(0, DIM_BLOCK)[:, None, None]
            heads = _again(0 * first_part) + tl.arange(0, GROUP_BLOCK)[None, :, None]
            is_head, heads = heads < GROUP, kv_head * GROUP + heads
            peak = tl.full((1, GROUP_BLOCK, 1), -1e30, tl.float32)
            total = tl.zeros((1, GROUP_BLOCK, 1), tl.float32)
            sums = tl.zeros((DIM_BLOCK, GROUP_BLOCK, 1), tl.float32)
            for done in tl.range(0, num_parts, PARTS_AT_ONCE, num_stages=1):
                some = done + tl.arange(0, PARTS_AT_ONCE)[None, None, :]
                at = (first_part + some) * (KV_HEADS * GROUP) + heads
                mask = (some < num_parts) & is_head
                # Past the L1 cache, which does not see other multiprocessors' stores.
                values = tl.load(
                    parts + at * DIM + dims, mask & (dims < DIM), 0.0, cache_modifier=".cg"
                )
                log_total = tl.load(log_totals + at, mask, -float("inf"), cache_modifier=".cg")
                new_peak = tl.maximum(peak, tl.max(log_total, 2, keep_dims=True))
                decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_total - new_peak)
                peak, total = new_peak, total * decay + tl.sum(weights, 2, keep_dims=True)
                sums = sums * decay + tl.sum(values * weights, 2, keep_dims=True)
            places = (tl.cast(token, tl.int64) * (KV_HEADS * GROUP) + heads) * DIM + dims
            sums *= 1.0 / tl.where(total == 0.0, 1.0, total)
            tl.store(out + places, sums, is_head & (dims < DIM))


@triton.jit
def paged_attention_tasks(
    queries,
    cache,
    positions,
    sights,
    page_table,
    cache_scales,
    words,
    tasks_offset,
    tokens_offset,
    counters_offset,
    out,
    parts,
    log_totals,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    SPLITS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
    SHARE: tl.constexpr,
    MASK_ALL: tl.constexpr,
    MERGED: tl.constexpr,
):
    """Carries out one list of tasks for one KV head.

    `sights` holds the last key that each token sees. MERGED is the block that a merge reads.

    With MASK_ALL, one loop takes the keys in order. Otherwise those that every row sees come first,
    with no mask.
    """
    kv_head, dims = tl.program_id(0), tl.arange(0, DIM_BLOCK)[None, :]
    LISTED: tl.constexpr = TABLE_WIDTH * PAGE
    cache += kv_head * 2 * PAGE * DIM
    token_words, index = words + tokens_offset, tl.program_id(1)
    while index >= 0:
        task = words + tasks_offset + index * TASK_WORDS
        first, count = tl.load(task + FIRST_TOKEN), tl.load(task + NUM_TOKENS)
        slot, begin, end = tl.load(task + SLOT), tl.load(task + FIRST_KEY), tl.load(task + END_KEY)
        part, index = tl.load(task + PART), tl.load(task + NEXT)
        index, is_split = tl.where(index == 0, -1, index), tl.load(task + IS_SPLIT) != 0
        if count > 0:
            if MERGED is None or begin < end:
                tokens, heads, is_row = _rows_of(first, count, ROWS, GROUP)
                pages, upcoming, gap = page_table + slot * TABLE_WIDTH, None, None
                if AHEAD and MASK_ALL:  # before the queries, whose use would hold these up
                    upcoming = _pages_of(_tile(begin, None, KEYS), pages, LISTED, PAGE)
                if MASK_ALL:
                    lasts, last = tl.load(sights + tokens), tl.load(sights + first + count - 1)
                at = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + heads
                q = tl.load(queries + at[:, None] * DIM + dims, is_row[:, None] & (dims < DIM), 0.0)
                scale = SCALE if cache_scales is None else SCALE * tl.load(cache_scales)
                softmax = _empty_softmax(ROWS, KEYS, DIM_BLOCK)

                if not MASK_ALL:
                    # A task's first token sees least far, unless all see past the end of its keys.
                    stop = (tl.load(sights + first) + 1) // KEYS * KEYS
                    start, stop = begin, tl.maximum(tl.minimum(stop, end), begin)
                    if WINDOW is not None:
                        latest = _first_visible(
                            tl.max(tl.load(positions + tokens)), WINDOW, CHUNKED
                        )
                        start = tl.minimum(tl.maximum(tl.cdiv(latest, KEYS) * KEYS, begin), stop)
                        gap = (start, stop - start)
                    else:
                        begin = stop
                    if AHEAD:
                        upcoming = _pages_of(_tile(start, None, KEYS), pages, LISTED, PAGE)
                    softmax = _attend(
                        *(softmax, q, scale, cache, pages, LISTED, upcoming, start, stop),
                        *(NATIVE, SHARE, KV_HEADS, PAGE, DIM, KEYS),
                    )
                    if AHEAD:
                        upcoming = _pages_of(_tile(begin, gap, KEYS), pages, LISTED, PAGE)
                    tokens, _, _ = _rows_of(_again(first), count, ROWS, GROUP)
                    lasts, last = tl.load(sights + tokens), tl.load(sights + first + count - 1)
                firsts = None
                if WINDOW is not None:
                    firsts = _first_visible(tl.load(positions + tokens), WINDOW, CHUNKED)
                peak, total, values = _attend(
                    *(softmax, q, scale, cache, pages, LISTED, upcoming, begin, end),
                    *(NATIVE, SHARE, KV_HEADS, PAGE, DIM, KEYS),
                    firsts=firsts,
                    lasts=lasts,
                    written=last + 1,
                    gap=gap,
                )
                if len(total.shape) == 2:
                    total = tl.sum(total, axis=1)

                value_scale = 1.0 if cache_scales is None else tl.load(cache_scales + 1)
                values *= (value_scale / tl.where(total == 0.0, 1.0, total))[:, None]
                tokens, heads, is_row = _rows_of(_again(first), _again(count), ROWS, GROUP)
                mask = is_row[:, None] & (dims < DIM)
                if SPLITS and is_split:
                    places = tl.load(token_words + tokens * TOKEN_WORDS + FIRST_PART) + part
                    at = (places.to(tl.int64) * KV_HEADS + kv_head) * GROUP + heads
                    tl.store(parts + at[:, None] * DIM + dims, values, mask)
                    tl.store(log_totals + at, peak + tl.log2(tl.maximum(total, 1e-30)), is_row)
                else:
                    at = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + heads
                    tl.store(out + at[:, None] * DIM + dims, values, mask)
            if MERGED is not None:
                if is_split:
                    _merge(
                        *(first, count, token_words, words + counters_offset),
                        *(parts, log_totals, out, KV_HEADS, GROUP, DIM, DIM_BLOCK),
                        GROUP_BLOCK=MERGED[0],
                        PARTS_AT_ONCE=MERGED[1],
                    )


def paged_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    cache_scales: jax.Array | None,
    scale: float,
    window: int | None,
    chunked: bool,
    dtype: DTypeLike,
    chunks: jax.Array | None = None,
) -> jax.Array:
    """Launches the schedule's kernels. They fill in `chunks`, the Mosaic result, if given."""
    assert batch.schedule is not None
    words, form = batch.schedule.words, batch.schedule.format
    heads, gpu = form.heads, form.gpu
    constants: dict[str, Any] = {
        "SCALE": scale * math.log2(math.e),
        "WINDOW": window,
        "CHUNKED": chunked,
        "NATIVE": gpu.has_fp8 and queries.dtype != jnp.bfloat16,  # no instruction makes that
        "KV_HEADS": heads.kv_heads,
        "GROUP": heads.group,
        "PAGE": cache.shape[3],
        "TABLE_WIDTH": batch.page_table.shape[1],
        "DIM": heads.dim,
        "DIM_BLOCK": heads.padded_dim,
        "SPLITS": not form.invariant,
    }
    sights = batch.positions if batch.horizons is None else batch.horizons
    inputs = (queries, cache, batch.positions, sights, batch.page_table, cache_scales, words)
    parts = jax.ShapeDtypeStruct((form.parts, *queries.shape[1:]), jnp.float32)
    shapes = [
        jax.ShapeDtypeStruct(queries.shape, dtype),
        parts,
        parts.update(shape=parts.shape[:2]),
    ]
    merged = next_power_of_2(heads.group), form.parts_at_once
    results = [] if chunks is None else [chunks]
    for kernel in form.kernels:
        tiles, is_decode, new = kernel.tiles, kernel is form.decode, len(shapes) - len(results)
        written = triton_launch.launch(
            paged_attention_tasks,
            *(*inputs, kernel.offset, form.tokens_offset, form.words),
            updates=results,
            outputs=shapes[len(results) :],
            grid=(heads.kv_heads, kernel.programs),
            gpu=gpu,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            max_registers=tiles.max_registers,
            ROWS=tiles.rows,
            KEYS=tiles.keys,
            AHEAD=tiles.ahead,
            # The large products of Hopper and Blackwell take operands from shared memory anyway.
            SHARE=tiles.rows < 64 or gpu.compute_capability not in range(90, 120),
            # A batch-invariant sum takes its keys in order, and a window's masked edge comes first.
            MASK_ALL=is_decode or (form.invariant and window is not None),
            MERGED=merged if is_decode else None,
            **constants,
        )
        results = [*written[new:], *written[:new]]
    return results[0]
