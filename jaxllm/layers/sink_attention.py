"""Attention in which each head can also attend to nothing."""

import jax
import jax.numpy as jnp

from jaxllm.config import layers as specs
from jaxllm.layers.attention import Attention
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight


class SinkAttention(Attention):
    def __init__(self, layout: Layout, spec: specs.SinkAttention) -> None:
        super().__init__(layout, spec)
        heads = Axis.of_queries(spec.num_heads, spec.num_kv_heads, head_dim=1)
        self.sinks = Weight.abstract(layout, Source((heads,)), dtype=jnp.float32)

    def extra_logits(self) -> jax.Array:
        return self.sinks.get_value()
