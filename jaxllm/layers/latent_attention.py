"""Multi-head latent attention (MLA). Devices shard the heads, and each caches every latent."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import latent as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import SlicedWeight, Source, Weight, cache_scales, value_of
from pallas_kernels.indexer import IndexerShape, Projected, choose_keys
from pallas_kernels.latent import LatentShape, cache_latents, latent_attention


def _by_head(spec: specs.LatentAttention, width: int) -> Axis:
    return Axis(spec.num_heads * width, "tensor", width)


def latent_shape(layout: Layout, spec: specs.LatentAttention) -> LatentShape:
    """Return the layer's sizes on one device."""
    sizes = spec.rank, spec.rotary_dim, spec.key_dim, spec.value_dim
    top_k = spec.indexer.top_k if isinstance(spec, specs.SparseLatentAttention) else None
    return LatentShape(layout.local_size(_by_head(spec, 1)), *sizes, spec.rope.interleaved, top_k)


def indexer_shape(spec: specs.SparseLatentAttention) -> IndexerShape:
    own = spec.indexer
    return IndexerShape(own.num_heads, own.head_dim, spec.rotary_dim, own.interleaved, own.top_k)


class LatentAttention(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.LatentAttention) -> None:
        rank, queries = Axis(spec.rank), _by_head(spec, spec.key_dim + spec.rotary_dim)
        latents = [("kv_a_proj_with_mqa", Axis(spec.rank + spec.rotary_dim))]
        if spec.query_rank is None:
            self.q_proj = ColumnParallelLinear(layout, Axis.HIDDEN, queries)
        else:
            latents.insert(0, ("q_a_proj", Axis(spec.query_rank)))
            self.q_a_layernorm = RMSNorm(layout, spec.norm, Axis(spec.query_rank))
            self.q_b_proj = ColumnParallelLinear(layout, Axis(spec.query_rank), queries)
        self.fused_qkv_a_proj = ColumnParallelLinear(layout, Axis.HIDDEN, latents, bias=spec.bias)
        self.kv_a_layernorm = RMSNorm(layout, spec.norm, rank)
        self.kv_b_proj = Linear(layout, rank, _by_head(spec, spec.key_dim + spec.value_dim))
        self.kv_b_proj.weight = SlicedWeight.abstract(layout, *self.kv_b_proj.weight.sources)
        values = _by_head(spec, spec.value_dim)
        self.o_proj = RowParallelLinear(layout, values, Axis.HIDDEN, bias=spec.bias)
        self.cache_scales = cache_scales(layout) if layout.model.fp8_cache else None
        self.spec, self.gpu, self.shape = spec, layout.gpu, nnx.static(latent_shape(layout, spec))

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
        assert batch.paging is not None
        assert batch.cos_sin is not None
        query_latents, cache = cache_latents(
            self.fused_qkv_a_proj(x, norm),
            batch.cos_sin,
            cache,
            batch.paging.slot_mapping,
            gpu=self.gpu,
            shape=self.shape,
            norm=self.kv_a_layernorm.weight.get_value(),
            query_norm=self.q_a_layernorm.weight.get_value() if self.spec.query_rank else None,
            eps=self.kv_a_layernorm.eps,
            cache_scales=value_of(self.cache_scales),
        )
        queries = self.q_proj(x, norm) if query_latents is None else self.q_b_proj(query_latents)
        chosen, cache = self.choose(x, norm, query_latents, batch, cache)
        heads = latent_attention(
            queries.reshape(len(x), self.shape.heads, -1),
            batch.cos_sin,
            cache,
            batch.paging.ragged,
            self.kv_b_proj.weight.get_value(),
            gpu=self.gpu,
            shape=self.shape,
            scale=self.spec.scale,
            cache_scales=value_of(self.cache_scales),
            adapters=self.kv_b_proj.lora.adapters,
            chosen=chosen,
        )
        return self.o_proj(heads.reshape(len(x), -1), post_norm, residual), cache

    def choose(
        self,
        x: jax.Array,
        norm: RMSNorm | None,
        query_latents: jax.Array | None,
        batch: Batch,
        cache: jax.Array,
    ) -> tuple[jax.Array | None, jax.Array]:
        """Return the entries that each token attends to, or None for all, and the new cache."""
        return None, cache


class KeyNorm(nnx.Module):
    """The weights of the LayerNorm on an indexer's key."""

    def __init__(self, layout: Layout, axis: Axis) -> None:
        self.weight = Weight.abstract(layout, Source((axis,)), is_scale=True, dtype=jnp.float32)
        self.bias = Weight.abstract(layout, Source((axis,)), dtype=jnp.float32)


class Indexer(nnx.Module):
    """An indexer's weights. Every device has them all, which spares a collective for the scores."""

    def __init__(self, layout: Layout, spec: specs.SparseLatentAttention) -> None:
        heads, dim = spec.indexer.num_heads, spec.indexer.head_dim
        self.wq_b = ColumnParallelLinear(layout, Axis(spec.query_rank), Axis(heads * dim))
        self.wk = ColumnParallelLinear(layout, Axis.HIDDEN, Axis(dim))
        self.k_norm = KeyNorm(layout, Axis(dim))
        self.weights_proj = ColumnParallelLinear(layout, Axis.HIDDEN, Axis(heads))


class SparseLatentAttention(LatentAttention):
    spec: specs.SparseLatentAttention

    def __init__(self, layout: Layout, spec: specs.SparseLatentAttention) -> None:
        super().__init__(layout, spec)
        self.indexer = Indexer(layout, spec)

    def choose(
        self,
        x: jax.Array,
        norm: RMSNorm | None,
        query_latents: jax.Array | None,
        batch: Batch,
        cache: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        assert query_latents is not None
        assert batch.paging is not None
        assert batch.cos_sin is not None
        indexer = self.indexer
        weights = indexer.weights_proj(x, norm, dtype=jnp.float32)
        return choose_keys(
            Projected(indexer.wq_b(query_latents), indexer.wk(x, norm), weights),
            (indexer.k_norm.weight.get_value(), indexer.k_norm.bias.get_value()),
            batch.cos_sin,
            cache,
            batch.paging.slot_mapping,
            batch.paging.ragged,
            gpu=self.gpu,
            shape=indexer_shape(self.spec),
            eps=self.spec.indexer.eps,
        )
