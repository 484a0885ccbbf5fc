"""What the NumPy twins of layers share, and the simplest ones. `x` is [lanes, tokens, hidden]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxllm.config import layers as specs
from jaxllm.types.requests import Tile
from jaxllm.verify.reference.weights import Weights


class Text(NamedTuple):
    token_ids: Sequence[int]
    adapter: str = ""
    tiles: Sequence[Tile] = ()


class Batch(NamedTuple):
    """Whole texts, end to end, so that no layer needs any state."""

    texts: Sequence[Text]
    rows: list[slice]  # of each text
    positions: np.ndarray  # [tokens]
    rope_positions: np.ndarray  # [tokens, 1], or under M-RoPE one for each pair of a head
    adapters: np.ndarray  # [tokens]: each one's adapter, by name
    hint: np.ndarray  # [tokens, hidden]: the deployment's output, which settles a router's ties
    experts_reached: list[float]  # each router appends the fraction of its experts that it chose
    # By an attention layer's name: its keys and values, if it has an entry for a later one to read.
    kept: dict[str, tuple[np.ndarray, np.ndarray] | None]
    layer_input: np.ndarray | None  # [lanes, tokens, width]


@dataclass(frozen=True)
class Twin[Spec]:
    weights: Weights
    module: str  # its canonical name
    spec: Spec

    def linear(self, name: str, x: np.ndarray, batch: Batch) -> np.ndarray:
        return self.weights.linear(f"{self.module}.{name}", x, batch.adapters)

    def add_residual(
        self, y: np.ndarray, post_norm: "RMSNorm | None", residual: np.ndarray | None
    ) -> np.ndarray:
        y = self.weights.stored.model.residual_scale * (post_norm(y) if post_norm else y)
        return self.weights.round(y if residual is None else residual + y)


class RMSNorm(Twin[specs.RMSNorm]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.rms_norm(self.module, x, self.spec.eps, self.spec.offset)


class Scale(Twin[specs.Scale]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.round(x * self.weights.read(f"{self.module}.weight"))
