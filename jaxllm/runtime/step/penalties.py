"""What changes a request's logits before sampling: logit_bias, min_tokens and the penalties."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.types.requests import SamplerSettings
from jaxllm.types.sampling import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS
from jaxllm.types.step import Admission

IN_PROMPT = 1 << 15
MAX_COUNT = IN_PROMPT - 1


class Penalties[Array](NamedTuple):
    """The penalty state of one slot, or of all with a leading axis. Ids pad past the vocabulary."""

    counts: Array  # uint16 [vocabulary]: times generated, plus IN_PROMPT
    bias_ids: Array  # int32 [MAX_LOGIT_BIASES]
    biases: Array  # float32 [MAX_LOGIT_BIASES]
    stop_ids: Array  # int32 [MAX_STOP_TOKEN_IDS]


def are_used(settings: SamplerSettings) -> bool:
    return bool(
        settings.logit_bias
        or settings.min_tokens
        or settings.presence_penalty
        or settings.frequency_penalty
        or settings.repetition_penalty != 1
    )


def blank(vocab_size: int) -> Penalties[np.ndarray]:
    return Penalties(
        counts=np.zeros(vocab_size, np.uint16),
        bias_ids=np.full(MAX_LOGIT_BIASES, vocab_size, np.int32),
        biases=np.zeros(MAX_LOGIT_BIASES, np.float32),
        stop_ids=np.full(MAX_STOP_TOKEN_IDS, vocab_size, np.int32),
    )


def of(admission: Admission, vocab_size: int) -> Penalties[np.ndarray]:
    """Build the penalty state of a newly admitted sequence."""
    request, entry = admission.request, blank(vocab_size)
    generated, counts = np.unique(np.array(admission.output_token_ids, int), return_counts=True)
    entry.counts[generated] = counts.clip(max=MAX_COUNT)
    entry.counts[request.prompt_token_ids] |= IN_PROMPT
    bias = request.sampler.logit_bias
    entry.bias_ids[: len(bias)], entry.biases[: len(bias)] = list(bias), list(bias.values())
    entry.stop_ids[: len(request.sampler.held_token_ids)] = request.sampler.held_token_ids
    return entry


def apply(
    logits: jax.Array,
    table: Penalties[jax.Array],
    rows: dict[str, jax.Array],
    drafted: jax.Array | None = None,
) -> jax.Array:
    """Return `logits` [rows, vocabulary] with each row's biases, bans and penalties applied.

    A row ignores the state that it does not use, which may be stale. `drafted` [rows, most drafts]
    has the draft tokens that each row follows, padded with -1, which count too.
    """
    row = {name: column[:, None] for name, column in rows.items()}
    counts, bias_ids, biases, stop_ids = (array[rows["slot"]] for array in table)
    each, nowhere = jnp.arange(len(logits))[:, None], logits.shape[1]
    logits = logits.at[each, jnp.where(row["has_bias"], bias_ids, nowhere)].add(biases, mode="drop")
    banned = jnp.where(row["bans_stops"], stop_ids, nowhere)
    logits = logits.at[each, banned].add(-jnp.inf, mode="drop")

    if drafted is not None:
        extra = (drafted[:, :, None] == jnp.arange(nowhere)).sum(axis=1, dtype=counts.dtype)
        counts += jnp.minimum(extra, MAX_COUNT - (counts & MAX_COUNT))
    repetition = jnp.where(counts > 0, row["repetition_penalty"], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    generated = counts & MAX_COUNT
    return logits - row["frequency_penalty"] * generated - row["presence_penalty"] * (generated > 0)


def count(table: Penalties[jax.Array], slots: jax.Array, tokens: jax.Array) -> Penalties[jax.Array]:
    """Count one generated token, of `tokens` [rows], in each of `slots` [rows]."""
    before = table.counts[slots, tokens]
    after = before + ((before & MAX_COUNT) < MAX_COUNT)
    return table._replace(counts=table.counts.at[slots, tokens].set(after, mode="drop"))
