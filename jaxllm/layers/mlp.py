"""The gated feed-forward block."""

import jax
from flax import nnx

from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout


class GatedMLP(nnx.Module):
    def __init__(self, layout: Layout, width: Axis = Axis.MLP) -> None:
        bias = layout.model.mlp_bias
        halves = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = Linear(layout, Axis.HIDDEN, halves, bias=bias)
        self.down_proj = Linear(layout, width, Axis.HIDDEN, bias=bias)
        self.activation = layout.model.activation

    def __call__(self, x: jax.Array, norm: RMSNorm, after: RMSNorm | None = None) -> jax.Array:
        """x + after(mlp(norm(x))), for x [tokens, hidden]."""
        return self.down_proj.reduce(self.inner(x, norm), x, after)

    def inner(self, x: jax.Array, norm: RMSNorm) -> jax.Array:
        """[tokens, hidden] to this device's share of the inputs of `down_proj`."""
        return self.gate_up_proj.expand(x, norm, gate=self.activation)
