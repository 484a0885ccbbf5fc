"""Attention whose heads' outputs are multiplied by the sigmoid of a gate."""

import jax
import jax.numpy as jnp

from jaxllm.config import layers as specs
from jaxllm.layers.attention import Attention, head_axes
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear
from jaxllm.parallel.sharding import Axis, Layout


class GatedAttention(Attention):
    def __init__(self, layout: Layout, spec: specs.GatedAttention) -> None:
        super().__init__(layout, spec)
        gated = Axis.of_queries(spec.num_heads, spec.num_kv_heads, 2 * spec.head_dim)
        _, keys = head_axes(spec)
        parts = [("q_proj", gated), ("k_proj", keys), ("v_proj", keys)]
        self.qkv_proj = ColumnParallelLinear(layout, Axis.HIDDEN, parts, bias=spec.qkv_bias)
        self.gated_width = layout.local_size(gated)

    def attend(self, x: jax.Array, batch: Batch, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
        gated, keys_and_values = jnp.split(x, [self.gated_width], axis=1)
        halves = jnp.unstack(gated.reshape(len(x), -1, 2, self.spec.head_dim), axis=2)
        queries, gates = (half.reshape(len(x), -1) for half in halves)
        heads, cache = super().attend(jnp.hstack([queries, keys_and_values]), batch, cache)
        return (heads * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(x.dtype), cache
