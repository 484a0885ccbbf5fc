"""The logits that a token is drawn from, after temperature, min_p, top_k and top_p."""

import jax
import jax.numpy as jnp

from jaxllm.runtime.step.logprobs import EXCLUDED, row_sums
from pallas_kernels.sampling import Sampling

_MAGNITUDE_BITS = 31  # of a float32


def processed_logits(logits: jax.Array, settings: Sampling, drawn: jax.Array) -> jax.Array:
    """Scale `logits` [rows, vocabulary], and set the tokens that cannot be drawn to EXCLUDED.

    A greedy row is neither scaled nor filtered. The token in `drawn` [rows] always stays, in case
    the sampler has rounded the edge of the nucleus the other way.
    """
    is_random = settings.temperature > 0
    temperature = jnp.where(is_random, settings.temperature, 1)[:, None]
    gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits) / temperature
    limit = jnp.where(is_random, jnp.abs(jnp.log(settings.min_p)), jnp.inf)
    uses_k, uses_p = is_random & (settings.top_k > 0), is_random & (settings.top_p < 1)
    limit = _tighten(limit, gaps, uses_k, settings.top_k.astype(jnp.float32), by_mass=False)
    total = _amount_within(limit, gaps, by_mass=True)
    limit = _tighten(limit, gaps, uses_p, settings.top_p * total, by_mass=True)
    limit = jnp.maximum(limit[:, None], jnp.take_along_axis(gaps, drawn[:, None], axis=1))
    return jnp.where((gaps <= limit) & (gaps < jnp.inf), -gaps, EXCLUDED)


def _amount_within(limit: jax.Array, gaps: jax.Array, *, by_mass: bool) -> jax.Array:
    """Return the number, or the mass, of each row's tokens whose gap to the peak is in `limit`."""
    each = jnp.exp(-gaps) if by_mass else jnp.ones_like(gaps)
    return row_sums(jnp.where(gaps <= limit[:, None], each, 0))


def _tighten(
    limit: jax.Array, gaps: jax.Array, applies: jax.Array, wanted: jax.Array, *, by_mass: bool
) -> jax.Array:
    """Lower the rows' limits to the least that keeps the `wanted` amount, where that `applies`.

    It bisects on the limit's bits, which are in the order of its values, and so needs no sort.
    """

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = _amount_within(middle.view(jnp.float32), gaps, by_mass=by_mass) >= wanted
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(
            enough, middle, high
        )

    high = limit.view(jnp.int32)
    _, high = jax.lax.fori_loop(0, applies.any() * _MAGNITUDE_BITS, halve, (0 * high, high))
    return jnp.where(applies, high.view(jnp.float32), limit)
