"""The three products with a head's part of the weight that makes keys and values from latents.

Queries go into the latents' space, and attention's results and whole contexts come out of it. Each
kernel adds its tokens' LoRA term, so that adapters need no weight of their own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton import cdiv

from pallas_kernels import triton_launch
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.triton import widen_keys
from pallas_kernels.fp8 import Fp8
from pallas_kernels.latent import schedule
from pallas_kernels.latent.absorbed import block_for
from pallas_kernels.latent.schedule import EXPANDED_PAGE, LatentFormat
from pallas_kernels.latent.store import store_query, turning
from pallas_kernels.lora_pool import pool
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.lora_pool.segments import tile_for
from pallas_kernels.triton_fp8 import widen

PAGE_SLOT, PAGE_FIRST = tl.constexpr(schedule.PAGE_SLOT), tl.constexpr(schedule.PAGE_FIRST)
PAGE_END, PAGE_TOKEN = tl.constexpr(schedule.PAGE_END), tl.constexpr(schedule.PAGE_TOKEN)
PAGE_WORDS = tl.constexpr(schedule.PAGE_WORDS)
STEP = tl.constexpr(64)  # inputs of a product at a time


class Sizes(NamedTuple):
    """What is compiled into these kernels, beside the layer's shape."""

    tile: int  # rows of a program's product
    columns: int  # and its outputs
    held_heads: int  # in the absorbed arrays, where the last block of heads may be padded
    scale_rows: int  # under one scale of an FP8 weight
    scale_group: int
    native: bool  # whether an instruction widens FP8


