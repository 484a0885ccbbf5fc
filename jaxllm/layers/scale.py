"""Multiplication by a stored number."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.invariance import in_blocks


class Scale(nnx.Module):
    def __init__(self, layout: Layout, _: specs.Scale) -> None:
        self.weight = Weight.abstract(layout, Source((Axis(1),)), is_scale=True, dtype=jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return in_blocks(lambda rows: rows * self.weight.get_value(), x).astype(x.dtype)
