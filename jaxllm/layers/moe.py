"""A mixture of experts.

Every device has every token already, so none is shuffled. A device multiplies the tokens that chose
its experts or, without expert parallelism, every token by its share of each expert. Either way one
all-reduce ends the layer, as it does a dense one.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.linear import Linear
from jaxllm.layers.mlp import GatedMLP
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from pallas_kernels.moe import Routes, Routing, route


class Experts(nnx.Module):
    def __init__(self, layout: Layout) -> None:
        halves, stacked = {"gate_proj": Axis.EXPERT, "up_proj": Axis.EXPERT}, (Axis.EXPERTS,)
        self.gate_up_proj = Linear(layout, Axis.HIDDEN, halves, stacked=stacked)
        self.down_proj = Linear(layout, Axis.EXPERT, Axis.HIDDEN, stacked=stacked)

    def __call__(
        self, x: jax.Array, norm: RMSNorm, routes: Routes, residual: jax.Array | None
    ) -> jax.Array:
        """This device's part of the experts' sum [tokens, hidden], added to `residual`."""
        return self.gate_up_proj.site.experts(
            x,
            (self.gate_up_proj.weight.get_value(), self.down_proj.weight.get_value()),
            self.down_proj.site,
            routes,
            norm=norm.weight.get_value(),
            eps=norm.eps,
            residual=residual,
        )


class MixtureOfExperts(nnx.Module):
    def __init__(self, layout: Layout) -> None:
        moe = layout.model.moe
        assert moe is not None
        self.router = Linear(layout, Axis.HIDDEN, Axis.ROUTES)
        self.experts = Experts(layout)
        self.shared_expert = GatedMLP(layout, Axis.SHARED) if moe.shared_width else None
        held = layout.local_size(Axis.EXPERTS)
        self.routing = nnx.static(Routing(moe.experts_per_token, held, moe.gate, moe.gates_input))
        self.gpu = layout.gpu

    def __call__(self, x: jax.Array, norm: RMSNorm, positions: jax.Array) -> jax.Array:
        """x + moe(norm(x)), for x [tokens, hidden]. Padding, at position -1, takes no expert."""
        logits = self.router.expand(x, norm, dtype=jnp.float32)
        held = self.routing.held
        first = (mesh.rank() * held)[None] if held < logits.shape[1] else None
        routes = route(logits, positions, self.routing, first, gpu=self.gpu)
        y = None if mesh.is_split() else x  # kernels add the residual only where it counts once
        if shared := self.shared_expert:
            y = shared.down_proj.partial(shared.inner(x, norm), y)
        y = mesh.all_reduce(self.experts(x, norm, routes, y))
        return x + y if mesh.is_split() else y
