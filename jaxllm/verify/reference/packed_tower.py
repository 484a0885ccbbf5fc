"""The NumPy twin of each layer in `config.tower`, on one tile. `x` is [lanes, patches, width]."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxllm.config import tower as specs
from jaxllm.config.names import TOWER
from jaxllm.config.vision import PackedTower
from jaxllm.types.requests import Tile
from jaxllm.verify.reference.functions import attend, gelu, gelu_tanh, rotate, silu
from jaxllm.verify.reference.weights import Weights


class Patches(NamedTuple):
    places: np.ndarray  # [patches, 2]: each one's row and column
    window: int | None  # the patches along a window's side


def encode(weights: Weights, config: PackedTower, tile: Tile) -> list[np.ndarray]:
    """Return a tile's embeddings and deep-stack features, each [2 lanes, tokens, hidden]."""
    merged, side = config.merged, config.patch_size
    places = [
        (row * merged + down, column * merged + across)
        for row, column, down, across in np.ndindex(tile.rows, tile.columns, merged, merged)
    ]
    shape = (-1, tile.rows * config.token_side, tile.columns * config.token_side, 3)
    frames = np.frombuffer(tile.pixels, np.uint8).reshape(shape)
    frames = frames.repeat(config.frames // len(frames), axis=0)
    levels = np.array(config.pixel_levels, np.float32)[np.arange(3), frames]
    cut = [levels[:, y * side :][:, :side, x * side :][:, :, :side] for y, x in places]
    pixels = weights.round(np.stack([np.reshape(cut, (len(cut), -1, 3))] * 2))
    patches = Patches(np.array(places), config.window and config.window * merged)
    return _twin(weights, TOWER.removesuffix("."), config.encoder)(pixels, patches)


@dataclass(frozen=True)
class _Twin[Spec]:
    weights: Weights
    module: str  # its canonical name
    spec: Spec

    def read(self, name: str) -> np.ndarray:
        return self.weights.read(f"{self.module}.{name}")


class Linear(_Twin[specs.Linear]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.linear(self.module, x)


class ClippedLinear(Linear):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = super().__call__(x.clip(self.read("input_min"), self.read("input_max")))
        return y.clip(self.read("output_min"), self.read("output_max"))


class LayerNorm(_Twin[specs.LayerNorm]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + self.spec.eps)
        unit = (x - x.mean(axis=-1, keepdims=True)) / deviation
        return self.weights.round(unit * self.read("weight") + self.read("bias"))


class RMSNorm(_Twin[specs.RMSNorm]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        module, runs = self.module, x.reshape(len(x), -1, self.spec.width)
        y = self.weights.rms_norm(module if self.spec.weighted else None, runs, self.spec.eps)
        return y.reshape(x.shape)


class Activation(_Twin[specs.Activation]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        functions = {"gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}
        return self.weights.round(functions[self.spec.function](x))


class Attend(_Twin[specs.Attend]):
    def __call__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, patches: Patches) -> np.ndarray:
        q, k, v = (x.reshape(*x.shape[:2], -1, self.spec.head_dim) for x in (q, k, v))
        visible = None
        if self.spec.windowed:
            assert patches.window is not None
            windows = patches.places // patches.window
            visible = (windows[:, None] == windows).all(axis=-1)
        q, k = (self.weights.round(self._rotated(x, patches.places)) for x in (q, k))
        return self.weights.round(attend(q * self.spec.scale, k, v, self.weights.map, visible))

    def _rotated(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        by_row, by_column = map(np.outer, places.T, np.reshape(self.spec.frequencies, (2, -1)))
        if not self.spec.split_by_axis:
            return rotate(x, np.hstack([by_row, by_column]), interleaved=False)
        halves = zip(np.split(x, 2, axis=-1), (by_column, by_row), strict=True)
        return np.concatenate([rotate(*each, interleaved=False) for each in halves], axis=-1)


class StretchedPositions(_Twin[specs.StretchedPositions]):
    def __call__(self, patches: Patches) -> np.ndarray:
        side = self.spec.side
        down, across = (  # [rows or columns, side]: how near each is to each entry
            np.maximum(0, 1 - abs(np.linspace(0, side - 1, last + 1)[:, None] - np.arange(side)))
            for last in patches.places.max(axis=0)
        )
        table = self.read("weight").reshape(side, side, -1)
        stretched = np.einsum("ry,cx,yxw->rcw", down, across, table, optimize=True)
        return self.weights.round(np.stack([stretched[*patches.places.T]] * 2, dtype=np.float32))


class AxialPositions(_Twin[specs.AxialPositions]):
    def __call__(self, patches: Patches) -> np.ndarray:
        (by_column, by_row), (rows, columns) = np.split(self.read("weight"), 2), patches.places.T
        return self.weights.round(np.stack([by_column[columns] + by_row[rows]] * 2))


class Pool(_Twin[specs.Pool]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        spec = self.spec
        y = x.reshape(len(x), -1, spec.patches, spec.width).mean(axis=2) * spec.width**0.5
        if spec.standardize:
            y = (y - self.read("std_bias")) * self.read("std_scale")
        return self.weights.round(y)


class Wired(_Twin[specs.Wiring]):
    def __call__(self, *arguments: Any) -> Any:
        twins = {
            name: _twin(self.weights, f"{self.module}.{name}", part)
            for name, part in self.spec.parts.items()
        }
        y = replace(self.spec, **twins)(*arguments)
        return y if isinstance(y, list) else self.weights.round(y)


_TWINS: dict[type[specs.Part], Any] = {
    specs.Linear: Linear,
    specs.ClippedLinear: ClippedLinear,
    specs.LayerNorm: LayerNorm,
    specs.RMSNorm: RMSNorm,
    specs.Activation: Activation,
    specs.Attend: Attend,
    specs.StretchedPositions: StretchedPositions,
    specs.AxialPositions: AxialPositions,
    specs.Pool: Pool,
}


def _twin(weights: Weights, module: str, spec: Any) -> Any:
    if isinstance(spec, tuple):
        return [_twin(weights, f"{module}.{index}", each) for index, each in enumerate(spec)]
    return (Wired if isinstance(spec, specs.Wiring) else _TWINS[type(spec)])(weights, module, spec)
