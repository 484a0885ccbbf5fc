"""RMSNorm."""

import jax
from flax import nnx

from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.norm import rms_norm


class RMSNorm(nnx.Module):
    """Most are not called, but handed to the next layer, whose kernel applies them itself."""

    def __init__(self, layout: Layout, axis: Axis = Axis.HIDDEN, eps: float | None = None) -> None:
        model = layout.model
        self.weight = Weight.abstract(
            layout, Source((axis,)), is_scale=True, offset=model.norm_offset
        )
        # The residual stream is held divided by `residual_scale`, so branches add to it unscaled.
        shrunk = model.residual_scale if axis is Axis.HIDDEN else 1.0
        self.eps = (eps or model.rms_norm_eps) / shrunk**2
        self.gpu = layout.gpu

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """Over the last axis, and added to `residual`."""
        return rms_norm(x, self.weight.get_value(), self.eps, gpu=self.gpu, residual=residual)
