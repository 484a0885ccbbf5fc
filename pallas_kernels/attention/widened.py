"""Copies contexts out of an FP8 cache into 16 bits, which is what the Mosaic GPU kernel takes.

Each key then serves thousands of queries, so this costs far less than widening it for each block.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.attention import schedule
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.schedule import WIDENED_PAGE
from pallas_kernels.attention.triton import widen_keys
from pallas_kernels.triton_fp8 import widen

COPY_SLOT, COPY_WORDS = tl.constexpr(schedule.COPY_SLOT), tl.constexpr(schedule.COPY_WORDS)
COPY_FIRST, COPY_END = tl.constexpr(schedule.COPY_FIRST), tl.constexpr(schedule.COPY_END)


@triton.jit
def widen_pages(
    cache,
    page_table,
    words,
    copies_offset,
    out,
    NATIVE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
):
    kv_head, target = tl.program_id(0), tl.program_id(1)
    copy = words + copies_offset + target * COPY_WORDS
    slot, first, end = (
        tl.load(copy + COPY_SLOT),
        tl.load(copy + COPY_FIRST),
        tl.load(copy + COPY_END),
    )
    if first < end:
        rows, dims = tl.arange(0, KEYS), tl.arange(0, DIM)[None, :]
        keys = first + rows
        page = tl.load(page_table + slot * TABLE_WIDTH + keys // PAGE, keys < end, 0)
        sources = ((page.to(tl.int64) * KV_HEADS + kv_head) * 2 * PAGE + keys % PAGE) * DIM
        places = ((target.to(tl.int64) * KV_HEADS + kv_head) * 2 * KEYS + rows) * DIM
        source, place, mask = cache + sources[:, None], out + places[:, None], (keys < end)[:, None]
        k, v = tl.load(source + dims, mask, 0), tl.load(source + PAGE * DIM + dims, mask, 0)
        tl.store(place + dims, widen_keys(k, out.dtype.element_ty, NATIVE))
        tl.store(place + KEYS * DIM + dims, widen(v, out.dtype.element_ty, NATIVE))


def widen_contexts(
    cache: jax.Array, batch: RaggedBatch, dtype: DTypeLike
) -> tuple[jax.Array, RaggedBatch]:
    """Returns an unscaled 16-bit copy of the schedule's pages, and the batch that reads it."""
    assert batch.schedule is not None
    words, form = batch.schedule.words, batch.schedule.format
    _, kv_heads, _, page_size, dim = cache.shape
    slots, table_width = batch.page_table.shape
    (widened,) = triton_launch.launch(
        widen_pages,
        *(cache, batch.page_table, words, form.copies_offset),
        outputs=[jax.ShapeDtypeStruct((form.widened_pages, kv_heads, 2, WIDENED_PAGE, dim), dtype)],
        grid=(kv_heads, form.widened_pages),
        gpu=form.gpu,
        num_warps=8,
        NATIVE=form.gpu.has_fp8 and dtype != jnp.bfloat16,
        KV_HEADS=kv_heads,
        PAGE=page_size,
        TABLE_WIDTH=table_width,
        DIM=dim,
        KEYS=WIDENED_PAGE,
    )
    origins = words[form.origins_offset :][:slots]
    pages = jnp.arange(triton.cdiv(table_width * page_size, WIDENED_PAGE), dtype=jnp.int32)
    return widened, batch._replace(page_table=origins[:, None] + pages)
