"""Paged prefill attention for Hopper, as a Pallas Mosaic GPU kernel."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.mosaic import kernel
from pallas_kernels.attention.mosaic.blocks import by_row, choose_blocks, run_ends, sight_of
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.mosaic import MULTIPLIERS, Ref
from pallas_kernels.target import MOSAIC_TOKENS, Gpu

HEAD_SIZES = (64, 128, 256)
MIN_PAGE_SIZE = 16  # a tile's page numbers must fit the copier's few registers
_WAVES_OF_A_BAND = 3.5


def takes(tokens: int, heads: Heads, page_size: int, gpu: Gpu) -> bool:
    """Whether the kernel is made for these types and shapes, and would fill half of the GPU."""
    blocks = choose_blocks(heads.group, heads.dim)
    programs = tokens // blocks.tokens * heads.kv_heads * heads.group // blocks.heads
    return (
        heads.itemsize == 2
        and heads.dim in HEAD_SIZES
        and tokens >= MOSAIC_TOKENS
        and tokens % blocks.tokens == 0
        and page_size >= MIN_PAGE_SIZE
        and page_size.bit_count() == 1
        and 2 * programs > gpu.multiprocessors
    )


def prefill_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    scale: float | jax.Array,
    window: int | None,
    chunked: bool,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """As `paged_attention`, but the tokens that the schedule has tasks for get no valid result."""
    assert batch.schedule is not None
    tokens, heads, dim = queries.shape
    _, kv_heads, _, page_size, _ = cache.shape
    blocks = choose_blocks(heads // kv_heads, dim)
    count, columns = tokens // blocks.tokens, heads // blocks.heads
    # Blocks of one KV head share its keys in the L2 cache. But a band of heads must last several
    # waves, or its longest blocks would end after all the others.
    least = _WAVES_OF_A_BAND * batch.schedule.format.gpu.multiprocessors / count
    band = min((n for n in range(1, columns) if columns % n == 0 and n >= least), default=columns)

    def paged_prefill(inputs: kernel.Inputs, out: Ref, shared: kernel.Shared) -> None:
        block = count - 1 - lax.axis_index("block")  # late tokens have most work, so start first
        first_head = (lax.axis_index("band") * band + lax.axis_index("heads")) * blocks.heads
        known = scale * math.log2(math.e) if inputs.scale is None else inputs.scale[0]
        program = kernel.Program(blocks, known, inputs, out, shared, block, first_head)
        program.run(lax.axis_index("warpgroup"))

    sight = sight_of(batch, window, chunked)
    rows = jax.tree.map(lambda each: by_row(each, blocks), sight)
    skipped = batch.schedule.words[:1]
    places = (batch.page_table, skipped, run_ends(batch.slots, blocks), sight, rows)
    traced = scale.reshape(1) * math.log2(math.e) if isinstance(scale, jax.Array) else None
    if sinks is not None:
        sinks = jnp.repeat(sinks * math.log2(math.e), blocks.tokens_each).reshape(columns, -1)
    return plgpu.kernel(
        paged_prefill,
        out_type=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        scratch_types=[kernel.shared_types(blocks, page_size, dim, queries.dtype)],
        grid=(columns // band, count, band),
        grid_names=("band", "block", "heads"),
        num_threads=MULTIPLIERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(kernel.Inputs(queries, cache, *places, traced, sinks))