@triton.jit
def _no_product(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _load_weight(weight, scales, rows, is_row, first, COUNT: tl.constexpr, dtype, SHAPE, SIZES):
    """Returns the weight's rows [rows, COUNT], from its column `first` on."""
    columns = first + tl.arange(0, COUNT)[None, :]
    mask = is_row[:, None] & (columns < SHAPE.rank)
    values = tl.load(weight + rows[:, None] * SHAPE.rank + columns, mask, 0.0)
    if scales is not None:
        groups: tl.constexpr = (SHAPE.rank + SIZES.scale_group - 1) // SIZES.scale_group
        scales += rows[:, None] // SIZES.scale_rows * groups
        if tl.constexpr(SIZES.scale_group) % COUNT == 0:
            factors = tl.load(scales + first // SIZES.scale_group, is_row[:, None], 0.0)
        else:
            factors = tl.load(scales + columns // SIZES.scale_group, mask, 0.0)
        values = (widen(values, tl.float32, SIZES.native) * factors).to(dtype)
    return values


@triton.jit
def _load_inputs(x, is_live, start, INPUTS: tl.constexpr, dtype, NATIVE: tl.constexpr):
    """Returns STEP columns of the rows that `x` points to. They may be a cache's FP8 bytes."""
    columns = start + tl.arange(0, STEP)[None, :]
    values = tl.load(x[:, None] + columns, is_live[:, None] & (columns < INPUTS), 0.0)
    if values.dtype == tl.uint8:
        values = widen(values, tl.float32 if NATIVE else dtype, NATIVE).to(dtype)
    return values


@triton.jit
def _add_adapter(y, x, is_live, INPUTS, adapter, first_input, outputs, is_output, SIZES, LORA):
    """Adds x times two of an adapter's matrices, which start at these columns of its rows."""
    matrices, rank = adapter
    dtype = matrices.dtype.element_ty
    for block in tl.range(0, rank, pool.BLOCK, num_stages=1):
        ranks = block + tl.arange(0, pool.BLOCK)[:, None]
        rows = matrices + ranks.to(tl.int64) * LORA.lora_pool_columns
        low = tl.zeros((y.shape[0], pool.BLOCK), tl.float32)
        for start in range(0, INPUTS, STEP):
            columns = start + tl.arange(0, STEP)[None, :]
            first = tl.load(rows + first_input + columns, (ranks < rank) & (columns < INPUTS), 0.0)
            inputs = _load_inputs(x, is_live, start, INPUTS, dtype, SIZES.native)
            low = tl.dot(inputs, first.T, low, input_precision="ieee")
        second = tl.load(rows + outputs[None, :], (ranks < rank) & is_output[None, :], 0.0)
        y = tl.dot(low.to(dtype), second, y, input_precision="ieee")
    return y


@triton.jit
def _from_latents(x, is_live, rows, is_row, weight, scales, adapter, dtype, SHAPE, SIZES, LORA):
    """Returns float32 [tile, columns]: the latents that `x` points to, times the weight's rows."""
    y = _no_product(SIZES.tile, SIZES.columns)
    for start in range(0, SHAPE.rank, STEP):
        latents = _load_inputs(x, is_live, start, SHAPE.rank, dtype, SIZES.native)
        values = _load_weight(weight, scales, rows, is_row, start, STEP, dtype, SHAPE, SIZES)
        y = tl.dot(latents, values.T, y, input_precision="ieee")
    if adapter is not None:
        y = _add_adapter(
            y, x, is_live, SHAPE.rank, adapter, 0, SHAPE.rank + rows, is_row, SIZES, LORA
        )
    return y


@triton.jit
def _tokens_of(members, TILE: tl.constexpr):
    """Returns a program's tokens: a segment that shares an adapter, or else adjacent ones."""
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return tokens if members is None else tl.load(members + tokens)


@triton.jit
def absorb_queries(
    queries,
    cos_sin,
    weight,
    scales,
    words,
    adapters,
    members,
    out,
    SHAPE: tl.constexpr,
    SIZES: tl.constexpr,
    LORA: tl.constexpr,
):
    """A program takes some columns of one head. The last of each head rotates instead."""
    KEY_DIM: tl.constexpr = SHAPE.key_dim
    BLOCKS: tl.constexpr = (SHAPE.rank + SIZES.columns - 1) // SIZES.columns
    dtype: tl.constexpr = queries.dtype.element_ty
    head, block = tl.program_id(0) // (BLOCKS + 1), tl.program_id(0) % (BLOCKS + 1)
    tokens = _tokens_of(members, SIZES.tile)
    is_live = (tokens >= 0) & (tokens < tl.load(words))
    if tl.max(is_live.to(tl.int32)) == 0:
        return
    tokens = tl.where(is_live, tokens, 0).to(tl.int64)
    x = queries + (tokens * SHAPE.heads + head) * (KEY_DIM + SHAPE.rotary)
    out += (tokens[:, None] * SIZES.held_heads + head) * (SHAPE.rank + SHAPE.rotary)
    if block == BLOCKS:
        dims = tl.arange(0, block_for(SHAPE.rotary))[None, :]
        angles = cos_sin + tokens[:, None] * SHAPE.rotary
        partners, cos, sin = turning(angles, dims, SHAPE.rotary, SHAPE.interleaved)
        own, mask = x[:, None] + KEY_DIM, is_live[:, None] & (dims < SHAPE.rotary)
        turned = tl.load(own + dims, mask, 0.0) * cos + tl.load(own + partners, mask, 0.0) * sin
        store_query(out + SHAPE.rank + dims, turned, mask, dtype)
    else:
        first, first_row = block * SIZES.columns, head * (KEY_DIM + SHAPE.value_dim)
        y = _no_product(SIZES.tile, SIZES.columns)
        for start in range(0, KEY_DIM, STEP):
            rows = start + tl.arange(0, STEP)
            is_row = rows < KEY_DIM
            values = _load_weight(
                weight, scales, first_row + rows, is_row, first, SIZES.columns, dtype, SHAPE, SIZES
            )
            plain = _load_inputs(x, is_live, start, KEY_DIM, dtype, False)
            y = tl.dot(plain, values, y, input_precision="ieee")
        columns = first + tl.arange(0, SIZES.columns)
        if adapters is not None:
            adapter = pool.locate(adapters, tl.program_id(1), tl.num_programs(1), LORA)
            y = _add_adapter(
                *(y, x, is_live, KEY_DIM, adapter, SHAPE.rank + first_row),
                *(columns, columns < SHAPE.rank, SIZES, LORA),
            )
        store_query(out + columns[None, :], y, is_live[:, None] & (columns < SHAPE.rank), dtype)


@triton.jit
def project_results(
    latents,
    weight,
    scales,
    words,
    adapters,
    members,
    num_tokens,
    out,
    SHAPE: tl.constexpr,
    SIZES: tl.constexpr,
    LORA: tl.constexpr,
):
    """A program takes some values of one head. Tokens that were not absorbed get zeros."""
    BLOCKS: tl.constexpr = (SHAPE.value_dim + SIZES.columns - 1) // SIZES.columns
    dtype: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(0) // BLOCKS
    dims = tl.program_id(0) % BLOCKS * SIZES.columns + tl.arange(0, SIZES.columns)
    tokens = _tokens_of(members, SIZES.tile).to(tl.int64)
    is_live, is_dim = (tokens >= 0) & (tokens < tl.load(words)), dims < SHAPE.value_dim
    y = _no_product(SIZES.tile, SIZES.columns)
    adapter = None
    if adapters is not None:
        adapter = pool.locate(adapters, tl.program_id(1), tl.num_programs(1), LORA)
    if tl.max(is_live.to(tl.int32)) > 0:
        x = latents + (tokens * SIZES.held_heads + head) * SHAPE.rank
        rows = head * (SHAPE.key_dim + SHAPE.value_dim) + SHAPE.key_dim + dims
        y = _from_latents(
            x, is_live, rows, is_dim, weight, scales, adapter, dtype, SHAPE, SIZES, LORA
        )
    out += (tokens[:, None] * SHAPE.heads + head) * SHAPE.value_dim + dims[None, :]
    tl.store(out, y, ((tokens >= 0) & (tokens < num_tokens))[:, None] & is_dim[None, :])


@triton.jit
def expand_pages(
    cache,
    page_table,
    cache_scales,
    weight,
    words,
    count_offset,
    pages_offset,
    adapters,
    segment_of_token,
    num_segments,
    out,
    SHAPE: tl.constexpr,
    SIZES: tl.constexpr,
    LORA: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
):
    """Programs take turns at tiles, each of some columns of one head's keys or values in a page."""
    BLOCKS: tl.constexpr = DIM // SIZES.columns
    dtype: tl.constexpr = out.dtype.element_ty
    tiles = tl.load(words + count_offset) * (SHAPE.heads * 2 * BLOCKS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        half, first = tile // BLOCKS, tile % BLOCKS * SIZES.columns
        is_key, head = half % 2 == 0, half // 2 % SHAPE.heads
        own = words + pages_offset + half // (2 * SHAPE.heads) * PAGE_WORDS
        keys = tl.load(own + PAGE_FIRST) + tl.arange(0, SIZES.tile)
        is_live = keys < tl.load(own + PAGE_END)
        pages = page_table + tl.load(own + PAGE_SLOT) * TABLE_WIDTH
        page = tl.load(pages + keys // PAGE, is_live, 0)
        x = cache + (page.to(tl.int64) * PAGE + keys % PAGE) * WIDTH
        dims = first + tl.arange(0, SIZES.columns)
        count = tl.where(is_key, SHAPE.key_dim, SHAPE.value_dim)
        is_dim = dims < count
        adapter = None
        if adapters is not None:
            segment = tl.load(segment_of_token + tl.load(own + PAGE_TOKEN))
            adapter = pool.locate(adapters, segment, num_segments, LORA)
        y = _no_product(SIZES.tile, SIZES.columns)
        if first < count:
            rows = head * (SHAPE.key_dim + SHAPE.value_dim) + tl.where(is_key, 0, SHAPE.key_dim)
            y = _from_latents(
                x, is_live, rows + dims, is_dim, weight, None, adapter, dtype, SHAPE, SIZES, LORA
            )
        if is_key & (first + SIZES.columns > SHAPE.key_dim):  # the rotary key follows the rest
            turned = dims[None, :] - SHAPE.key_dim
            mask = is_live[:, None] & (turned >= 0) & (turned < SHAPE.rotary)
            rotary = tl.load(x[:, None] + SHAPE.rank + turned, mask, 0.0)
            if rotary.dtype == tl.uint8:
                rotary = widen_keys(rotary, tl.float32, SIZES.native)
            y += rotary
        if cache_scales is not None:
            y *= tl.load(cache_scales)
        places = tl.cast(half, tl.int64) * SIZES.tile + tl.arange(0, SIZES.tile)
        tl.store(out + places[:, None] * DIM + dims[None, :], y)


class Projections(NamedTuple):
    """A layer's weight with its adapters, in a step. Its methods launch the kernels."""

    weight: jax.Array | Fp8
    adapters: Adapters | None
    words: jax.Array  # of the step's schedule
    form: LatentFormat

    def absorb(self, queries: jax.Array, cos_sin: jax.Array) -> jax.Array:
        """Returns [tokens, heads in whole blocks, rank + rotary], for absorbed tokens only."""
        shape, heads, gpu = self.form.shape, self.form.heads, self.form.gpu
        # Such a GPU widens FP8 far faster to float16.
        meets_fp8 = heads.fp8 and gpu.has_fp8 and queries.dtype == jnp.bfloat16
        size = (len(queries), heads.kv_heads * heads.group, shape.rank + shape.rotary)
        out = jax.ShapeDtypeStruct(size, jnp.float16 if meets_fp8 else queries.dtype)
        columns = 64 if tile_for(len(queries)) == 16 else 128
        blocks = cdiv(shape.rank, columns) + 1
        return self._by_token(absorb_queries, (queries, cos_sin), (), out, columns, blocks)

    def project(self, latents: jax.Array) -> jax.Array:
        """Returns [tokens, heads, value_dim], with zeros where a token was not absorbed."""
        shape, tokens = self.form.shape, len(latents)
        out = jax.ShapeDtypeStruct((tokens, shape.heads, shape.value_dim), latents.dtype)
        columns = 32 if tile_for(tokens) == 16 else 128
        blocks = cdiv(shape.value_dim, columns)
        return self._by_token(project_results, (latents,), (tokens,), out, columns, blocks)

    def expand(
        self, cache: jax.Array, batch: RaggedBatch, cache_scales: jax.Array | None
    ) -> jax.Array:
        """Returns the schedule's pages as a plain KV cache. The weight must not be quantized."""
        assert not isinstance(self.weight, Fp8)
        form, dim = self.form, self.form.shape.expanded_dim
        lora: tuple[Any, ...] = (None, None, None)
        if self.adapters is not None:
            members = self.adapters.segments.tokens
            segments = jnp.arange(len(members), dtype=jnp.int32)[:, None]
            places = jnp.zeros_like(batch.positions).at[members]
            by_token = places.set(segments, mode="drop", wrap_negative_indices=False)
            lora = (pool.operands(self.adapters), by_token, len(members))
        size = (form.expanded_pages, form.shape.heads, 2, EXPANDED_PAGE, dim)
        (pages,) = triton_launch.launch(
            expand_pages,
            *(cache, batch.page_table, cache_scales, self.weight, self.words),
            *(form.sections["num_pages"].start, form.sections["pages"].start, *lora),
            outputs=[jax.ShapeDtypeStruct(size, self.weight.dtype)],
            grid=(2 * form.gpu.multiprocessors,),
            num_warps=8,
            PAGE=cache.shape[3],
            WIDTH=cache.shape[4],
            TABLE_WIDTH=batch.page_table.shape[1],
            DIM=dim,
            **self._settings(EXPANDED_PAGE, min(dim, 256 // form.heads.itemsize)),
        )
        return pages

    def _by_token(
        self,
        kernel: Any,
        before: tuple[jax.Array, ...],
        after: tuple[int, ...],
        out: jax.ShapeDtypeStruct,
        columns: int,
        blocks: int,
    ) -> jax.Array:
        """Launches a kernel with a program for each tile of tokens, and each block of a head."""
        weight, adapters, tile = self.weight, self.adapters, tile_for(out.shape[0])
        if adapters is None and out.shape[0] > 64 and not self.form.invariant:
            tile = 64  # an adapter's segments are smaller, but each tile reads the weight again
        values = (weight.values, weight.scales) if isinstance(weight, Fp8) else (weight, None)
        lora = (pool.operands(adapters), adapters.segments.tokens) if adapters else (None, None)
        tiles = len(adapters.segments.tokens) if adapters else cdiv(out.shape[0], tile)
        (result,) = triton_launch.launch(
            kernel,
            *(*before, *values, self.words, *lora, *after),
            outputs=[out],
            grid=(self.form.shape.heads * blocks, tiles),
            **self._settings(tile, columns),
        )
        return result

    def _settings(self, tile: int, columns: int) -> dict[str, Any]:
        form, weight = self.form, self.weight
        whole = triton.next_power_of_2(form.shape.rank)
        spans = (weight.rows, weight.group or whole) if isinstance(weight, Fp8) else (1, whole)
        held = form.heads.kv_heads * form.heads.group
        return {
            "gpu": form.gpu,
            "num_stages": 3 if form.heads.itemsize == 2 else 2,
            "SHAPE": form.shape,
            "SIZES": Sizes(tile, columns, held, *spans, form.gpu.has_fp8),
            "LORA": self.adapters and pool.sizes(self.adapters, 1),
        }
