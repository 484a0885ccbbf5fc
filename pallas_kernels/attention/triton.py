"""Paged attention in Triton: one kernel, which carries out a schedule's tasks.

Chunks and decodes run side by side in it, with wide and narrow tiles, so that the first multiply
while the others read. The query heads of a KV head are rows of one tile, and read its pages once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.attention import schedule
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.triton_fp8 import widen

FIRST_TOKEN, NUM_TOKENS = tl.constexpr(schedule.FIRST_TOKEN), tl.constexpr(schedule.NUM_TOKENS)
FIRST_KEY, END_KEY = tl.constexpr(schedule.FIRST_KEY), tl.constexpr(schedule.END_KEY)
SLOT, PART = tl.constexpr(schedule.SLOT), tl.constexpr(schedule.PART)
NEXT, KIND = tl.constexpr(schedule.NEXT), tl.constexpr(schedule.KIND)
NARROW, WIDE, MERGE = map(tl.constexpr, (schedule.NARROW, schedule.WIDE, schedule.MERGE))
UNSPLIT, HEADER_WORDS = tl.constexpr(schedule.UNSPLIT), tl.constexpr(schedule.HEADER_WORDS)
FIRST_PART, NUM_PARTS = tl.constexpr(schedule.FIRST_PART), tl.constexpr(schedule.NUM_PARTS)
TASK_WORDS, TOKEN_WORDS = tl.constexpr(schedule.TASK_WORDS), tl.constexpr(schedule.TOKEN_WORDS)
LOG2_E = tl.constexpr(math.log2(math.e))


class Loop(NamedTuple):
    """How one kind of task walks through its keys. The sizes are those of its `Tiles`."""

    rows: int
    keys: int
    stages: int
    ahead: bool
    share: bool  # whether the warps widen FP8 together
    mask_all: bool  # keys go in order. Otherwise those that every row sees go first, with no mask.


@triton.jit
def _first_visible(positions, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    if CHUNKED:
        return positions // WINDOW * WINDOW
    else:
        return tl.maximum(positions - WINDOW + 1, 0)


@triton.jit
def in_shared_memory(x):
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
def _start(step, gap, KEYS: tl.constexpr):
    """Returns the first key of a loop's step. A `gap` is the start and size of some to skip."""
    return tl.multiple_of(step if gap is None else step + tl.where(step < gap[0], 0, gap[1]), KEYS)


@triton.jit
def pages_of(start, pages, listed, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """Looks up a tile's pages: each once if it has whole ones, and otherwise for each key."""
    if KEYS % PAGE == 0:
        at = start // PAGE + tl.arange(0, KEYS // PAGE)
    else:
        at = (start + tl.arange(0, KEYS)) // PAGE
    return tl.load(pages + at) if listed is None else tl.load(pages + at, at < listed, 0)


@triton.jit
def key_places(
    page, start, STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr
):
    """Returns where each key of a tile lies in the cache, given what `pages_of` has found."""
    if KEYS % PAGE == 0:
        places = page.to(tl.int64)[:, None] * STRIDE + tl.arange(0, PAGE)[None, :] * DIM
        return tl.multiple_of(places.reshape(KEYS), DIM & -DIM)
    else:
        return page.to(tl.int64) * STRIDE + (start + tl.arange(0, KEYS)) % PAGE * DIM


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
    STAGES: tl.constexpr,
    firsts=None,
    lasts=None,
    written=None,
    gap=None,
):
    """Adds keys [begin, end) to a running softmax.

    Each row sees those from its `firsts` to its `lasts`, or else all. None sees key `written` or
    later, and the page table has `listed` pages. If `upcoming` holds the first tile's pages, each
    step looks up the next one's, so that all of Triton's stages go to keys and values.
    """
    peak, total, values = softmax
    dims = tl.arange(0, q.shape[1])[None, :]
    for step in tl.range(begin, end if gap is None else end - gap[1], KEYS, num_stages=STAGES):
        start = _start(step, gap, KEYS)
        keys = start + tl.arange(0, KEYS)
        if upcoming is not None:
            page = upcoming
            upcoming = pages_of(_start(step + KEYS, gap, KEYS), pages, listed, PAGE, KEYS)
        else:
            page = pages_of(start, pages, None if lasts is None else listed, PAGE, KEYS)
        mask = dims < DIM if lasts is None else (keys < written)[:, None] & (dims < DIM)
        row = key_places(page, start, KV_HEADS * 2 * PAGE * DIM, PAGE, DIM, KEYS)
        k = tl.load(cache + row[:, None] + dims, mask, 0.0)
        if k.dtype == tl.uint8:
            k = widen_keys(k, q.dtype, NATIVE)
            if SHARE and q.shape[0] > 16:  # with fewer rows, each warp has keys of its own
                k = in_shared_memory(k)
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
                v = in_shared_memory(v)
        values = tl.dot(weights.to(v.dtype), v, values * decay[:, None], input_precision="ieee")
    return peak, total, values


