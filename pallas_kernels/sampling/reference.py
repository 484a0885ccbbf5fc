"""Sampling in XLA, by sorting."""

import jax
import jax.numpy as jnp

from pallas_kernels.sampling.settings import NON_FINITE, Sampling


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _gumbel(row: Sampling, size: int) -> jax.Array:
    bits = _mix(_mix(jnp.arange(size, dtype=jnp.uint32) + row.key_low) ^ row.key_high)
    # The winners come from near 0, where a float resolves all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _raise_floor(scaled: jax.Array, floor: jax.Array, row: Sampling) -> jax.Array:
    """Returns the smallest of scaled [vocabulary] that also passes top_k and top_p."""
    ordered = -jnp.sort(-scaled)
    floor = jnp.where(row.top_k > 0, jnp.maximum(floor, ordered[row.top_k - 1]), floor)
    mass = jnp.cumsum(jnp.where(ordered >= floor, jnp.exp(ordered), 0))
    last = jnp.argmax(mass >= row.top_p * mass[-1])
    return jnp.where(row.top_p < 1, jnp.maximum(floor, ordered[last]), floor)


def _draw(logits: jax.Array, row: Sampling) -> jax.Array:
    scaled = (logits - logits.max()) / row.temperature
    floor = jnp.log(row.min_p)
    filtered = (row.top_k > 0) | (row.top_p < 1)
    floor = jax.lax.cond(filtered, lambda: _raise_floor(scaled, floor, row), lambda: floor)
    return jnp.argmax(jnp.where(scaled >= floor, scaled + _gumbel(row, len(logits)), -jnp.inf))


def sample(logits: jax.Array, settings: Sampling) -> jax.Array:
    def sample_row(inputs: tuple[jax.Array, Sampling]) -> jax.Array:
        logits, row = inputs
        token = jax.lax.cond(row.temperature > 0, _draw, lambda x, _: jnp.argmax(x), logits, row)
        finite = (logits < jnp.inf).all() & (logits > -jnp.inf).any()
        return jnp.where(finite, token, NON_FINITE)

    return jax.lax.map(sample_row, (logits, settings))
