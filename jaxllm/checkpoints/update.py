"""Some or all of a running model's tensors, given as arrays, as a checkpoint for the loader.

Blanks stand in for the tensors that were not given, so that a checkpoint's checks and its loader
apply unchanged. Where a weight fuses given tensors and blanks, `merged` puts the old rows back.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoints.arrays import as_tensors, to_host
from jaxllm.checkpoints.canonical import MISMATCH, ByExpert, ModelCheckpoint
from jaxllm.checkpoints.check import EMBEDDING, HEAD, check_tensors
from jaxllm.checkpoints.load import load_weight
from jaxllm.checkpoints.views import stack, unstack
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.interface import experts_by_device
from jaxllm.quantization.registry import format_of
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.tensor import IN_MEMORY, Computed, Tensor, fetching_once, scalar

type Piece = tuple[str, int | None]  # a canonical name, and an expert's number
type Leaf = jax.Array | np.ndarray | None  # on the devices, on the host, or discarded

_CURE = "Use the names and shapes of the model's Hugging Face checkpoint."


class _Blank(Computed):
    """Zeros in place of a tensor that was not given."""


def _blank(name: str, shape: tuple[int, ...]) -> _Blank:
    return _Blank(shape, partial(np.zeros, shape, np.float32), name=name)


def pieces(weight: Weight, names: list[str], layout: Layout) -> Iterator[Piece]:
    """Yield the tensors that a trainer has for a weight. The KV cache's scales have none."""
    for source, name in zip(weight.sources, names, strict=True):
        if len(source.axes) == 3:
            yield from ((name, expert) for expert in range(layout.size(Axis.EXPERTS)))
        elif source.axes:
            yield name, None


