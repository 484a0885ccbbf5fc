"""Grouped-query attention of a ragged batch over a paged KV cache."""

import jax
from jax.typing import DTypeLike

from pallas_kernels.attention import reference
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.dense import dense_attention
from pallas_kernels.attention.schedule import ScheduleFormat
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu

__all__ = ["RaggedBatch", "dense_attention", "paged_attention", "schedule_format"]


def schedule_format(
    tokens: int,
    heads: Heads,
    gpu: Gpu,
    *,
    max_sequences: int,
    max_length: int,
    page_size: int,
    invariant: bool = False,
) -> ScheduleFormat:
    """Returns the format for a token bucket, which also decides on the Mosaic GPU kernel."""
    uses_mosaic = gpu.mosaic and not invariant
    if uses_mosaic:
        from pallas_kernels.attention import mosaic

        uses_mosaic = mosaic.takes(tokens, heads, page_size, gpu)
    return ScheduleFormat(tokens, max_sequences, heads, gpu, invariant, uses_mosaic, max_length)


def paged_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    *,
    gpu: Gpu | None,
    scale: float,
    window: int | None = None,
    chunked: bool = False,
    cache_scales: jax.Array | None = None,
    sinks: jax.Array | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns [tokens, heads, head_dim], with zeros for padding.

    It is causal, unless `batch.horizons` lets tokens see ahead.

    Args:
        queries: [tokens, heads, head_dim].
        cache: [pages, kv_heads, 2, page_size, head_dim]. It already holds this batch, and all its
            values are finite, as `rotate_and_cache` leaves them.
        window: how many keys a query sees up to and including its own. Pages before those may be
            anyone's.
        chunked: the window does not slide: a query sees only its own block of that many positions.
        cache_scales: float32 [2], if the cache holds FP8 bytes: they multiply keys, and values.
        sinks: float32 [heads]: one more logit in each head's softmax, not scaled, with no value.
        dtype: of the result, if not that of the queries.
    """
    dtype = queries.dtype if dtype is None else dtype
    arguments = (queries, cache, batch, cache_scales, sinks, scale, window, chunked, dtype)
    if gpu is None:
        return reference.paged_attention(*arguments)
    from pallas_kernels.attention import triton

    assert batch.schedule is not None
    assert batch.schedule.format.invariant == batch_invariant.value
    if not batch.schedule.format.mosaic:
        return triton.paged_attention(*arguments)
    from pallas_kernels.attention import mosaic

    if cache_scales is None:
        chunks = mosaic.prefill_attention(queries, cache, batch, scale, window, chunked, sinks)
    else:
        from pallas_kernels.attention.widened import widen_contexts

        widened = widen_contexts(cache, batch, queries.dtype)
        key_scale, value_scale = cache_scales
        scaled = scale * key_scale
        chunks = mosaic.prefill_attention(queries, *widened, scaled, window, chunked, sinks)
        chunks *= value_scale
    return triton.paged_attention(*arguments, chunks.astype(dtype))
