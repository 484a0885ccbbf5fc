"""Dense attention in XLA, for one head of one tile and a block of its queries at a time."""

import jax
import jax.numpy as jnp

QUERY_BLOCK = 1024


def dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
    tiles, patches, heads, dim = q.shape

    def attend_head(head: list[jax.Array]) -> jax.Array:
        queries, keys, values = (x.astype(jnp.float32) for x in head)  # [patches, dim]

        def attend(query: jax.Array) -> jax.Array:
            weights = jax.nn.softmax(scale * jnp.dot(query, keys.T, precision="highest"))
            return jnp.dot(weights, values, precision="highest")

        return jax.lax.map(attend, queries, batch_size=QUERY_BLOCK).astype(q.dtype)

    out = jax.lax.map(attend_head, [x.swapaxes(1, 2).reshape(-1, patches, dim) for x in (q, k, v)])
    return out.reshape(tiles, heads, patches, dim).swapaxes(1, 2)


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bounds: jax.Array, scale: float
) -> jax.Array:
    patches = jnp.arange(len(q))

    def attend_head(head: list[jax.Array]) -> jax.Array:
        queries, keys, values = (x.astype(jnp.float32) for x in head)  # [patches, dim]
        # A mask hides a key that is NaN, but a weight of zero does not hide such a value.
        is_finite = jnp.isfinite(values).all(axis=1, keepdims=True)
        keys, values = jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)

        def attend(patch: tuple[jax.Array, jax.Array]) -> jax.Array:
            query, (start, end) = patch
            scores = scale * jnp.dot(query, keys.T, precision="highest")
            scores = jnp.where((start <= patches) & (patches < end), scores, -jnp.inf)
            return jnp.dot(jax.nn.softmax(scores), values, precision="highest")

        return jax.lax.map(attend, (queries, bounds), batch_size=QUERY_BLOCK).astype(q.dtype)

    return jax.lax.map(attend_head, [x.swapaxes(0, 1) for x in (q, k, v)]).swapaxes(0, 1)
