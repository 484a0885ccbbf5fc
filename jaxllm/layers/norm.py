"""RMSNorm."""

from typing import Any

import jax
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.norm import rms_norm


class RMSNorm(nnx.Module):
    """A norm's weight. Most are not called, but handed to a layer whose kernel applies them."""

    def __init__(self, layout: Layout, spec: specs.RMSNorm, axis: Axis = Axis.HIDDEN) -> None:
        self.weight = Weight.abstract(layout, Source((axis,)), is_scale=True, offset=spec.offset)
        # The residual stream is held divided by `residual_scale`, so layers add to it unscaled.
        shrunk = layout.model.residual_scale if axis is Axis.HIDDEN else 1.0
        self.eps = spec.eps / shrunk**2
        self.gpu = layout.gpu

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """Normalize x over its last axis, and add `residual`."""
        return rms_norm(x, self.weight.get_value(), self.eps, gpu=self.gpu, residual=residual)


def fused_norm(norm: RMSNorm | None) -> dict[str, Any]:
    """Return the arguments with which a kernel applies this norm to its input."""
    return {} if norm is None else {"norm": norm.weight.get_value(), "eps": norm.eps}
