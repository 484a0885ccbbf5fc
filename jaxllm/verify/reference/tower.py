"""The vision tower, on one tile. `x` is [lanes, patches, width]."""

import numpy as np

from jaxllm.config.names import TOWER
from jaxllm.config.vision import PackedTower, SquareTower
from jaxllm.types.requests import Tile
from jaxllm.verify.reference import packed_tower
from jaxllm.verify.reference.functions import attend, gelu, gelu_tanh, rotate
from jaxllm.verify.reference.weights import Weights


def encode(weights: Weights, tile: Tile) -> list[np.ndarray]:
    """Return a tile's embeddings and any deep-stack features, each [2 lanes, tokens, hidden]."""
    vision = weights.stored.model.vision
    if isinstance(vision, SquareTower):
        return [Tower(weights, vision).features(tile.pixels)]
    assert isinstance(vision, PackedTower)
    return packed_tower.encode(weights, vision, tile)


class Tower:
    """A tower for square tiles."""

    def __init__(self, weights: Weights, config: SquareTower) -> None:
        self._weights, self._config = weights, config
        self._gelu = gelu if config.exact_gelu else gelu_tanh

    def features(self, pixels: bytes) -> np.ndarray:
        """Return a tile's features: [2 lanes, tokens of a tile, hidden]."""
        weights, config = self._weights, self._config
        x = self._embed(pixels)
        for index in range(config.num_layers):
            block = f"layers.{index}"
            inputs = self._norm(f"{block}.input_layernorm", x)
            x = weights.round(x + self._attention(f"{block}.self_attn", inputs))
            inputs = self._norm(f"{block}.post_attention_layernorm", x)
            x = weights.round(x + self._mlp(f"{block}.mlp", inputs))
        x = self._norm("post_layernorm", x)[:, : config.grid**2]
        return self._project(x)

    def _embed(self, pixels: bytes) -> np.ndarray:
        weights, config = self._weights, self._config
        grid, patch, side = config.grid, config.patch_size, config.tile_size
        image = np.frombuffer(pixels, np.uint8).reshape(side, side, 3)
        levels = np.array(config.pixel_levels, np.float32)
        planes = np.stack([levels[c][image[: grid * patch, : grid * patch, c]] for c in range(3)])
        patches = np.einsum("crysx->rscyx", planes.reshape(3, grid, patch, grid, patch))
        x = weights.round(np.stack([patches.reshape(grid**2, -1)] * 2))
        x = self._linear("patch_embedding", x)
        if config.class_token:
            last = weights.read(f"{TOWER}class_embedding")
            x = np.concatenate([x, np.broadcast_to(last, x[:, :1].shape)], axis=1)
        x = weights.round(x + weights.read(f"{TOWER}position_embedding"))
        return self._norm("pre_layernorm", x) if config.class_token else x

    def _attention(self, module: str, x: np.ndarray) -> np.ndarray:
        weights, config = self._weights, self._config
        queries, keys, values = (
            self._linear(f"{module}.{name}_proj", x).reshape(*x.shape[:2], config.num_heads, -1)
            for name in "qkv"
        )
        if config.rope_base:
            frequencies = config.rope_base ** -np.linspace(0, 1, config.head_dim // 4, False)
            places = [(column + 1, row + 1) for row, column in np.ndindex(config.grid, config.grid)]
            places += [(0, 0)] * config.class_token
            angles = np.multiply.outer(places, frequencies).reshape(len(places), -1)
            queries, keys = (
                weights.round(rotate(y, angles, interleaved=True)) for y in (queries, keys)
            )
        attended = attend(queries * config.head_dim**-0.5, keys, values, weights.map)
        return self._linear(f"{module}.o_proj", weights.round(attended))

    def _project(self, x: np.ndarray) -> np.ndarray:
        weights, config = self._weights, self._config
        side, merged = config.grid // config.merged, config.merged
        squares = np.einsum("lrysxw->lrsyxw", x.reshape(len(x), side, merged, side, merged, -1))
        x = squares.reshape(len(x), side**2, merged**2, -1)
        if config.shuffle:
            x = self._mlp("projector.mlp", x.reshape(len(x), side**2, -1))
            return self._linear("projector.out", weights.round(self._gelu(x)))
        x = weights.round(x.mean(axis=2))
        x = weights.rms_norm(f"{TOWER}projector.norm", x, config.eps, offset=1.0)
        return weights.round(x @ weights.read(f"{TOWER}projector.weight"))

    def _mlp(self, module: str, x: np.ndarray) -> np.ndarray:
        inner = self._weights.round(self._gelu(self._linear(f"{module}.fc1", x)))
        return self._linear(f"{module}.fc2", inner)

    def _norm(self, module: str, x: np.ndarray) -> np.ndarray:
        weight, bias = (
            self._weights.read(f"{TOWER}{module}.{name}") for name in ("weight", "bias")
        )
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + self._config.eps)
        return self._weights.round((x - x.mean(axis=-1, keepdims=True)) / deviation * weight + bias)

    def _linear(self, module: str, x: np.ndarray) -> np.ndarray:
        return self._weights.linear(f"{TOWER}{module}", x)