class Update(ModelCheckpoint):
    """New values for a running model. A wrong name, shape or type raises RequestError."""

    def __init__(self, arrays: Mapping[str, Any] | Path, model: nnx.Module, layout: Layout) -> None:
        self._arrays, self._layout = arrays, layout
        self._shapes = {
            name: tuple(map(layout.size, source.axes))
            for weight, names in named_weights(model)
            for source, name in zip(weight.sources, names, strict=True)
            if source.axes
        }
        self._kept_cache_scales: dict[str, np.ndarray] = {}
        try:
            with fetching_once():
                super().__init__(IN_MEMORY, layout.model)
                self._fill_blanks()
                check_tensors(self, model, layout)
                self._check_formats(model)
        except ConfigError as error:
            raise RequestError(f"No weight was updated. {reworded(error)}") from None
        self.given: set[Piece] = {
            (name, expert if len(shape) == 3 else None)
            for name, shape in self._shapes.items()
            for expert, tensor in enumerate(unstack(self.tensors[name]))
            if not isinstance(tensor, _Blank)
        }
        if not self.given and all(kept.all() for kept in self._kept_cache_scales.values()):
            raise RequestError(f"None of the given arrays is a weight that is in use. {_CURE}")

    @property
    def alters_tables(self) -> bool:
        return not self.given.isdisjoint([(EMBEDDING, None), (HEAD, None)])

    def alters(self, weight: Weight, names: list[str]) -> bool:
        if not weight.sources[0].axes:
            return not self._kept_cache_scales[names[0]].all()
        return not self.given.isdisjoint(pieces(weight, names, self._layout))

    def keeps_some(self, weight: Weight, names: list[str]) -> bool:
        return not self.given.issuperset(pieces(weight, names, self._layout))

    def load(self, weight: Weight, names: list[str], old: list[Leaf]) -> list[Leaf]:
        """Return a weight's new leaves. `old` has those from calibration; all if `keeps_some`."""
        abstract = weight.get_value()
        if not weight.sources[0].axes:
            assert old[0] is not None
            kept = self._kept_cache_scales[names[0]]
            return [np.where(kept, to_host(old[0]), self.cache_scales[names[0]])]
        format = format_of(weight, names, self._layout)
        spans = format.outputs_per_row(abstract)
        calibration = [to_host(leaf) for leaf in old[len(spans) :] if leaf is not None]
        for name in names:
            each = unstack(self.tensors[name])
            # Once for each object, as absent experts share one blank.
            encoded = {id(one): format.encode(one, calibration) for one in each}
            self.tensors[name] = stack([encoded[id(one)] for one in each])
        with fetching_once():
            new = jax.block_until_ready(load_weight(self, self._layout, weight, names))
        if not self.keeps_some(weight, names):
            return [*new]
        kept = self._kept_rows(weight, names)
        merged = [
            _merged(leaf, before, kept[..., ::span])
            for leaf, before, span in zip(new, old, spans, strict=False)
        ]
        return [*merged, *new[len(merged) :]]

    def _check_formats(self, model: nnx.Module) -> None:
        for weight, names in named_weights(model):
            parts = [unstack(self.tensors[name]) for name in names if name in self._shapes]
            if not all(isinstance(one, _Blank) for matrices in parts for one in matrices):
                format_of(weight, names, self._layout).check_update(parts)

    def _kept_rows(self, weight: Weight, names: list[str]) -> np.ndarray:
        """Return the rows that are not updated: bool [devices, (local experts,) local outputs]."""
        axes = weight.sources[0].axes
        experts = experts_by_device(axes, self._layout).tolist()
        parts = []
        for source, name in zip(weight.sources, names, strict=True):
            kept = [
                [(name, expert if len(axes) == 3 else None) not in self.given for expert in held]
                for held in experts
            ]
            rows = self._layout.local_size(source.axes[-2:][0])
            parts.append(np.array(kept)[..., None].repeat(rows, axis=-1))
        fused = np.concatenate(parts, axis=-1)
        return fused if len(axes) == 3 else fused[:, 0]

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        return as_tensors(self._arrays)

    def _take_cache_scales(self) -> None:
        one = scalar(1)
        for layer in self.model.paged_layers:
            owner = f"model.layers.{layer}.self_attn"
            both = self._found.setdefault(f"{owner}.kv_scale", {None: one})[None]
            kept = [both is one and f"{owner}.{kind}_scale" not in self._found for kind in "kv"]
            if self.model.fp8_cache:
                self._kept_cache_scales[f"{owner}.cache_scales"] = np.array(kept)
        if self.model.fp8_cache:
            self._kept_cache_scales |= self._for_kv_readers(self._kept_cache_scales)
        super()._take_cache_scales()

    def _stacked(self, name: str, each: ByExpert) -> Tensor:
        if len(shape := self._shapes.get(name, ())) == 3:
            blank = _blank(name, shape[1:])
            each = dict.fromkeys(range(shape[0]), blank) | each
        elif name not in self._shapes:  # so that it is refused as unused, whatever it lacks
            return stack(list(each.values())) if None not in each else each[None]
        return super()._stacked(name, each)

    def _settle_quantization(self) -> None:
        """Do nothing, as an update cannot change a weight's format."""

    def _fill_blanks(self) -> None:
        if self.model.tie_word_embeddings and HEAD in self.tensors:
            self.tensors.setdefault(EMBEDDING, self.tensors[HEAD])
        for name, shape in self._shapes.items():
            if name not in self.tensors:
                self.tensors[name] = (
                    self._stacked(name, {}) if len(shape) == 3 else _blank(name, shape)
                )


def _merged(new: jax.Array, old: Leaf, kept: np.ndarray) -> Leaf:
    """Return `new` with the `kept` rows of `old`. This runs on the host, so it compiles nothing."""
    if old is None:
        return new
    result, before = to_host(new).copy(), to_host(old)
    places = new.sharding.devices_indices_map(new.shape)
    for device, rows in zip(new.sharding.mesh.devices.flat, kept, strict=True):  # type: ignore[attr-defined]
        result[places[device]][rows] = before[places[device]][rows]
    return result


def reworded(error: Exception) -> str:
    """Turn a message about a checkpoint's files into one about the arrays."""
    message = str(error).replace("The checkpoint holds", "The update holds")
    return message.replace(MISMATCH, _CURE)
