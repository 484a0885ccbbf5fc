"""Self-attention over a paged KV cache."""

import jax
from flax import nnx

from jaxllm.config.model import LayerConfig
from jaxllm.layers.kv_cache import Paging
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import cache_scales, value_of
from pallas_kernels.attention import paged_attention
from pallas_kernels.rope_cache import rotate_and_cache


class Attention(nnx.Module):
    def __init__(self, layout: Layout, layer: LayerConfig) -> None:
        model = layout.model
        parts = {"q_proj": Axis.QUERIES, "k_proj": Axis.KEYS, "v_proj": Axis.KEYS}
        self.qkv_proj = Linear(layout, Axis.HIDDEN, parts, bias=model.qkv_bias)
        self.o_proj = Linear(layout, Axis.QUERIES, Axis.HIDDEN, bias=model.output_bias)
        self.q_norm = RMSNorm(layout, Axis.HEAD) if layer.qk_norm == "learned" else None
        self.k_norm = RMSNorm(layout, Axis.HEAD) if layer.qk_norm == "learned" else None
        self.cache_scales = cache_scales(layout) if model.fp8_cache else None
        self.head_dim, self.head_eps = model.head_dim, model.rms_norm_eps
        self.scale = model.attention_scale or model.head_dim**-0.5
        self.interleaved = model.rope.interleaved and layer.rotates
        self.layer = layer
        self.gpu = layout.gpu

    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm,
        cache: jax.Array,
        batch: Paging,
        cos_sin: jax.Array,
        after: RMSNorm | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """x + after(attention(norm(x))), for x [tokens, hidden]; and the cache with x in it."""
        span, temperature = self.layer.window, self.layer.temperature
        queries, cache = rotate_and_cache(
            self.qkv_proj.expand(x, norm).reshape(len(x), -1, self.head_dim),
            cos_sin if self.layer.rotates else None,
            cache,
            batch.slot_mapping,
            gpu=self.gpu,
            interleaved=self.interleaved,
            query_norm=self.q_norm.weight.get_value() if self.q_norm else None,
            key_norm=self.k_norm.weight.get_value() if self.k_norm else None,
            unit_norm=self.layer.qk_norm == "unit",
            eps=self.head_eps,
            positions=batch.ragged.positions if temperature else None,
            temperature=(temperature.gain, temperature.period) if temperature else None,
            cache_scales=value_of(self.cache_scales),
        )
        heads = paged_attention(
            queries,
            cache,
            batch.ragged,
            gpu=self.gpu,
            scale=self.scale,
            window=span.size if span else None,
            chunked=span is not None and span.chunked,
            cache_scales=value_of(self.cache_scales),
            dtype=x.dtype,
        )
        return self.o_proj.reduce(heads.reshape(len(x), -1), x, after), cache