@triton.jit
def empty_softmax(ROWS: tl.constexpr, KEYS: tl.constexpr, DIM_BLOCK: tl.constexpr):
    # The warps share out a narrow tile's keys. Adding those up only at the end spares barriers.
    total = tl.zeros((ROWS, KEYS) if ROWS <= 16 else (ROWS,), tl.float32)
    # A finite peak, so that a row which sees nothing in a block does not become NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, total, tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit
def _with_sinks(softmax, sinks, counted):
    """Starts an empty softmax as if from a key whose value is zero, where that is `counted`.

    Read here, the sinks arrive with the queries. After the loop, a decode would wait for them.
    """
    peak, total, values = softmax
    peak = tl.where(counted, tl.load(sinks) * LOG2_E, peak)
    if len(total.shape) == 2:
        counted &= tl.arange(0, total.shape[1])[None, :] == 0
    return peak, tl.where(counted, 1.0, total), values


@triton.jit
def rows_of(first, count, ROWS: tl.constexpr, GROUP: tl.constexpr):
    """Returns each row's token, its head within the group, and whether the row is real."""
    rows = tl.arange(0, ROWS)
    return first + tl.minimum(rows // GROUP, count - 1), rows % GROUP, rows // GROUP < count


@triton.jit
def _again(x):
    """Returns x. What follows from it is worked out anew, and takes no registers in a loop."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)


@triton.jit
def merge_parts(
    first,
    count,
    token_words,
    counters,
    results,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Waits for the partial results of `count` rows, and merges them."""
    out, parts, log_totals = results
    # In this order of axes, Triton leaves the values where it has read them.
    dims = tl.arange(0, DIM_BLOCK)[:, None, None]
    for start in tl.range(first, first + count, ROWS, num_stages=1):
        rows = start + tl.arange(0, ROWS)[None, :, None]
        tokens, heads = rows // GROUP, tl.program_id(0) * GROUP + rows % GROUP
        own, is_row = token_words + tokens * TOKEN_WORDS, rows < first + count
        first_part = tl.load(own + FIRST_PART, is_row, 0)
        num_parts = tl.load(own + NUM_PARTS, is_row, 1)
        awaited, places = tl.where(num_parts > 1, num_parts, 0), tokens * (KV_HEADS * GROUP) + heads
        most = tl.max(awaited)
        missing = most
        while missing > 0:
            arrived = tl.atomic_add(counters + places, 0, awaited > 0, sem="acquire")
            missing = tl.max(tl.where(awaited > 0, awaited - arrived, 0))
        tl.debug_barrier()  # so that every thread's loads come after the one that saw the count

        peak = tl.full((1, ROWS, 1), -1e30, tl.float32)
        total = tl.zeros((1, ROWS, 1), tl.float32)
        sums = tl.zeros((DIM_BLOCK, ROWS, 1), tl.float32)
        for done in tl.range(0, most, PARTS, num_stages=1):
            some = done + tl.arange(0, PARTS)[None, None, :]
            at, mask = (first_part + some) * (KV_HEADS * GROUP) + heads, some < awaited
            # Past the L1 cache, which does not see other multiprocessors' stores.
            values = tl.load(parts + at * DIM + dims, mask & (dims < DIM), 0, cache_modifier=".cg")
            log_total = tl.load(log_totals + at, mask, -float("inf"), cache_modifier=".cg")
            new_peak = tl.maximum(peak, tl.max(log_total, 2, keep_dims=True))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_total - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 2, keep_dims=True)
            sums = sums * decay + tl.sum(values * weights, 2, keep_dims=True)
        sums *= 1.0 / tl.where(total == 0.0, 1.0, total)
        tl.store(out + places.to(tl.int64) * DIM + dims, sums, (num_parts != 1) & (dims < DIM))
        tl.store(counters + places, 0, awaited > 0)


