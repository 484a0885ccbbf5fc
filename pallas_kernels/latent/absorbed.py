"""Absorbed attention in Triton. It carries out a schedule's tasks, as plain attention does.

A tile of latents is read once, and is both the keys and the values of all the heads of a block.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.triton import (
    END_KEY,
    FIRST_KEY,
    FIRST_TOKEN,
    HEADER_WORDS,
    KIND,
    MERGE,
    NARROW,
    NUM_TOKENS,
    SLOT,
    TASK_WORDS,
    WIDE,
    empty_softmax,
    finish_task,
    in_shared_memory,
    key_places,
    merge_parts,
    pages_of,
    rows_of,
    widen_keys,
)
from pallas_kernels.latent.schedule import LatentFormat
from pallas_kernels.triton_fp8 import widen


class Sizes(NamedTuple):
    """What is compiled into the kernel."""

    blocks: int  # of heads
    group: int  # the heads in one
    rank: int
    rotary: int
    width: int  # of a cache entry
    page: int
    table_width: int
    scale: float
    native: bool  # whether an instruction widens FP8


@triton.constexpr_function
def block_for(size):
    """Returns the size of a tile that holds so many elements, and that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _attend_task(
    task, inputs, token_words, counters, results, SIZES: tl.constexpr, TILES: tl.constexpr
):
    """Attends a task's tokens to its keys. Returns the index of the program's next task, or -1."""
    KEYS: tl.constexpr = TILES.keys
    RANK: tl.constexpr = SIZES.rank
    PAGE: tl.constexpr = SIZES.page
    WIDTH: tl.constexpr = SIZES.width
    queries, cache, positions, page_table, cache_scales = inputs
    first, count = tl.load(task + FIRST_TOKEN), tl.load(task + NUM_TOKENS)
    slot, begin, end = tl.load(task + SLOT), tl.load(task + FIRST_KEY), tl.load(task + END_KEY)
    pages = page_table + slot * SIZES.table_width
    upcoming = pages_of(tl.multiple_of(begin, KEYS), pages, SIZES.table_width, PAGE, KEYS)
    tokens, heads, is_row = rows_of(first, count, TILES.rows, SIZES.group)
    # A sparse token's table is full before its context ends.
    limit: tl.constexpr = SIZES.table_width * PAGE - 1
    lasts = tl.minimum(tl.load(positions + tokens), limit)
    last = tl.minimum(tl.load(positions + first + count - 1), limit)
    seen_by_all = tl.min(lasts) + 1
    ranks = tl.arange(0, block_for(RANK))[None, :]
    dims = tl.arange(0, block_for(SIZES.rotary))[None, :]
    at = (tokens.to(tl.int64) * SIZES.blocks + tl.program_id(0)) * SIZES.group + heads
    query = queries + at[:, None] * (RANK + SIZES.rotary)
    q = tl.load(query + ranks, is_row[:, None] & (ranks < RANK), 0.0)
    q_rotary = tl.load(query + RANK + dims, is_row[:, None] & (dims < SIZES.rotary), 0.0)
    scale = SIZES.scale if cache_scales is None else SIZES.scale * tl.load(cache_scales)

    peak, total, values = empty_softmax(TILES.rows, KEYS, block_for(RANK))
    for step in tl.range(begin, end, KEYS, num_stages=TILES.stages):
        start = tl.multiple_of(step, KEYS)
        keys = start + tl.arange(0, KEYS)
        entries = cache + key_places(upcoming, start, PAGE * WIDTH, PAGE, WIDTH, KEYS)[:, None]
        upcoming = pages_of(start + KEYS, pages, SIZES.table_width, PAGE, KEYS)
        is_written = (keys <= last)[:, None]
        latents = tl.load(entries + ranks, is_written & (ranks < RANK), 0.0)
        rotary = tl.load(entries + RANK + dims, is_written & (dims < SIZES.rotary), 0.0)
        if latents.dtype == tl.uint8:
            latents = in_shared_memory(widen(latents, q.dtype, SIZES.native))
            rotary = widen_keys(rotary, q.dtype, SIZES.native)
        # Where Triton sees one product feed another, it divides the first among warps by rows, of
        # which there are too few. So these two stay apart, and a branch hides them from the third.
        scores = tl.dot(q, latents.T, input_precision="ieee") * scale
        scores += tl.dot(q_rotary, rotary.T, input_precision="ieee") * scale
        if start + KEYS > seen_by_all:
            scores = tl.where(keys[None, :] <= lasts[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        if len(total.shape) == 1:
            total = total * decay + tl.sum(weights, axis=1)
        else:
            total = total * decay[:, None] + weights
        peak, values = new_peak, values * decay[:, None]
        values = tl.dot(weights.to(q.dtype), latents, values, input_precision="ieee")
    return finish_task(
        *(task, first, count, (peak, total, values), token_words, counters, results),
        *(cache_scales, SIZES.blocks, SIZES.group, RANK),
    )


@triton.jit
def absorbed_attention_tasks(
    inputs,
    cache_scales,
    words,
    tokens_offset,
    counters_offset,
    out,
    parts,
    log_totals,
    SIZES: tl.constexpr,
    NARROW_TILES: tl.constexpr,
    WIDE_TILES: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_PARTS: tl.constexpr,
):
    """Carries out one program's tasks for one block of heads."""
    tasks, index = words + HEADER_WORDS, tl.program_id(1)
    task = tasks + index * TASK_WORDS
    kind, count = tl.load(task + KIND), tl.load(task + NUM_TOKENS)
    queries, cache, positions, page_table = inputs
    operands = (queries, cache, positions, page_table, cache_scales)
    token_words, counters = words + tokens_offset, words + counters_offset
    results = (out, parts, log_totals)
    if NARROW_TILES is not None:
        narrow = tl.where((kind == NARROW) & (count > 0), index, -1)
        while narrow >= 0:
            own = tasks + narrow * TASK_WORDS
            narrow = _attend_task(
                own, operands, token_words, counters, results, SIZES, NARROW_TILES
            )
    if WIDE_TILES is not None:
        wide = tl.where(kind == WIDE, index, -1)
        while wide >= 0:
            own = tasks + wide * TASK_WORDS
            wide = _attend_task(own, operands, token_words, counters, results, SIZES, WIDE_TILES)
    if kind == MERGE:
        merge_parts(
            *(tl.load(task + FIRST_TOKEN), count, token_words, counters, results),
            *(SIZES.blocks, SIZES.group, SIZES.rank, block_for(SIZES.rank)),
            *(MERGE_ROWS, MERGE_PARTS),
        )


def attend_to_latents(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    cache_scales: jax.Array | None,
    chosen: jax.Array | None,
    form: LatentFormat,
    scale: float,
    dtype: DTypeLike,
) -> jax.Array:
    """Returns [tokens, heads in whole blocks, rank], which is defined for absorbed tokens only.

    A sparse token's `chosen` entries are its page table, with pages of one key.
    """
    assert batch.schedule is not None
    heads, tiling, shape = form.heads, form.tiling, form.shape
    table, page = (batch.page_table, cache.shape[3]) if chosen is None else (chosen, 1)
    native = form.gpu.has_fp8 and queries.dtype != jnp.bfloat16
    parts = jax.ShapeDtypeStruct((form.parts, queries.shape[1], shape.rank), jnp.float32)
    out, *_ = triton_launch.launch(
        absorbed_attention_tasks,
        *((queries, cache, batch.positions, table), cache_scales, batch.schedule.words),
        *(form.tokens_offset, form.words),
        outputs=[
            jax.ShapeDtypeStruct((*queries.shape[:2], shape.rank), dtype),
            *(parts, parts.update(shape=parts.shape[:2])),
        ],
        grid=(heads.kv_heads, form.programs),
        gpu=form.gpu,
        num_warps=tiling.tiles[0].warps,
        max_registers=tiling.max_registers,
        SIZES=Sizes(
            *(heads.kv_heads, heads.group, shape.rank, shape.rotary, cache.shape[4]),
            *(page, table.shape[1], scale * math.log2(math.e), native),
        ),
        NARROW_TILES=tiling.narrow,
        WIDE_TILES=tiling.wide,
        MERGE_ROWS=tiling.merge_rows,
        MERGE_PARTS=tiling.merge_parts,
    )
    return out
