"""RoPE and the cache write in XLA."""

from typing import Literal

import jax
import jax.numpy as jnp

from pallas_kernels import fp8
from pallas_kernels.norm import rms_norm

type Parts = Literal["qkv", "qk", "q"]


def rotate_and_cache(
    qkv: jax.Array,
    cos_sin: jax.Array | None,
    cache: jax.Array,
    slot_mapping: jax.Array,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    positions: jax.Array | None,
    cache_scales: jax.Array | None,
    interleaved: bool,
    unit_norm: bool,
    eps: float,
    temperature: tuple[float, int] | None,
    parts: Parts,
    value_norm: bool,
) -> tuple[jax.Array, jax.Array]:
    pages, kv_heads, _, page_size, dim = cache.shape
    rotary_dim = dim if cos_sin is None else cos_sin.shape[1]
    wide = qkv.astype(jnp.float32)

    def rotate(heads: jax.Array, norm: jax.Array | None) -> jax.Array:
        if norm is not None:
            heads = rms_norm(heads, norm, eps, gpu=None)
        if interleaved:
            heads = jnp.concatenate([heads[..., ::2], heads[..., 1::2]], axis=-1)
        elif rotary_dim < dim:
            runs = jnp.split(heads, [rotary_dim // 2, rotary_dim, (rotary_dim + dim) // 2], -1)
            heads = jnp.concatenate([*runs[::2], *runs[1::2]], axis=-1)
        if cos_sin is not None:
            (a, b), (cos, sin) = jnp.split(heads, 2, -1), jnp.split(cos_sin[:, None], 2, -1)
            if rotary_dim < dim:
                rest = ((0, 0), (0, 0), (0, (dim - rotary_dim) // 2))
                cos, sin = jnp.pad(cos, rest, constant_values=1), jnp.pad(sin, rest)
            heads = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        return rms_norm(heads, jnp.ones(()), eps, gpu=None) if unit_norm else heads

    heads = qkv.shape[1] - (len(parts) - 1) * kv_heads
    queries = rotate(wide[:, :heads], query_norm)
    if temperature is not None:
        assert positions is not None
        gain, period = temperature
        queries *= 1 + gain * jnp.log1p((positions[:, None, None] + 1) // period)
    if parts == "q":
        return queries.astype(qkv.dtype), cache
    keys = rotate(wide[:, heads : heads + kv_heads], key_norm)
    values = wide[:, -kv_heads:]
    if value_norm:
        values = rms_norm(values, jnp.ones(()), eps, gpu=None)
    finite = jnp.isfinite(values).all(axis=-1, keepdims=True)
    if cache_scales is not None:
        finite &= jnp.isfinite(keys).all(axis=-1, keepdims=True)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    if cache_scales is not None:
        entries = fp8.narrow(entries / cache_scales[:, None])

    # An index for every leading axis, or XLA would copy the cache to suit the scatter.
    slot = slot_mapping[:, None, None]
    page = jnp.where(slot < 0, pages, slot // page_size)
    where = (page, jnp.arange(kv_heads)[:, None], jnp.arange(2), slot % page_size)
    return queries.astype(qkv.dtype), cache.at[where].set(entries.astype(cache.dtype), mode="drop")
