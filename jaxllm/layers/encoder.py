"""The layers of encoders. A step holds whole texts, end to end, and nothing outlasts it."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import encoder as specs
from jaxllm.layers import tower
from jaxllm.layers.attention import Attention
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.attention.dense import packed_attention

PADDING_SEGMENT = 64  # attention's kernel is slow on many short segments, and on a long one


def text_bounds(positions: jax.Array) -> jax.Array:
    """Return int32 [tokens, 2]: where each token's text starts and ends. Padding is at -1."""
    count, index = len(positions), jnp.arange(len(positions))
    follows_text = jnp.roll(positions, 1) >= 0
    starts_padding = (positions < 0) & (follows_text | (index % PADDING_SEGMENT == 0))
    is_first = (positions == 0) | starts_padding
    starts = jax.lax.cummax(jnp.where(is_first, index, 0))
    is_last = jnp.roll(is_first, -1)
    ends = jax.lax.cummin(jnp.where(is_last, index + 1, count), reverse=True)
    return jnp.stack([starts, ends], axis=1)


class LayerNorm(tower.LayerNorm):
    def __init__(self, layout: Layout, spec: specs.LayerNorm) -> None:
        super().__init__(layout, layout.model.hidden_size, spec.eps)


class EncoderInputs(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.EncoderInputs) -> None:
        self.positions, self.token_types = (
            Weight.abstract(layout, Source((Axis(rows), Axis.HIDDEN)))
            for rows in (spec.num_positions, spec.num_token_types)
        )
        self.input_norm = LayerNorm(layout, spec.norm)
        self.spec = spec

    def __call__(self, x: jax.Array, positions: jax.Array, token_types: jax.Array) -> jax.Array:
        """Return the first block's input, from the tokens' embeddings x [tokens, hidden]."""
        places = self.positions.get_value()[positions + self.spec.first_position]
        types = self.token_types.get_value()[token_types.clip(max=self.spec.num_token_types - 1)]
        return self.input_norm(x.astype(jnp.float32) + types + places).astype(x.dtype)


class EncoderAttention(Attention):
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
        assert batch.text_bounds is not None
        fused = self.project(x, norm).reshape(len(x), 3, -1, self.spec.head_dim)
        q, k, v = jnp.unstack(fused, axis=1)
        heads = packed_attention(q, k, v, batch.text_bounds, gpu=self.gpu, scale=self.spec.scale)
        return self.o_proj(heads.reshape(len(x), -1), post_norm, residual), cache


class GeluMLP(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.GeluMLP) -> None:
        width = Axis(spec.intermediate_size, "tensor")
        self.up_proj = ColumnParallelLinear(layout, Axis.HIDDEN, width, bias=True)
        self.down_proj = RowParallelLinear(layout, width, Axis.HIDDEN, bias=True)
        self.exact = spec.exact

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        up = self.up_proj(x, norm).astype(jnp.float32)
        # JAX's exact form takes erfc, which costs a GPU more than the product before it.
        inner = up * (0.5 + 0.5 * jax.lax.erf(up * 0.5**0.5)) if self.exact else jax.nn.gelu(up)
        return self.down_proj(inner.astype(x.dtype), post_norm, residual)
