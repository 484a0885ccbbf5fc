"""Paged prefill attention for Hopper, as a Pallas Mosaic GPU kernel."""

import math

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.mosaic import kernel
from pallas_kernels.attention.mosaic.blocks import by_row, choose_blocks, run_ends, sight_of
from pallas_kernels.mosaic import MIN_TOKENS, MULTIPLIERS, Ref
from pallas_kernels.target import Gpu

HEAD_SIZES = (64, 128, 256)
MIN_PAGE_SIZE = 16  # a tile's page numbers must fit the copier's few registers


def takes(queries: jax.Array, cache: jax.Array, gpu: Gpu) -> bool:
    """Whether the kernel is made for these types and shapes, and would fill half of the GPU."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, page_size, _ = cache.shape
    blocks = choose_blocks(heads // kv_heads, dim)
    programs = tokens // blocks.tokens * heads // blocks.heads
    return (
        queries.dtype == cache.dtype
        and cache.dtype.itemsize == 2
        and dim in HEAD_SIZES
        and tokens >= MIN_TOKENS
        and tokens % blocks.tokens == 0
        and page_size >= MIN_PAGE_SIZE
        and page_size.bit_count() == 1
        and 2 * programs > gpu.multiprocessors
    )


def prefill_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    scale: float,
    window: int | None,
    chunked: bool,
) -> jax.Array:
    """As `paged_attention`, but the first `batch.num_decodes` tokens get no valid result."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, page_size, _ = cache.shape
    blocks = choose_blocks(heads // kv_heads, dim)
    count = tokens // blocks.tokens

    def paged_prefill(inputs: kernel.Inputs, out: Ref, shared: kernel.Shared) -> None:
        block = count - 1 - lax.axis_index("block")  # late tokens have most work, so start first
        first_head = lax.axis_index("heads") * blocks.heads
        program = kernel.Program(
            blocks, scale * math.log2(math.e), inputs, out, shared, block, first_head
        )
        program.run(lax.axis_index("warpgroup"))

    sight = sight_of(batch, window, chunked)
    rows = jax.tree.map(lambda each: by_row(each, blocks), sight)
    places = (batch.page_table, batch.num_decodes, run_ends(batch.slots, blocks), sight, rows)
    return plgpu.kernel(
        paged_prefill,
        out_type=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        scratch_types=[kernel.shared_types(blocks, page_size, dim, queries.dtype)],
        grid=(count, heads // blocks.heads),
        grid_names=("block", "heads"),
        num_threads=MULTIPLIERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(kernel.Inputs(queries, cache, *places))
