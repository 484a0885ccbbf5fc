"""The `pool` program, which takes the place of `sample` in a model that embeds or classifies."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.config.pooling import Pooler, TokenClassifier
from jaxllm.models.decoder import Model
from jaxllm.runtime.step import metadata
from jaxllm.runtime.step.functions import State

# A run of the step's tokens, whose sum is multiplied by `weight`.
POOL = np.dtype(
    [("index", np.int32), ("count", np.int32), ("weight", np.float32), ("adapter", np.int32)]
)


def pool(
    model: Model, state: State, words: jax.Array, *, pooler: Pooler
) -> tuple[State, jax.Array]:
    """Return float32 [rows, size]: each run's part of its prompt's embedding, or of its logits."""
    rows, classifier = metadata.unpack(words, POOL), pooler.classifier
    if isinstance(classifier, TokenClassifier):
        logits = model.logits(state.hidden[rows["index"]])
        baseline = 0 if classifier.baseline_id is None else logits[:, classifier.baseline_id, None]
        return state, logits[:, np.array(classifier.token_ids)] - baseline
    if pooler.method == "MEAN":
        x = _sums(model.normed(state.hidden), rows) * rows["weight"][:, None]
    else:
        x = model.normed(state.hidden[rows["index"]]).astype(jnp.float32)
    return state, x if model.classifier is None else model.classifier(x)


def _sums(x: jax.Array, rows: dict[str, jax.Array]) -> jax.Array:
    """Sum runs of x [tokens, hidden] in float32. A NaN reaches only the run that has it."""
    offsets = jnp.arange(len(x)) - rows["index"][:, None]
    is_member = (offsets >= 0) & (offsets < rows["count"][:, None])
    is_finite = jnp.isfinite(x).all(axis=1)
    sums = jnp.dot(
        is_member.astype(x.dtype),
        jnp.where(is_finite[:, None], x, 0),
        precision="highest" if x.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return jnp.where((is_member & ~is_finite).any(axis=1, keepdims=True), jnp.nan, sums)
