"""Draft heads with their weights. Attributes have the names of `checkpoints/draft_head.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.config.draft_head import DraftHeadConfig, Eagle3Config, MtpConfig
from jaxllm.layers import rope
from jaxllm.layers.attention import Attention, head_axes
from jaxllm.layers.batch import Batch
from jaxllm.layers.kv_cache import Paging
from jaxllm.layers.linear import ColumnParallelLinear
from jaxllm.layers.mlp import MLP
from jaxllm.layers.norm import RMSNorm, fused_norm
from jaxllm.layers.vocabulary import Embedding, look_up
from jaxllm.models.decoder import Block
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from jaxllm.quantization.registry import quantize
from pallas_kernels.linear import linear


class Tables(NamedTuple):
    """The target's weights that a head may share: this device's rows of [vocabulary, hidden]."""

    embedding: jax.Array
    head: Any  # or its packed copy


class Eagle3Block(nnx.Module):
    """Llama's block, but its attention reads twice the width."""

    def __init__(self, layout: Layout, config: Eagle3Config) -> None:
        [attention], [mlp] = config.specs(specs.Attention), config.specs(specs.GatedMLP)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            RMSNorm(layout, config.norm) for _ in range(3)
        )
        self.self_attn, self.mlp = Attention(layout, attention), MLP(layout, mlp)
        queries, keys = head_axes(attention)
        parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
        self.self_attn.qkv_proj = ColumnParallelLinear(
            layout, Axis(2 * config.hidden_size), parts, bias=attention.qkv_bias
        )

    def feed_forward(self, x: jax.Array, batch: Batch) -> jax.Array:
        return self.mlp(x, batch, norm=self.post_attention_layernorm, residual=x)


class Eagle3(nnx.Module):
    def __init__(self, layout: Layout, config: Eagle3Config) -> None:
        width, count = config.target_hidden_size, len(config.taps)
        joined = Axis(count * width)
        self.input_norm = RMSNorm(layout, config.norm, joined) if config.norm_before_fc else None
        self.fc_norm = nnx.List(
            RMSNorm(layout, config.norm, Axis(width)) for _ in range(count * config.norm_each_tap)
        )
        self.join = ColumnParallelLinear(layout, joined, Axis.HIDDEN)
        self.layers = nnx.List([Eagle3Block(layout, config)])
        self.norm_before_residual = config.norm_before_residual

    def features(self, taps: jax.Array) -> jax.Array:
        taps = self.input_norm(taps) if self.input_norm else taps
        if self.fc_norm:
            each = zip(self.fc_norm, jnp.hsplit(taps, len(self.fc_norm)), strict=True)
            taps = jnp.hstack([norm(tap) for norm, tap in each])
        return self.join(taps)

    def mix(
        self, embeddings: jax.Array, features: jax.Array, batch: Batch, cache: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        block = self.layers[0]
        normed = block.hidden_norm(features)
        both = jnp.hstack([block.input_layernorm(embeddings), normed])
        residual = normed if self.norm_before_residual else features
        return block.self_attn(both, batch, cache, residual=residual)


class Mtp(nnx.Module):
    def __init__(self, layout: Layout, config: MtpConfig) -> None:
        self.enorm, self.hnorm = RMSNorm(layout, config.norm), RMSNorm(layout, config.norm)
        self.join = ColumnParallelLinear(layout, Axis(2 * config.hidden_size), Axis.HIDDEN)
        self.layers = nnx.List(Block(layout, block) for block in config.layers)

    def features(self, taps: jax.Array) -> jax.Array:
        return taps

    def mix(
        self, embeddings: jax.Array, features: jax.Array, batch: Batch, cache: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        x = self.join(jnp.hstack([self.enorm(embeddings), self.hnorm(features)]))
        return self.layers[0].mix(x, batch, cache)


class DraftVocabulary(nnx.Module):
    """Row i of the output head is the token i + offsets[i]. float32 holds any id exactly."""

    def __init__(self, layout: Layout, rows: int) -> None:
        self.offsets = Weight.abstract(
            layout, Source((Axis(rows),)), is_scale=True, dtype=jnp.float32
        )
        self.size = layout.model.vocab_size

    def __call__(self, logits: jax.Array) -> jax.Array:
        """Return logits for the target's vocabulary, so that a token has the same random draw."""
        ids = jnp.arange(logits.shape[1]) + self.offsets.get_value().astype(jnp.int32)
        never = jnp.full((len(logits), self.size), -jnp.inf, logits.dtype)
        return never.at[:, ids].set(logits, mode="drop", unique_indices=True)


_BODIES: dict[type, Any] = {Eagle3Config: Eagle3, MtpConfig: Mtp}


class DraftHead(nnx.Module):
    """What all heads have around their own way into the block."""

    def __init__(self, layout: Layout) -> None:
        config = layout.model
        assert isinstance(config, DraftHeadConfig)
        self.model = _BODIES[type(config)](layout, config)
        self.embedding = Embedding(layout) if config.own_embedding else None
        self.norm = RMSNorm(layout, config.norm)
        rows = config.draft_vocab_size
        self.lm_head = (
            ColumnParallelLinear(layout, Axis.HIDDEN, Axis(rows, "tensor")) if rows else None
        )
        maps = isinstance(config, Eagle3Config) and config.maps_vocabulary
        self.vocabulary = DraftVocabulary(layout, rows) if rows and maps else None
        self.rope, self.norm_output = config.layers[0].mixer.rope, config.norm_output
        self.rows = rows or config.vocab_size
        self.logit_scale, self.gpu = config.logit_scale, layout.gpu
        quantize(self, layout)

    def features(self, taps: jax.Array) -> jax.Array:
        """Return [tokens, hidden] from the target's hidden states [tokens, taps * its hidden]."""
        return self.model.features(taps)

    def mix(
        self,
        features: jax.Array,
        next_ids: jax.Array,
        positions: jax.Array,
        paging: Paging,
        cache: jax.Array,
        tables: Tables,
    ) -> tuple[jax.Array, jax.Array]:
        """Run attention on tokens' features and the tokens after them. Returns the cache too."""
        own = self.embedding
        table = tables.embedding if own is None else own.weight.get_value()
        embeddings = mesh.all_reduce(look_up(table, next_ids)[0])
        cos_sin = rope.cos_sin(positions, self.rope) if self.rope else None
        return self.model.mix(embeddings, features, Batch(positions, paging, cos_sin), cache)

    def predict(
        self, x: jax.Array, positions: jax.Array, tables: Tables
    ) -> tuple[jax.Array, jax.Array]:
        """Return float32 logits [rows, the target's vocabulary], and the next draft's features."""
        for block in self.model.layers:  # only the first has attention
            x = block.feed_forward(x, Batch(positions))
        table = tables.head if self.lm_head is None else self.lm_head.weight.get_value()
        shard = linear(x, table, gpu=self.gpu, **fused_norm(self.norm), dtype=jnp.float32)
        logits = self.logit_scale * mesh.gather_columns(shard)[:, : self.rows]
        if self.vocabulary is not None:
            logits = self.vocabulary(logits)
        return logits, self.norm(x) if self.norm_output else x
