"""A small input for each block, and the gate through which a block takes it."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.vocabulary import look_up
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.invariance import in_blocks


class LayerInputs(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.LayerInputs) -> None:
        every = Axis(layout.model.num_layers * spec.width)
        self.table = Weight.abstract(layout, Source((Axis.VOCAB, every)))
        self.projection = ColumnParallelLinear(layout, Axis.HIDDEN, Axis(every.size, "tensor"))
        self.norm = RMSNorm(layout, spec.norm, Axis(spec.width))
        self.spec, self.scale = spec, float(layout.dtype.type(spec.width**0.5))  # as in training

    def __call__(self, x: jax.Array, token_ids: jax.Array) -> jax.Array:
        """Return [tokens, blocks * width], for embeddings x. A negative id is of a feature."""
        token_ids = jnp.where(token_ids < 0, self.spec.feature_token_id, token_ids)
        rows = mesh.all_reduce(look_up(self.table.get_value(), token_ids)[0])
        projected = mesh.gather_columns(self.projection(x))[:, : rows.shape[1]]
        projected = in_blocks(lambda y: y.astype(jnp.float32) * x.shape[1] ** -0.5, projected)
        normed = self.norm(projected.reshape(len(x), -1, self.spec.width)).reshape(len(x), -1)
        return in_blocks(self._mean, normed, rows).astype(x.dtype)

    def _mean(self, normed: jax.Array, rows: jax.Array) -> jax.Array:
        return (normed + rows.astype(jnp.float32) * self.scale) * 0.5**0.5


class LayerInputGate(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.LayerInputGate) -> None:
        width = Axis(spec.width, "tensor")
        self.gate = ColumnParallelLinear(layout, Axis.HIDDEN, width)
        self.projection = RowParallelLinear(layout, width, Axis.HIDDEN)
        self.padding = layout.indices(width).size - spec.width

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        assert batch.layer_input is not None
        gates = in_blocks(jax.nn.gelu, self.gate(x, norm, dtype=jnp.float32))
        whole, size = jnp.pad(batch.layer_input, ((0, 0), (0, self.padding))), gates.shape[1]
        own = jax.lax.dynamic_slice_in_dim(whole, mesh.rank() * size, size, axis=1)
        return self.projection((gates * own).astype(x.dtype), post_norm, residual)
