"""Latent attention in XLA, always absorbed. It reads only live entries, so a CPU can serve."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels import fp8, mixed_input
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.reference import KEY_BLOCK, Softmax
from pallas_kernels.invariance import in_blocks
from pallas_kernels.latent.shape import LatentShape
from pallas_kernels.lora.reference import by_segment
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.matrix import Matrix
from pallas_kernels.norm import rms_norm

_einsum = partial(jnp.einsum, precision="highest")


def rotate(x: jax.Array, cos_sin: jax.Array, interleaved: bool) -> jax.Array:
    """Turns the pairs of x [tokens, heads, rotary] where they lie. The result is float32."""
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = jnp.unstack(x.reshape(*x.shape[:2], *pairs), axis=axis)
    cos, sin = jnp.split(cos_sin[:, None], 2, axis=-1)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis).reshape(x.shape)


def write_entries(cache: jax.Array, slot_mapping: jax.Array, start: int, x: jax.Array) -> jax.Array:
    """Writes x [tokens, width] to the tokens' entries, from column `start` on."""
    pages, _, _, page_size, _ = cache.shape
    page = jnp.where(slot_mapping < 0, pages, slot_mapping // page_size)
    x = fp8.narrow(x) if cache.dtype == jnp.uint8 else x.astype(cache.dtype)
    where = (page, 0, 0, slot_mapping % page_size, slice(start, start + x.shape[1]))
    return cache.at[where].set(x, mode="drop")


def read_entries(cache: jax.Array, places: jax.Array) -> jax.Array:
    """Returns float32 [places, width], for places numbered as in a slot mapping."""
    page, offset = jnp.divmod(places, cache.shape[3])
    entries = cache.at[page, 0, 0, offset].get(mode="clip")
    return fp8.widen(entries) if cache.dtype == jnp.uint8 else entries.astype(jnp.float32)


def places_of(keys: jax.Array, pages: jax.Array, page_size: int) -> jax.Array:
    """Returns where the keys at these positions lie, in the sequence that holds `pages`."""
    return pages.at[keys // page_size].get(mode="clip") * page_size + keys % page_size


def dequantized(weight: Matrix) -> jax.Array:
    if isinstance(weight, mixed_input.GroupQuantized):
        return in_stored_order(mixed_input.dequantize(weight), weight.order)
    return fp8.dequantize(weight) if isinstance(weight, fp8.Fp8) else weight


def in_stored_order(values: jax.Array, order: jax.Array | None) -> jax.Array:
    """Undoes the sorting of a weight's inputs into their groups."""
    return values if order is None else jnp.zeros_like(values).at[:, order].set(values)


def cache_latents(
    compressed: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    norm: jax.Array,
    query_norm: jax.Array | None,
    cache_scales: jax.Array | None,
    shape: LatentShape,
    eps: float,
) -> tuple[jax.Array | None, jax.Array]:
    end = compressed.shape[1] - shape.rotary
    queries, latent, key = jnp.split(compressed, [end - shape.rank, end], axis=1)
    latent = rms_norm(latent.astype(jnp.float32), norm, eps, gpu=None)
    key = rotate(key[:, None], cos_sin, shape.interleaved)[:, 0]
    finite = jnp.isfinite(jnp.hstack([latent, key])).all(axis=1, keepdims=True)
    entries = jnp.hstack([jnp.where(finite, latent, 0), jnp.where(finite, key, jnp.nan)])
    if cache_scales is not None:
        entries /= cache_scales[0]
    normed = None if query_norm is None else rms_norm(queries, query_norm, eps, gpu=None)
    return normed, write_entries(cache, slot_mapping, 0, entries)


def latent_attention(
    queries: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    weight: Matrix,
    cache_scales: jax.Array | None,
    adapters: Adapters | None,
    chosen: jax.Array | None,
    shape: LatentShape,
    scale: float,
) -> jax.Array:
    by_head = dequantized(weight).astype(jnp.float32).reshape(shape.heads, -1, shape.rank)
    key_weight, value_weight = jnp.split(by_head, [shape.key_dim], axis=1)
    plain, turning = jnp.split(queries.astype(jnp.float32), [shape.key_dim], axis=2)

    def adapted(x: jax.Array, product: Callable[..., jax.Array], y: jax.Array) -> jax.Array:
        """Adds to y each token's `product(x, A, B for keys, B for values)`."""
        if adapters is None:
            return y

        def term(rows: jax.Array, matrices: jax.Array) -> jax.Array:
            b = matrices[:, shape.rank :].reshape(len(matrices), shape.heads, -1)
            return product(rows, matrices[:, : shape.rank], *jnp.split(b, [shape.key_dim], axis=2))

        return y + by_segment(x, adapters, 0, shape.rank + weight.shape[0], term, y.shape)

    absorbed = in_blocks(lambda x: _einsum("thd,hdc->thc", x, key_weight), plain)
    absorbed = adapted(plain, lambda x, a, b, _: _einsum("thd,rhd,rc->thc", x, b, a), absorbed)
    absorbed = jnp.concatenate([absorbed, rotate(turning, cos_sin, shape.interleaved)], axis=2)
    entry_scale = 1.0 if cache_scales is None else cache_scales[0]
    latents = entry_scale * _attend(scale * entry_scale * absorbed, cache, batch, chosen, shape)
    values = in_blocks(lambda x: _einsum("thc,hdc->thd", x, value_weight), latents)
    values = adapted(latents, lambda x, a, _, b: _einsum("thc,rc,rhd->thd", x, a, b), values)
    return values.astype(queries.dtype)


def _attend(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    chosen: jax.Array | None,
    shape: LatentShape,
) -> jax.Array:
    """Returns [tokens, heads, rank] for queries [tokens, heads, rank + rotary], token by token."""

    def add_token(token: jax.Array, out: jax.Array) -> jax.Array:
        last = batch.positions[token]
        last = last if chosen is None else jnp.minimum(last, chosen.shape[1] - 1)

        def add_block(index: jax.Array, softmax: Softmax) -> Softmax:
            peak, total, values = softmax
            keys = index * KEY_BLOCK + jnp.arange(KEY_BLOCK)
            seen = jnp.minimum(keys, last)
            if chosen is None:
                places = places_of(seen, batch.page_table[batch.slots[token]], cache.shape[3])
            else:
                places = chosen[token, seen]
            entries = read_entries(cache, places)[:, : queries.shape[2]]
            scores = _einsum("hc,kc->hk", queries[token], entries)
            scores = jnp.where(keys <= last, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = values * decay + _einsum("hk,kc->hc", weights, entries[:, : shape.rank])
            return new_peak, total * decay + weights.sum(axis=1, keepdims=True), values

        zeros = jnp.zeros_like(out[0])
        start = (zeros[:, :1] - 1e30, zeros[:, :1], zeros)
        _, total, values = jax.lax.fori_loop(0, last // KEY_BLOCK + 1, add_block, start)
        return out.at[token].set(values / total)

    out = jnp.zeros_like(queries[..., : shape.rank])
    return jax.lax.fori_loop(0, (batch.positions >= 0).sum(), add_token, out)
