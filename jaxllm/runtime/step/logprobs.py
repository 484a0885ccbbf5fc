"""Log probabilities of chosen tokens and of the likeliest ones."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.types.sampling import MAX_LOGPROBS
from pallas_kernels.invariance import batch_invariant, sum_in_order

GROUP = 128
# The logit of a token that cannot be drawn. With -inf it would tie with the padding of `_top_k`.
EXCLUDED = np.finfo(np.float32).min


# int32 [rows, 3 + 2 * MAX_LOGPROBS]: the fields of a TokenLogprobs, with floats as their bits. It
# is one array because the host pays for each transfer.
type Logprobs = jax.Array


def compute(logits: jax.Array, token_ids: jax.Array) -> Logprobs:
    """Return the `Logprobs` of `token_ids` [rows] under `logits`, float32 [rows, vocabulary].

    The logits are read once for the groups' maxima, and once more for the total and the rank.
    """
    top_logits, top_ids = _top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    chosen = jnp.take_along_axis(logits, token_ids[:, None], axis=1)
    peak = top_logits[:, :1]
    total = peak + jnp.log(row_sums(jnp.exp(logits - peak)))[:, None]
    ranks = 1 + (logits > chosen).sum(axis=1, keepdims=True)
    logprob, top_logprobs = (
        jnp.where(each == EXCLUDED, -jnp.inf, each - total).view(jnp.int32)
        for each in (chosen, top_logits)
    )
    return jnp.hstack([token_ids[:, None], logprob, ranks, top_ids, top_logprobs], dtype=jnp.int32)


def row_sums(values: jax.Array) -> jax.Array:
    return sum_in_order(values, 1) if batch_invariant.value else values.sum(axis=1)


def columns_of(words: np.ndarray, top: int) -> tuple[np.ndarray, ...]:
    """Split rows of `Logprobs` into their fields, keeping only the `top` likeliest tokens."""
    floats, middle = words.view(np.float32), (words.shape[1] + 3) // 2
    likeliest = words[:, 3:middle][:, :top], floats[:, middle:][:, :top]
    return words[:, 0], floats[:, 1], words[:, 2], *likeliest


def _top_k(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Return each row's k largest logits and their ids, without sorting it as `lax.top_k` would.

    The k largest lie in the k groups with the largest maxima.
    """
    rows, size = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -size % GROUP)), constant_values=-jnp.inf)
    groups = padded.reshape(rows, -1, GROUP)
    _, best = jax.lax.top_k(groups.max(axis=2), min(k, groups.shape[1]))
    candidates = jnp.take_along_axis(groups, best[:, :, None], axis=1).reshape(rows, -1)
    values, at = jax.lax.top_k(candidates, k)
    return values, jnp.take_along_axis(best, at // GROUP, axis=1) * GROUP + at % GROUP
