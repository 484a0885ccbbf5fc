"""The parts of a vision tower for square tiles: a transformer with no mask, cache or adapters.

Every function here takes and returns [tiles, patches, width], unless it says otherwise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config.vision import SquareTower
from jaxllm.layers import rope
from jaxllm.layers.linear import Affine, Outputs
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight, value_of
from pallas_kernels.attention.dense import dense_attention
from pallas_kernels.linear import linear
from pallas_kernels.norm.reference import rms_norm


class TowerAxes(NamedTuple):
    pixels: Axis  # of one patch, by channel, row and column
    hidden: Axis
    heads: Axis
    mlp: Axis


def tower_axes(vision: SquareTower) -> TowerAxes:
    return TowerAxes(
        pixels=Axis(3 * vision.patch_size**2),
        hidden=Axis(vision.hidden_size),
        heads=Axis(vision.hidden_size, "tensor", vision.head_dim),
        mlp=Axis(vision.intermediate_size, "tensor"),
    )


class Dense(Affine):
    """A linear layer of the tower. A tile has so many rows that cuBLAS is the best kernel."""

    def __init__(
        self, layout: Layout, inputs: Axis, outputs: Outputs, *, bias: bool = True
    ) -> None:
        super().__init__(layout, inputs, outputs, bias=bias)
        self.has_split_inputs = layout.is_split(inputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = linear(x.reshape(-1, x.shape[-1]), self.weight.get_value(), gpu=None)
        y = (mesh.all_reduce(y) if self.has_split_inputs else y).reshape(*x.shape[:-1], -1)
        return y if (bias := value_of(self.bias)) is None else y + bias


class LayerNorm(nnx.Module):
    def __init__(self, layout: Layout, width: int, eps: float) -> None:
        source = Source((Axis(width),))
        self.weight = Weight.abstract(layout, source, is_scale=True)
        self.bias = Weight.abstract(layout, source)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        scaled = rms_norm(centred, self.weight.get_value(), self.eps)
        return (scaled + self.bias.get_value()).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(
        self, layout: Layout, axes: tuple[Axis, Axis, Axis], *, exact_gelu: bool, bias: bool
    ) -> None:
        inputs, inner, outputs = axes
        self.fc1 = Dense(layout, inputs, inner, bias=bias)
        self.fc2 = Dense(layout, inner, outputs, bias=bias)
        self.exact_gelu = exact_gelu

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(self.gelu(self.fc1(x)))

    def gelu(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x.astype(jnp.float32), approximate=not self.exact_gelu).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        axes = tower_axes(vision)
        parts = [(name, axes.heads) for name in ("q_proj", "k_proj", "v_proj")]
        self.qkv_proj = Dense(layout, axes.hidden, parts)
        self.o_proj = Dense(layout, axes.heads, axes.hidden)
        self.head_dim, self.gpu = vision.head_dim, layout.gpu

    def __call__(self, x: jax.Array, angles: jax.Array | None) -> jax.Array:
        """`angles` [patches, head_dim / 2] turn the queries and the keys."""
        fused = self.qkv_proj(x).reshape(*x.shape[:2], 3, -1, self.head_dim)
        q, k, v = jnp.unstack(fused, axis=2)
        if angles is not None:
            q, k = rope.turn_neighbours(q, angles), rope.turn_neighbours(k, angles)
        heads = dense_attention(q, k, v, gpu=self.gpu, scale=self.head_dim**-0.5)
        return self.o_proj(heads.reshape(*x.shape[:2], -1))


class Block(nnx.Module):
    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        self.input_layernorm = LayerNorm(layout, vision.hidden_size, vision.eps)
        self.self_attn = Attention(layout, vision)
        self.post_attention_layernorm = LayerNorm(layout, vision.hidden_size, vision.eps)
        _, hidden, _, inner = tower_axes(vision)
        self.mlp = MLP(layout, (hidden, inner, hidden), exact_gelu=vision.exact_gelu, bias=True)

    @jax.jit  # so that it is traced once, however many there are
    def __call__(self, x: jax.Array, angles: jax.Array | None) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x), angles)
        return x + self.mlp(self.post_attention_layernorm(x))
