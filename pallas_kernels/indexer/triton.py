"""The indexer in three kernels: one caches keys, one scores them, and one selects without sorting.

Scores are held as integers in the same order. The selection reads them twice. First it keeps the
maximum of each lane, and the top_k-th of those is a bound that few more than top_k scores reach.
Then it lists those, and finds the exact threshold among them, a bit at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.triton import key_places, pages_of, widen_keys
from pallas_kernels.indexer.operands import IndexerShape, Projected
from pallas_kernels.latent.absorbed import block_for
from pallas_kernels.latent.store import store_query, turning
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import narrow

LOWEST = tl.constexpr(-(2**31))  # below every score
MIN_SPLITS = 8  # of a context, so that a long one among many short ones does not run alone
STAGES = tl.constexpr(5)  # one program reads all of a token's scores, so it reads far ahead
MIN_TILES = tl.constexpr(4)  # in a split, which also loads the queries


@triton.jit
def _scaled(x, norm, columns, is_column, mean, inverse):
    weight, bias = norm
    centred = tl.load(x + columns, is_column, 0.0).to(tl.float32) - mean
    scaled = centred * inverse * tl.load(weight + columns, is_column, 0.0)
    return scaled + tl.load(bias + columns, is_column, 0.0)


@triton.jit
def store_index_key(
    queries,
    keys,
    norm,
    cos_sin,
    slot_mapping,
    cache,
    turned,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    NATIVE: tl.constexpr,
):
    """One program normalizes, turns and caches a token's key, and the others turn its queries."""
    DIM: tl.constexpr = SHAPE.dim
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, block_for(DIM))
    is_dim = dims < DIM
    partners, cos, sin = turning(
        cos_sin + token * SHAPE.rotary, dims, SHAPE.rotary, SHAPE.interleaved
    )
    if tl.program_id(1) == 0:
        x, slot = keys + token * DIM, tl.load(slot_mapping + token)
        values = tl.load(x + dims, is_dim, 0.0).to(tl.float32)
        mean = tl.sum(values) / DIM
        centred = tl.where(is_dim, values - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(centred * centred) / DIM + EPS)
        key = _scaled(x, norm, dims, is_dim, mean, inverse) * cos
        key += _scaled(x, norm, partners, is_dim, mean, inverse) * sin
        if cache.dtype.element_ty == tl.uint8:
            key = narrow(key, NATIVE)
        tl.store(cache + slot.to(tl.int64) * WIDTH + WIDTH - DIM + dims, key, is_dim & (slot >= 0))
    else:
        heads = (tl.program_id(1) - 1) * 16 + tl.arange(0, 16)[:, None]
        rows, mask = (token * SHAPE.heads + heads) * DIM, (heads < SHAPE.heads) & is_dim[None, :]
        q = tl.load(queries + rows + dims[None, :], mask, 0.0) * cos[None, :]
        q += tl.load(queries + rows + partners[None, :], mask, 0.0) * sin[None, :]
        store_query(turned + rows + dims[None, :], q, mask, queries.dtype.element_ty)


@triton.jit
def score_keys(
    queries,
    weights,
    cache,
    batch,
    first_token,
    scratch,
    SHAPE: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    NATIVE: tl.constexpr,
):
    """Scores a share of one token's context, unless the token attends to all of it."""
    DIM: tl.constexpr = SHAPE.dim
    slots, positions, page_table = batch
    token = tl.load(first_token) + tl.program_id(0)
    length = tl.load(positions + token) + 1
    share = tl.maximum(tl.cdiv(length, KEYS * tl.num_programs(1)), MIN_TILES) * KEYS
    begin = tl.program_id(1) * share
    if length <= SHAPE.top_k or begin >= length:
        return
    pages = page_table + tl.load(slots + token) * TABLE_WIDTH
    upcoming = pages_of(tl.multiple_of(begin, KEYS), pages, TABLE_WIDTH, PAGE, KEYS)
    heads, dims = tl.arange(0, block_for(SHAPE.heads)), tl.arange(0, block_for(DIM))[None, :]
    rows, is_head = token.to(tl.int64) * SHAPE.heads + heads, heads < SHAPE.heads
    q = tl.load(queries + rows[:, None] * DIM + dims, is_head[:, None] & (dims < DIM), 0.0)
    head_weights = tl.load(weights + rows, is_head, 0.0)
    scores = scratch + tl.program_id(0).to(tl.int64) * WORDS + LANES
    for step in range(begin, tl.minimum(begin + share, length), KEYS):
        start = tl.multiple_of(step, KEYS)
        keys = start + tl.arange(0, KEYS)
        entries = cache + key_places(upcoming, start, PAGE * WIDTH, PAGE, WIDTH, KEYS)[:, None]
        upcoming = pages_of(start + KEYS, pages, TABLE_WIDTH, PAGE, KEYS)
        k = tl.load(entries + (WIDTH - DIM) + dims, (keys < length)[:, None] & (dims < DIM), 0.0)
        if k.dtype == tl.uint8:
            k = widen_keys(k, q.dtype, NATIVE)
        by_head = tl.maximum(tl.dot(k, q.T, input_precision="ieee"), 0.0, tl.PropagateNan.ALL)
        own = tl.sum(by_head * head_weights[None, :], axis=1)
        # A key that is not finite is chosen, so that its request fails.
        own = tl.where(own == 0.0, 0.0, tl.where(own == own, own, float("inf")))
        bits = own.to(tl.int32, bitcast=True)
        tl.store(scores + keys, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), keys < length)