@triton.jit
def finish_task(
    task,
    first,
    count,
    softmax,
    token_words,
    counters,
    results,
    value_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
):
    """Stores a task's results or partial results. Returns the program's next task, or -1."""
    peak, total, values = softmax
    out, parts, log_totals = results
    ROWS: tl.constexpr = values.shape[0]
    kv_head, dims = tl.program_id(0), tl.arange(0, values.shape[1])[None, :]
    part, following = tl.load(task + PART), tl.load(task + NEXT)
    tokens, heads, is_row = rows_of(_again(first), _again(count), ROWS, GROUP)
    places = tl.load(token_words + tokens * TOKEN_WORDS + FIRST_PART, part != UNSPLIT) + part
    if len(total.shape) == 2:
        total = tl.sum(total, axis=1)
    scale = 1.0 if value_scale is None else tl.load(value_scale)
    values *= (scale / tl.where(total == 0.0, 1.0, total))[:, None]
    rows, mask = (tokens * KV_HEADS + kv_head) * GROUP + heads, is_row[:, None] & (dims < DIM)
    if part == UNSPLIT:
        tl.store(out + rows.to(tl.int64)[:, None] * DIM + dims, values, mask)
    else:
        places = (places * KV_HEADS + kv_head) * GROUP + heads
        tl.store(parts + places[:, None] * DIM + dims, values, mask)
        tl.store(log_totals + places, peak + tl.log2(tl.maximum(total, 1e-30)), is_row)
        tl.debug_barrier()  # so that the whole program's stores come before its arrival
        tl.atomic_add(counters + rows, 1, is_row, sem="release")
    return tl.where(following == 0, -1, following)


@triton.jit
def _attend_task(
    task,
    inputs,
    token_words,
    counters,
    results,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    LOOP: tl.constexpr,
):
    """Attends a task's tokens to its keys, and stores their results or their partial results.

    Returns the index of the program's next task, or -1.
    """
    ROWS: tl.constexpr = LOOP.rows
    KEYS: tl.constexpr = LOOP.keys
    first, count = tl.load(task + FIRST_TOKEN), tl.load(task + NUM_TOKENS)
    slot, begin, end = tl.load(task + SLOT), tl.load(task + FIRST_KEY), tl.load(task + END_KEY)
    queries, cache, positions, sights, page_table, cache_scales, sinks = inputs
    kv_head, dims = tl.program_id(0), tl.arange(0, DIM_BLOCK)[None, :]
    cache += kv_head * 2 * PAGE * DIM
    tokens, heads, is_row = rows_of(first, count, ROWS, GROUP)
    pages, upcoming, gap = page_table + slot * TABLE_WIDTH, None, None
    if LOOP.ahead and LOOP.mask_all:  # before the queries, whose use would hold these up
        upcoming = pages_of(_start(begin, None, KEYS), pages, TABLE_WIDTH, PAGE, KEYS)
    if LOOP.mask_all:
        lasts, last = tl.load(sights + tokens), tl.load(sights + first + count - 1)
    at = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + heads
    q = tl.load(queries + at[:, None] * DIM + dims, is_row[:, None] & (dims < DIM), 0.0)
    scale = SCALE if cache_scales is None else SCALE * tl.load(cache_scales)
    softmax = empty_softmax(ROWS, KEYS, DIM_BLOCK)
    if sinks is not None:  # once for each token: the merge then finds them in its first part
        part = tl.load(task + PART)
        is_first = (part == UNSPLIT) | (part == 0)
        softmax = _with_sinks(softmax, sinks + kv_head * GROUP + heads, is_first)

    if not LOOP.mask_all:
        # A task's first token sees least far, unless all see past the end of its keys.
        stop = (tl.load(sights + first) + 1) // KEYS * KEYS
        start, stop = begin, tl.maximum(tl.minimum(stop, end), begin)
        if WINDOW is not None:
            latest = _first_visible(tl.max(tl.load(positions + tokens)), WINDOW, CHUNKED)
            start = tl.minimum(tl.maximum(tl.cdiv(latest, KEYS) * KEYS, begin), stop)
            gap = (start, stop - start)
        else:
            begin = stop
        if LOOP.ahead:
            upcoming = pages_of(_start(start, None, KEYS), pages, TABLE_WIDTH, PAGE, KEYS)
        softmax = _attend(
            *(softmax, q, scale, cache, pages, TABLE_WIDTH, upcoming, start, stop),
            *(NATIVE, LOOP.share, KV_HEADS, PAGE, DIM, KEYS, LOOP.stages),
        )
        if LOOP.ahead:
            upcoming = pages_of(_start(begin, gap, KEYS), pages, TABLE_WIDTH, PAGE, KEYS)
        tokens, _, _ = rows_of(_again(first), count, ROWS, GROUP)
        lasts, last = tl.load(sights + tokens), tl.load(sights + first + count - 1)
    firsts = None
    if WINDOW is not None:
        firsts = _first_visible(tl.load(positions + tokens), WINDOW, CHUNKED)
    softmax = _attend(
        *(softmax, q, scale, cache, pages, TABLE_WIDTH, upcoming, begin, end),
        *(NATIVE, LOOP.share, KV_HEADS, PAGE, DIM, KEYS, LOOP.stages),
        firsts=firsts,
        lasts=lasts,
        written=last + 1,
        gap=gap,
    )
    return finish_task(
        *(task, first, count, softmax, token_words, counters, results),
        *(None if cache_scales is None else cache_scales + 1, KV_HEADS, GROUP, DIM),
    )


