"""Rotates queries and keys, and writes keys and values to their pages."""

import jax

from pallas_kernels.rope_cache import reference
from pallas_kernels.rope_cache.reference import Parts
from pallas_kernels.target import Gpu

__all__ = ["Parts", "rotate_and_cache"]


def rotate_and_cache(
    qkv: jax.Array,
    cos_sin: jax.Array | None,
    cache: jax.Array,
    slot_mapping: jax.Array,
    *,
    gpu: Gpu | None,
    interleaved: bool = False,
    query_norm: jax.Array | None = None,
    key_norm: jax.Array | None = None,
    unit_norm: bool = False,
    eps: float = 0.0,
    positions: jax.Array | None = None,
    temperature: tuple[float, int] | None = None,
    cache_scales: jax.Array | None = None,
    parts: Parts = "qkv",
    value_norm: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries [tokens, heads, head_dim] and the cache, updated in place.

    Queries and keys come out with the first element of every pair before all the second ones. That
    changes no score. Elements that do not turn count as pairs too.

    Cached values are always finite. Attention multiplies those that it masks by zero, and zero
    times NaN would spread to earlier tokens and to a page's next owner. So a value that is not
    finite is stored as zero and makes its key NaN, which reaches only the queries that see it.
    In FP8, finite numbers saturate, and a key that is not finite is stored as NaN too.

    A GPU with FP8 widens it far faster to float16 than to bfloat16. So there, the bfloat16 queries
    for an FP8 cache come out as float16, and saturate too.

    Args:
        qkv: [tokens, heads + 2 * kv_heads, head_dim]: queries, then keys, then values.
        cos_sin: float32 [tokens, rotary_dim]: cosines, then sines. Element i turns with element
            i + rotary_dim / 2, and those from rotary_dim on do not turn. With None, none does.
        cache: [pages, kv_heads, 2, page_size, head_dim], keys before values.
        slot_mapping: int32 [tokens], page * page_size + offset. Negative for padding.
        interleaved: element 2i turns with element 2i + 1.
        query_norm, key_norm: [head_dim], the weights of an RMSNorm on each head before it turns.
        unit_norm: an RMSNorm without weights on each query and key head, after it turns.
        positions: int32 [tokens], each token's p for the temperature.
        temperature: (gain, period). Queries grow by 1 + gain * ln(1 + (p + 1) // period).
        cache_scales: float32 [2], if the cache holds FP8 bytes: they divide keys, and values.
        parts: what `qkv` holds. With "qk", the values are the keys as they come in. With "q",
            nothing is written.
        value_norm: an RMSNorm without weights on each value head.
    """
    arrays = (qkv, cos_sin, cache, slot_mapping, query_norm, key_norm, positions, cache_scales)
    options = (interleaved, unit_norm, eps, temperature, parts, value_norm)
    if gpu is None:
        return reference.rotate_and_cache(*arrays, *options)
    from pallas_kernels.rope_cache import triton

    return triton.rotate_and_cache(*arrays, *options, gpu)