@triton.jit
def _count_from(least, held, scores, end, LANES: tl.constexpr):
    """Counts the scores of at least `least`: those held, and those after them up to `end`."""
    counts = (held >= least).to(tl.int32)
    for start in tl.range(LANES, end, LANES, num_stages=1):
        at = start + tl.arange(0, LANES)
        counts += (tl.load(scores + at, at < end, LOWEST) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _threshold(held, scores, end, TOP_K: tl.constexpr):
    """Returns the highest value that TOP_K of those scores reach."""
    found = tl.full((), LOWEST, tl.int32)
    for step in tl.range(32, num_stages=1):
        trial = found ^ (tl.full((), 1, tl.int32) << (31 - step))  # the first clears the sign
        count = _count_from(trial, held, scores, end, held.shape[0])
        found = tl.where(count >= TOP_K, trial, found)
    return found


@triton.jit
def _places(pages, positions, mask, PAGE: tl.constexpr):
    return tl.load(pages + positions // PAGE, mask, 0) * PAGE + positions % PAGE


@triton.jit
def _load_scores(scores, keys, length):
    """Reads in whole runs of 16, which take wide loads."""
    return tl.where(keys < length, tl.load(scores + keys, keys < tl.cdiv(length, 16) * 16), LOWEST)


@triton.jit
def _count_bits(words):
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _list_from(least, scores, length, bitmap, listed, LANES: tl.constexpr):
    """Lists in order the first LANES keys whose scores are at least `least`, and counts them all.

    It marks them in a bitmap first, since a running count is slow, and there it takes 32 at once.
    """
    WORDS: tl.constexpr = LANES // 8  # one for each thread, so that the scatter moves nothing
    bits, count = tl.arange(0, 32)[None, :], 0
    for start in tl.range(0, length, LANES, num_stages=STAGES if LANES <= 4096 else 3):
        words = start // 32 + tl.arange(0, LANES // 32)
        reaches = _load_scores(scores, words[:, None] * 32 + bits, length) >= least
        tl.store(bitmap + words, tl.sum(reaches.to(tl.int32) << bits, 1), words * 32 < length)
    tl.debug_barrier()
    for start in tl.range(0, length, 32 * WORDS, num_stages=1):
        firsts = start + 32 * tl.arange(0, WORDS)
        marks = tl.load(bitmap + firsts // 32, firsts < length, 0)
        counts = _count_bits(marks)
        at = count + tl.cumsum(counts) - counts
        for _ in tl.range(tl.max(counts), num_stages=1):
            lowest = marks & -marks
            tl.store(listed + at, firsts + _count_bits(lowest - 1), (marks != 0) & (at < LANES))
            marks, at = marks ^ lowest, at + 1
        count += tl.sum(counts)
    tl.debug_barrier()
    return count


@triton.jit
def select_keys(
    batch,
    first_token,
    scratch,
    chosen,
    SHAPE: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
):
    TOP_K: tl.constexpr = SHAPE.top_k
    BITMAP: tl.constexpr = LANES + (TABLE_WIDTH * PAGE + 15) // 16 * 16
    slots, positions, page_table = batch
    token, lanes = tl.load(first_token) + tl.program_id(0), tl.arange(0, LANES)
    length = tl.load(positions + token) + 1
    pages = page_table + tl.load(slots + token) * TABLE_WIDTH
    chosen += token.to(tl.int64) * TOP_K
    if length <= TOP_K:
        tl.store(chosen + lanes, _places(pages, lanes, lanes < length, PAGE), lanes < length)
        return
    candidates = scratch + tl.program_id(0).to(tl.int64) * WORDS
    scores = candidates + LANES
    peaks = tl.full((LANES,), LOWEST, tl.int32)
    for start in tl.range(0, length, LANES, num_stages=STAGES if LANES <= 4096 else 3):
        peaks = tl.maximum(peaks, _load_scores(scores, start + lanes, length))
    bound = _threshold(peaks, scores, 0, TOP_K)
    count = _list_from(bound, scores, length, candidates + BITMAP, candidates, LANES)

    # If too many reach the bound, as where most are equal, every key is a candidate.
    is_listed = count <= LANES
    end = tl.where(is_listed, count, length)
    keys = tl.where(is_listed, tl.load(candidates + lanes, lanes < count, 0), lanes)
    held = tl.load(scores + keys, lanes < end, LOWEST)
    threshold = _threshold(held, scores, end, TOP_K)
    ties, count = TOP_K - _count_from(threshold + 1, held, scores, end, LANES), 0
    for start in tl.range(0, end, LANES, num_stages=1):
        some = tl.where(is_listed, keys, start + lanes)
        own = tl.load(scores + some, start + lanes < end, LOWEST)
        is_tied = (own == threshold).to(tl.int32)
        takes = (own > threshold) | ((own == threshold) & (tl.cumsum(is_tied) <= ties))
        at = count + tl.cumsum(takes.to(tl.int32)) - 1
        tl.store(chosen + at, _places(pages, some, takes, PAGE), takes)
        ties, count = ties - tl.sum(is_tied), count + tl.sum(takes.to(tl.int32))


def choose_keys(
    projected: Projected,
    norm: tuple[jax.Array, jax.Array],
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    batch: RaggedBatch,
    shape: IndexerShape,
    eps: float,
    gpu: Gpu,
) -> tuple[jax.Array, jax.Array]:
    tokens, dtype, (*_, page_size, width) = len(slot_mapping), projected.queries.dtype, cache.shape
    if cache.dtype == jnp.uint8 and gpu.has_fp8 and dtype == jnp.bfloat16:
        dtype = jnp.dtype(jnp.float16)  # to which such a GPU widens FP8 far faster
    queries, cache = triton_launch.launch(
        store_index_key,
        *(projected.queries, projected.keys, norm, cos_sin, slot_mapping),
        updates=[cache],
        outputs=[jax.ShapeDtypeStruct(projected.queries.shape, dtype)],
        grid=(tokens, 1 + triton.cdiv(shape.heads, 16)),
        gpu=gpu,
        SHAPE=shape,
        WIDTH=width,
        EPS=eps,
        NATIVE=gpu.has_fp8,
    )
    table_width = batch.page_table.shape[1]
    rows, words = shape.scratch_shape(tokens, table_width * page_size)
    common: dict[str, Any] = {"gpu": gpu, "SHAPE": shape, "PAGE": page_size, "WORDS": words}
    common |= {"TABLE_WIDTH": table_width, "LANES": shape.lanes}
    places = (batch.slots, batch.positions, batch.page_table)
    # The first pass makes both arrays. The others update them, and so run in turn.
    scratch: Any = jax.ShapeDtypeStruct((rows, words), jnp.int32)
    chosen: Any = jax.ShapeDtypeStruct((tokens, shape.top_k), jnp.int32)
    for first in range(0, tokens, rows):
        count, first_token = min(rows, tokens - first), jnp.array([first], jnp.int32)
        (scratch,) = triton_launch.launch(
            score_keys,
            *(queries, projected.weights, cache, places, first_token),
            updates=[scratch] if first else [],
            outputs=[] if first else [scratch],
            grid=(count, max(MIN_SPLITS, min(4 * gpu.multiprocessors // tokens, words // 512))),
            num_stages=3 if gpu.roomy else 2,
            WIDTH=width,
            KEYS=256 // dtype.itemsize,
            NATIVE=gpu.has_fp8 and dtype != jnp.bfloat16,
            **common,
        )
        written = triton_launch.launch(
            select_keys,
            *(places, first_token),
            updates=[scratch, chosen] if first else [scratch],
            outputs=[] if first else [chosen],
            grid=(count,),
            num_warps=min(16, max(1, shape.lanes // 256)),
            **common,
        )
        scratch, chosen = written if first else written[::-1]
    return chosen, cache
