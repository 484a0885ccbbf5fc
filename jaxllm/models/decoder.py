"""Llama 3 and 4, and Gemma 3 and the other families that differ from them only in their config.

Attributes are named as in a Llama 3 checkpoint, which is how weights find their tensors.
"""

import jax
from flax import nnx

from jaxllm.config.model import LayerConfig
from jaxllm.layers import rope
from jaxllm.layers.attention import Attention
from jaxllm.layers.kv_cache import Caches, Paging
from jaxllm.layers.mlp import GatedMLP
from jaxllm.layers.moe import MixtureOfExperts
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.vocabulary import Embedding, Head
from jaxllm.models.vision import Tower
from jaxllm.parallel.sharding import Layout
from jaxllm.quantization.fp8 import quantize


class Block(nnx.Module):
    def __init__(self, layout: Layout, layer: LayerConfig) -> None:
        self.input_layernorm = RMSNorm(layout)
        self.self_attn = Attention(layout, layer)
        self.post_attention_layernorm = RMSNorm(layout)
        self.mlp = MixtureOfExperts(layout) if layer.sparse else GatedMLP(layout)
        has_four = layout.model.branch_norms
        self.pre_feedforward_layernorm = RMSNorm(layout) if has_four else None
        self.post_feedforward_layernorm = RMSNorm(layout) if has_four else None

    @jax.jit  # so that each kind of block is traced once, however many there are
    def attend(
        self, x: jax.Array, cache: jax.Array, batch: Paging, cos_sin: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # With two more norms, this one ends attention. Without them, it starts the MLP.
        after = self.post_attention_layernorm if self.pre_feedforward_layernorm else None
        return self.self_attn(x, self.input_layernorm, cache, batch, cos_sin, after)

    @jax.jit
    def feed_forward(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        norm = self.pre_feedforward_layernorm or self.post_attention_layernorm
        if isinstance(self.mlp, MixtureOfExperts):
            return self.mlp(x, norm, positions)
        return self.mlp(x, norm, self.post_feedforward_layernorm)


class Decoder(nnx.Module):
    def __init__(self, layout: Layout) -> None:
        embeds = layout.is_first or (layout.is_last and layout.model.tie_word_embeddings)
        self.embed_tokens = Embedding(layout) if embeds else None
        self.layers = nnx.List(
            Block(layout, layer) if index in layout.layers else None
            for index, layer in enumerate(layout.model.layers)
        )
        self.norm = RMSNorm(layout) if layout.is_last else None


class Model(nnx.Module):
    """In a stage of a pipeline, what the other stages hold is None."""

    def __init__(self, layout: Layout) -> None:
        self.model = Decoder(layout)
        self.lm_head = Head(layout) if layout.is_last else None
        vision = layout.model.vision
        self.vision = Tower(layout, vision) if vision and layout.is_first else None
        self.ropes = tuple(map(layout.model.rope_of, layout.model.layers))
        quantize(self, layout)

    def embed(self, token_ids: jax.Array) -> jax.Array:
        """[tokens] to [tokens, hidden]."""
        assert self.model.embed_tokens is not None
        return self.model.embed_tokens(token_ids)

    def __call__(
        self, x: jax.Array, positions: jax.Array, caches: Caches, *, finished: bool = True
    ) -> list[jax.Array]:
        """x [tokens, hidden], and what each block makes of it. The tokens are added to `caches`.

        Unless `finished`, the model's last MLP is left to `finish`.
        """
        cos_sins = {kind: rope.cos_sin(positions, kind) for kind in dict.fromkeys(self.ropes)}
        stream = [x]
        for index, block in enumerate(self.model.layers):
            if block is not None:
                x, cache = block.attend(x, *caches.take(index), cos_sins[self.ropes[index]])
                caches.put(index, cache)
                if finished or block is not self.model.layers[-1]:
                    x = block.feed_forward(x, positions)
                stream.append(x)
        return stream

    def finish(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """The last MLP, on any rows [rows, hidden]."""
        block = self.model.layers[-1]
        assert block is not None
        return block.feed_forward(x, positions)

    def logits(self, x: jax.Array) -> jax.Array:
        """[rows, hidden] to float32 [rows, vocabulary]."""
        assert self.lm_head is not None
        assert self.model.norm is not None
        return self.lm_head(x, self.model.norm, self.model.embed_tokens)
