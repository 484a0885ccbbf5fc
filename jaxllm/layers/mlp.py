"""The MLP, with a gate or without."""

import jax
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout, fused_parts


class MLP(nnx.Module):
    """Its first product has the rows of `up_proj`, after those of the gate if there is one."""

    def __init__(self, layout: Layout, spec: specs.MLP) -> None:
        width = Axis(spec.intermediate_size, "tensor")
        parts = [(name, width) for name in spec.first_projections]
        parts = fused_parts("gate_up_proj", width, width) if spec.stored_fused else parts
        self.gate_up_proj = ColumnParallelLinear(layout, Axis.HIDDEN, parts, bias=spec.bias)
        self.down_proj = RowParallelLinear(layout, width, Axis.HIDDEN, bias=spec.bias)
        self.activation = spec.activation

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        return self.down_proj(self.inner(x, norm), post_norm, residual)

    def inner(self, x: jax.Array, norm: RMSNorm | None) -> jax.Array:
        """Return this device's shard of the inputs of `down_proj`, for x [tokens, hidden]."""
        return self.gate_up_proj(x, norm, gate=self.activation)