@triton.jit
def paged_attention_tasks(
    queries,
    cache,
    positions,
    sights,
    page_table,
    cache_scales,
    sinks,
    words,
    tokens_offset,
    counters_offset,
    out,
    parts,
    log_totals,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NATIVE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    NARROW_LOOP: tl.constexpr,
    WIDE_LOOP: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_PARTS: tl.constexpr,
):
    """Carries out one program's tasks for one KV head.

    `sights` holds the last key that each token sees.
    """
    token_words, counters = words + tokens_offset, words + counters_offset
    tasks, results = words + HEADER_WORDS, (out, parts, log_totals)
    task = tasks + tl.program_id(1) * TASK_WORDS
    kind, count = tl.load(task + KIND), tl.load(task + NUM_TOKENS)
    # Each kind has its own loop over tasks, or what is hoisted for one would crowd the other.
    inputs = (queries, cache, positions, sights, page_table, cache_scales, sinks)
    index = tl.program_id(1)
    if NARROW_LOOP is not None:
        narrow = tl.where((kind == NARROW) & (count > 0), index, -1)
        while narrow >= 0:
            narrow = _attend_task(
                *(tasks + narrow * TASK_WORDS, inputs, token_words, counters, results),
                *(SCALE, WINDOW, CHUNKED, NATIVE, KV_HEADS, GROUP, PAGE, TABLE_WIDTH),
                *(DIM, DIM_BLOCK),
                LOOP=NARROW_LOOP,
            )
    if WIDE_LOOP is not None:
        wide = tl.where(kind == WIDE, index, -1)
        while wide >= 0:
            wide = _attend_task(
                *(tasks + wide * TASK_WORDS, inputs, token_words, counters, results),
                *(SCALE, WINDOW, CHUNKED, NATIVE, KV_HEADS, GROUP, PAGE, TABLE_WIDTH),
                *(DIM, DIM_BLOCK),
                LOOP=WIDE_LOOP,
            )
    if kind == MERGE:
        merge_parts(
            *(tl.load(task + FIRST_TOKEN), count, token_words, counters, results),
            *(KV_HEADS, GROUP, DIM, DIM_BLOCK, MERGE_ROWS, MERGE_PARTS),
        )


def paged_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    cache_scales: jax.Array | None,
    sinks: jax.Array | None,
    scale: float,
    window: int | None,
    chunked: bool,
    dtype: DTypeLike,
    chunks: jax.Array | None = None,
) -> jax.Array:
    """Launches the kernel. It fills in `chunks`, the Mosaic result, if given."""
    assert batch.schedule is not None
    words, form = batch.schedule.words, batch.schedule.format
    heads, gpu, tiling = form.heads, form.gpu, form.tiling

    def loop(tiles: Tiles, *, mask_all: bool) -> Loop:
        # The large products of Hopper and Blackwell take operands from shared memory anyway.
        share = tiles.rows < 64 or gpu.compute_capability not in range(90, 120)
        return Loop(tiles.rows, tiles.keys, tiles.stages, tiles.ahead, share, mask_all)

    # A batch-invariant sum takes its keys in order, and a window's masked edge comes first.
    in_order = form.invariant and window is not None
    sights = batch.positions if batch.horizons is None else batch.horizons
    parts = jax.ShapeDtypeStruct((form.parts, *queries.shape[1:]), jnp.float32)
    scratch = [parts, parts.update(shape=parts.shape[:2])]
    written = triton_launch.launch(
        paged_attention_tasks,
        *(queries, cache, batch.positions, sights, batch.page_table, cache_scales, sinks, words),
        *(form.tokens_offset, form.words),
        updates=[] if chunks is None else [chunks],
        outputs=[jax.ShapeDtypeStruct(queries.shape, dtype)] * (chunks is None) + scratch,
        grid=(heads.kv_heads, form.programs),
        gpu=gpu,
        num_warps=tiling.tiles[0].warps,
        max_registers=tiling.max_registers,
        SCALE=scale * math.log2(math.e),
        WINDOW=window,
        CHUNKED=chunked,
        NATIVE=gpu.has_fp8 and queries.dtype != jnp.bfloat16,  # no instruction makes that
        KV_HEADS=heads.kv_heads,
        GROUP=heads.group,
        PAGE=cache.shape[3],
        TABLE_WIDTH=batch.page_table.shape[1],
        DIM=heads.dim,
        DIM_BLOCK=heads.padded_dim,
        NARROW_LOOP=tiling.narrow and loop(tiling.narrow, mask_all=True),
        WIDE_LOOP=tiling.wide and loop(tiling.wide, mask_all=in_order),
        MERGE_ROWS=tiling.merge_rows,
        MERGE_PARTS=tiling.merge_parts,
    )
    return written[0 if chunks is None else -1]
