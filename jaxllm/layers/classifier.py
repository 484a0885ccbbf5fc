"""The classifier on a pooled vector. It is tiny, so every device has all of it."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import pooling as specs
from jaxllm.layers.tower import Dense
from jaxllm.parallel.sharding import Axis, Layout


class Classifier(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.Classifier) -> None:
        self.dense = Dense(layout, Axis.HIDDEN, Axis.HIDDEN) if spec.dense else None
        self.out_proj = Dense(layout, Axis.HIDDEN, Axis(spec.num_labels), bias=spec.dense)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Return logits [rows, labels] for x [rows, hidden]. Both are float32."""
        return self.out_proj(x if self.dense is None else jnp.tanh(self.dense(x)))
