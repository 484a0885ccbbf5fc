"""Multi-head latent attention (MLA) of a ragged batch over a paged cache of latents.

A token's keys and values are projections of its latent. Attention may absorb those instead: it
projects each query into the latents' space, attends to the latents, and projects the result.
"""

import jax

from pallas_kernels.attention import RaggedBatch
from pallas_kernels.latent import reference
from pallas_kernels.latent.shape import LatentShape
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.matrix import Matrix
from pallas_kernels.target import Gpu

__all__ = ["LatentShape", "cache_latents", "latent_attention"]


def cache_latents(
    compressed: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    *,
    gpu: Gpu | None,
    shape: LatentShape,
    norm: jax.Array,
    query_norm: jax.Array | None,
    eps: float,
    cache_scales: jax.Array | None = None,
) -> tuple[jax.Array | None, jax.Array]:
    """Returns the queries' normalized latent, if there is one, and the cache, updated in place.

    As in `rotate_and_cache`, cached values are always finite: a token that is not has its latent
    stored as zero, and its rotary key as NaN.

    Args:
        compressed: [tokens, query rank + rank + rotary]: two latents, and the rotary key.
        cos_sin: float32 [tokens, rotary]: cosines, then sines.
        cache: [pages, 1, 1, page_size, at least rank + rotary].
        slot_mapping: int32 [tokens], page * page_size + offset. Negative for padding.
        norm, query_norm: [rank] and [query rank], the weights of the latents' RMSNorms.
        cache_scales: float32 [2], if the cache holds FP8 bytes. The first divides whole entries.
    """
    arrays = (compressed, cos_sin, cache, slot_mapping, norm, query_norm, cache_scales)
    if gpu is None:
        return reference.cache_latents(*arrays, shape, eps)
    from pallas_kernels.latent import store

    return store.cache_latents(*arrays, shape, eps, gpu)


def latent_attention(
    queries: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    weight: Matrix,
    *,
    gpu: Gpu | None,
    shape: LatentShape,
    scale: float,
    cache_scales: jax.Array | None = None,
    adapters: Adapters | None = None,
    chosen: jax.Array | None = None,
) -> jax.Array:
    """Returns causal attention's result [tokens, heads, value_dim], with zeros for padding.

    Args:
        queries: [tokens, heads, key_dim + rotary], not yet rotated.
        cache: as `cache_latents` leaves it, with this batch in it.
        batch: on a GPU, with a schedule from `plan_latent`.
        weight: [heads * (key_dim + value_dim), rank]: each head's keys, then its values.
        adapters: of that weight.
        chosen: int32 [tokens, top_k], in sparse attention: the entries that each token attends to,
            numbered as in a slot mapping. Only the first position + 1 count.
    """
    arrays = (queries, cos_sin, cache, batch, weight, cache_scales, adapters, chosen)
    if gpu is None:
        return reference.latent_attention(*arrays, shape, scale)
    from pallas_kernels.latent import forms

    return forms.latent_attention(*arrays, scale)
