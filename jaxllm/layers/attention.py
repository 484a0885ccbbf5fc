"""Self-attention over a paged KV cache."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout, fused_parts
from jaxllm.parallel.weight import cache_scales, value_of
from pallas_kernels.attention import paged_attention
from pallas_kernels.rope_cache import Parts, rotate_and_cache


def head_axes(spec: specs.Attention) -> tuple[Axis, Axis]:
    """Return the axis of all query heads, and that of all key heads or all value heads."""
    dim, kv_heads = spec.head_dim, spec.num_kv_heads
    return Axis.of_queries(spec.num_heads, kv_heads, dim), Axis.of_keys(kv_heads, dim)


class Attention(nnx.Module):
    parts: Parts = "qkv"  # those that it projects
    value_norm = False

    def __init__(self, layout: Layout, spec: specs.Attention) -> None:
        queries, keys = head_axes(spec)
        parts = [(f"{part}_proj", queries if part == "q" else keys) for part in self.parts]
        parts = fused_parts("qkv_proj", queries, keys, keys) if spec.stored_fused else parts
        self.qkv_proj = ColumnParallelLinear(layout, Axis.HIDDEN, parts, bias=spec.qkv_bias)
        self.o_proj = RowParallelLinear(layout, queries, Axis.HIDDEN, bias=spec.output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(layout, spec.qk_norm, Axis(spec.head_dim))
            if spec.qk_norm and part in self.parts
            else None
            for part in "qk"
        )
        self.cache_scales = cache_scales(layout) if layout.model.fp8_cache else None
        self.spec, self.gpu = spec, layout.gpu
        vision = layout.model.vision
        self.sees_ahead = vision is not None and vision.sees_ahead(is_local=bool(spec.window))
        self.kv_heads = layout.local_size(keys) // spec.head_dim

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        cache: jax.Array,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        own = cache.reshape(len(cache), self.kv_heads, 2, -1, self.spec.head_dim)
        heads, own = self.attend(self.project(x, norm), batch, own)
        return self.o_proj(heads, post_norm, residual), own.reshape(cache.shape)

    def attend(self, x: jax.Array, batch: Batch, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the input of `o_proj` and the new cache, from what `project` returned."""
        spec, window, temperature = self.spec, self.spec.window, self.spec.temperature
        assert batch.paging is not None
        # The kernel counts positions from one.
        counted = (
            jnp.maximum(batch.positions - 1, -1)
            if temperature and not temperature.first
            else batch.positions
        )
        queries, cache = rotate_and_cache(
            x.reshape(len(x), -1, spec.head_dim),
            batch.cos_sin,
            cache,
            batch.paging.slot_mapping,
            gpu=self.gpu,
            interleaved=spec.rope is not None and spec.rope.interleaved,
            query_norm=self.q_norm.weight.get_value() if spec.qk_norm and self.q_norm else None,
            key_norm=self.k_norm.weight.get_value() if spec.qk_norm and self.k_norm else None,
            unit_norm=spec.unit_norm_eps is not None,
            eps=spec.qk_norm.eps if spec.qk_norm else spec.unit_norm_eps or 0.0,
            positions=counted if temperature else None,
            temperature=(temperature.scale, temperature.period) if temperature else None,
            cache_scales=value_of(self.cache_scales),
            parts=self.parts,
            value_norm=self.value_norm,
        )
        heads = paged_attention(
            queries,
            cache,
            batch.paging.ragged if self.sees_ahead else batch.paging.ragged._replace(horizons=None),
            gpu=self.gpu,
            scale=spec.scale,
            window=window.size if window else None,
            chunked=window is not None and window.chunked,
            cache_scales=value_of(self.cache_scales),
            sinks=self.extra_logits(),
            dtype=x.dtype,
        )
        return heads.reshape(len(x), -1), cache

    def project(self, x: jax.Array, norm: RMSNorm | None) -> jax.Array:
        """Return this device's queries, keys and values side by side, for x [tokens, hidden]."""
        return self.qkv_proj(x, norm)

    def extra_logits(self) -> jax.Array | None:
        """Return float32 [local heads], if each softmax has a logit that belongs to no key."""
        return None
