"""The indexer in XLA, token by token. It scores only live keys, so a CPU can serve with it."""

import jax
import jax.numpy as jnp

from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.reference import KEY_BLOCK
from pallas_kernels.indexer.operands import IndexerShape, Projected
from pallas_kernels.invariance import in_blocks
from pallas_kernels.latent.reference import places_of, read_entries, rotate, write_entries


def choose_keys(
    projected: Projected,
    norm: tuple[jax.Array, jax.Array],
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    batch: RaggedBatch,
    shape: IndexerShape,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    def turned(x: jax.Array) -> jax.Array:
        start, rest = jnp.split(x.reshape(len(x), -1, shape.dim), [shape.rotary], axis=2)
        return jnp.concatenate([rotate(start, cos_sin, shape.interleaved), rest], axis=2)

    def normalize(x: jax.Array) -> jax.Array:
        x -= x.mean(axis=1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + eps) * norm[0] + norm[1]

    *_, page_size, width = cache.shape
    keys = turned(in_blocks(normalize, projected.keys.astype(jnp.float32)))[:, 0]
    cache = write_entries(cache, slot_mapping, width - shape.dim, keys)
    queries = turned(projected.queries)
    blocks = -(-max(batch.page_table.shape[1] * page_size, shape.top_k) // KEY_BLOCK)

    def add_token(token: jax.Array, chosen: jax.Array) -> jax.Array:
        last, pages = batch.positions[token], batch.page_table[batch.slots[token]]
        first = jnp.zeros_like(chosen[0]) + jnp.arange(shape.top_k)

        def add_block(index: jax.Array, scores: jax.Array) -> jax.Array:
            keys = index * KEY_BLOCK + jnp.arange(KEY_BLOCK)
            entries = read_entries(cache, places_of(keys, pages, page_size))[:, -shape.dim :]
            by_head = jnp.dot(entries, queries[token].T, precision="highest")
            own = jnp.dot(jnp.maximum(by_head, 0), projected.weights[token], precision="highest")
            # A key that is not finite is chosen, so that its request fails.
            own = jnp.where(own == 0, 0, jnp.where(jnp.isnan(own), jnp.inf, own))
            return scores.at[index].set(jnp.where(keys <= last, own, -jnp.inf))

        def best() -> jax.Array:
            blank = jnp.full_like(cache, -jnp.inf, jnp.float32, (blocks, KEY_BLOCK))
            scores = jax.lax.fori_loop(0, last // KEY_BLOCK + 1, add_block, blank)
            return jnp.sort(jax.lax.top_k(scores.ravel(), shape.top_k)[1])

        positions = jax.lax.cond(last < shape.top_k, lambda: first, best)
        return chosen.at[token].set(places_of(positions, pages, page_size))

    # Made like the cache, so that it varies over the mesh as the choices do.
    chosen = jnp.zeros_like(cache, jnp.int32, (len(keys), shape.top_k))
    return jax.lax.fori_loop(0, (batch.positions >= 0).sum(), add_token, chosen), cache
