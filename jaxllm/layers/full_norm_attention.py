"""Attention whose norms on queries and keys span all heads, and so all devices."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.layers.attention import Attention, head_axes
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import PADDING, Layout
from pallas_kernels.invariance import in_blocks


class FullNormAttention(Attention):
    def __init__(self, layout: Layout, spec: specs.FullNormAttention) -> None:
        super().__init__(layout, spec)
        axes = head_axes(spec)
        self.q_norm, self.k_norm = (
            nnx.data(RMSNorm(layout, spec.full_norm, axis)) for axis in axes
        )
        # The elements on a rank's devices: a copied KV head counts each time, and padding is zero.
        self.counts = tuple(
            int((layout.indices(axis) != PADDING).sum()) // layout.ranks for axis in axes
        )

    def project(self, x: jax.Array, norm: RMSNorm | None) -> jax.Array:
        assert self.q_norm is not None
        assert self.k_norm is not None
        weights = self.q_norm.weight.get_value(), self.k_norm.weight.get_value()
        ends = [len(weights[0]), len(weights[0]) + len(weights[1])]
        *parts, values = jnp.split(self.qkv_proj(x, norm), ends, axis=1)
        parts = [part.astype(jnp.float32) for part in parts]
        sums = mesh.all_reduce(in_blocks(_sums_of_squares, *parts))  # one all-reduce for both
        scales = jax.lax.rsqrt(sums / jnp.array(self.counts, jnp.float32) + self.q_norm.eps)
        normed = [
            (part * scale[:, None] * weight).astype(x.dtype)
            for part, scale, weight in zip(parts, scales.T, weights, strict=True)
        ]
        return jnp.concatenate([*normed, values], axis=1)


def _sums_of_squares(*parts: jax.Array) -> jax.Array:
    return jnp.stack([jnp.sum(part * part, axis=1) for part in parts], axis=1)
