"""From the pixels of a tile to the features that stand for it in a prompt.

Gemma 3's SigLIP and Llama 4's tower take square tiles, and differ only in their config. Other
families wire their own towers. Attributes have the canonical names of `config.names`.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.config.vision import PackedTower, SquareTower, VisionConfig
from jaxllm.layers import rope
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.packed_tower import Patches, Wired
from jaxllm.layers.tower import MLP, Block, Dense, LayerNorm, tower_axes
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.linear import linear


def build_tower(layout: Layout, vision: VisionConfig) -> "Tower | WiredTower":
    if isinstance(vision, SquareTower):
        return Tower(layout, vision)
    assert isinstance(vision, PackedTower)
    return WiredTower(layout, vision)


class WiredTower(Wired):
    def __init__(self, layout: Layout, vision: PackedTower) -> None:
        super().__init__(layout, vision.encoder)
        self.config = vision

    @jax.named_scope("vision")
    def encode(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        """Encode uint8 [tokens, frames, side, side * 3] to [tokens, (1 + deep_stack) * hidden]."""
        merged, side = self.config.merged, self.config.patch_size
        cut = pixels.reshape(*pixels.shape[:2], merged, side, merged, side, 3)
        cut = cut.transpose(0, 2, 4, 1, 3, 5, 6).reshape(len(pixels) * merged**2, -1, 3)
        levels = jnp.array(self.config.pixel_levels, jnp.float32)[jnp.arange(3), cut]
        return jnp.hstack(self(levels, patches))


class AveragingProjector(nnx.Module):
    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        width = tower_axes(vision).hidden
        self.norm = RMSNorm(layout, specs.RMSNorm(eps=vision.eps, offset=1.0), width)
        self.weight = Weight.abstract(layout, Source((width, Axis.HIDDEN)))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Project [tokens, patches of a token, tower] to [tokens, hidden]."""
        return linear(self.norm(x.mean(axis=1)), self.weight.get_value().T, gpu=None)


class ShufflingProjector(nnx.Module):
    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        assert vision.shuffle is not None
        merged = Axis(vision.merged**2 * vision.hidden_size)  # a token's patches, side by side
        outputs = Axis(vision.shuffle.output_width)
        axes = (merged, Axis(vision.shuffle.inner_width, "tensor"), outputs)
        self.mlp = MLP(layout, axes, exact_gelu=vision.exact_gelu, bias=False)
        self.out = Dense(layout, outputs, Axis.HIDDEN, bias=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Project [tokens, patches of a token, tower] to [tokens, hidden]."""
        return self.out(self.mlp.gelu(self.mlp(x.reshape(len(x), -1))))


class Tower(nnx.Module):
    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        pixels, width, *_ = tower_axes(vision)
        patches = Axis(vision.num_patches)
        has_class = vision.class_token  # and with it, a first norm in place of a first bias
        self.patch_embedding = Dense(layout, pixels, width, bias=not has_class)
        self.class_embedding = Weight.abstract(layout, Source((width,))) if has_class else None
        self.position_embedding = Weight.abstract(layout, Source((patches, width)))
        self.pre_layernorm = (
            LayerNorm(layout, vision.hidden_size, vision.eps) if has_class else None
        )
        self.layers = nnx.List([Block(layout, vision) for _ in range(vision.num_layers)])
        self.post_layernorm = LayerNorm(layout, vision.hidden_size, vision.eps)
        projector = ShufflingProjector if vision.shuffle else AveragingProjector
        self.projector = projector(layout, vision)
        self.config, self.dtype = vision, layout.dtype

    @jax.named_scope("vision")
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Encode uint8 [tiles, tile_size, tile_size, 3] to [tiles, tokens_per_tile, hidden]."""
        config, tiles = self.config, len(pixels)
        x = self._embed(pixels)
        angles = rope.grid_angles(config) if config.rope_base else None
        for block in self.layers:
            x = block(x, angles)
        grid = self.post_layernorm(x)[:, : config.grid**2].reshape(tiles, *[config.grid] * 2, -1)
        tokens = _squares(grid, config.merged).reshape(-1, config.merged**2, config.hidden_size)
        return self.projector(tokens).reshape(tiles, config.tokens_per_tile, -1)

    def _embed(self, pixels: jax.Array) -> jax.Array:
        """Return [tiles, patches, tower], with the class token last."""
        patches = _squares(pixels, self.config.patch_size)
        levels = jnp.array(self.config.pixel_levels, self.dtype)[jnp.arange(3), patches]
        x = self.patch_embedding(levels.swapaxes(2, 3).reshape(*patches.shape[:2], -1))
        if self.class_embedding is not None:
            last = jnp.broadcast_to(self.class_embedding.get_value(), x[:, :1].shape)
            x = jnp.concatenate([x, last], axis=1)
        x += self.position_embedding.get_value()
        return x if self.pre_layernorm is None else self.pre_layernorm(x)


def _squares(x: jax.Array, side: int) -> jax.Array:
    """Cut [tiles, size, size, width] into [tiles, squares, side², width], less any ragged edge."""
    tiles, count = len(x), x.shape[1] // side
    cut = x[:, : count * side, : count * side].reshape(tiles, count, side, count, side, -1)
    return cut.swapaxes(2, 3).reshape(tiles, count**2, side**2, -1)
