"""A mixture of experts that runs beside a dense MLP."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import experts as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import add_residual
from jaxllm.layers.moe import Experts, Router
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight


class _Router(Router):
    def __init__(self, layout: Layout, spec: specs.ParallelMoE) -> None:
        super().__init__(layout, spec)
        self.norm = RMSNorm(layout, spec.own_norm)
        each = Source((Axis.ROUTES,))
        self.expert_scales = Weight.abstract(layout, each, is_scale=True, dtype=jnp.float32)
        self.routing = self.routing._replace(logit_scale=layout.model.hidden_size**-0.5)


class ParallelMoE(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.ParallelMoE) -> None:
        self.router = _Router(layout, spec)
        self.experts = Experts(layout, spec)
        self.output_norm = RMSNorm(layout, spec.own_norm)

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
        beside: jax.Array | None = None,
    ) -> jax.Array:
        router = self.router
        routes = router.choose(x, batch, router.norm, None, router.expert_scales.get_value())
        # Fused with the two norms, XLA's sum over the experts takes three times as long.
        y = jax.lax.optimization_barrier(mesh.all_reduce(self.experts(x, routes, norm, None)))
        return add_residual(self.output_norm(y, beside), post_norm, residual)
