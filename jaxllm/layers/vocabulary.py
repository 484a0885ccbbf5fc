"""The tables with a row for each token: the embedding and the output head."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.lora_layer import LoraLayer
from jaxllm.layers.norm import RMSNorm, fused_norm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.invariance import in_blocks

_TABLE = Source((Axis.VOCAB, Axis.HIDDEN))


def look_up(table: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the tokens' rows of this device's shard, or zeros, and their indices in it."""
    rows = token_ids - mesh.rank() * len(table)
    mine = (rows >= 0) & (rows < len(table))
    return jnp.where(mine[:, None], table[rows], 0), rows


class Embedding(nnx.Module):
    def __init__(self, layout: Layout) -> None:
        self.weight = Weight.abstract(layout, _TABLE)
        self.lora = nnx.data(LoraLayer(Axis.VOCAB, ((None, Axis.HIDDEN),), layout.gpu))
        rounded = float(layout.dtype.type(layout.model.embedding_scale))  # as in training
        self.scale = rounded / layout.model.residual_scale  # see RMSNorm

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        """Return the embeddings [tokens, hidden] of token ids [tokens]."""
        x = mesh.all_reduce(self.lora.embedding(*look_up(self.weight.get_value(), token_ids)))
        return _scaled(x, self.scale)


class Head(nnx.Module):
    """The output head. If tied it has no weight but, as in PEFT, still has its own adapters."""

    def __init__(self, layout: Layout) -> None:
        self.weight = None if layout.model.tie_word_embeddings else Weight.abstract(layout, _TABLE)
        self.lora = nnx.data(LoraLayer(Axis.HIDDEN, ((None, Axis.VOCAB),), layout.gpu))
        self.size, self.scale = layout.model.vocab_size, layout.model.logit_scale
        self.cap = layout.model.logit_cap

    def __call__(self, x: jax.Array, norm: RMSNorm, embedding: Embedding | None) -> jax.Array:
        """Return float32 logits [rows, vocabulary], without the shards' padding."""
        weight = self.weight if embedding is None or self.weight is not None else embedding.weight
        assert weight is not None
        table = weight.get_value()
        shard = self.lora.linear(x, table, **fused_norm(norm), dtype=jnp.float32)
        if cap := self.cap:
            shard = in_blocks(lambda logits: cap * jnp.tanh(logits / cap), shard)
        return _scaled(mesh.gather_columns(shard)[:, : self.size], self.scale)


def _scaled(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else (x.astype(jnp.float32) * scale).astype(x.dtype)
