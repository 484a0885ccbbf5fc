"""Some or all of a running model's tensors, given as arrays, as a checkpoint for the loader.

Blanks stand in for the tensors that were not given, so that a checkpoint's checks and its loader
apply unchanged. Where a weight fuses given tensors and blanks, `merged` puts the old rows back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoints.arrays import ORIGIN, ArrayTensor, as_tensor, fetching_once, to_host
from jaxllm.checkpoints.canonical import MISMATCH, ByExpert, ModelCheckpoint
from jaxllm.checkpoints.check import EMBEDDING, HEAD, check_tensors
from jaxllm.checkpoints.load import experts_by_device, load_weight
from jaxllm.checkpoints.requantize import requantized
from jaxllm.checkpoints.safetensors import Tensor
from jaxllm.checkpoints.scales import Scaled, stored_scheme
from jaxllm.checkpoints.views import stack, unstack
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.types.errors import ConfigError, RequestError
from pallas_kernels.fp8 import Fp8

type Piece = tuple[str, int | None]  # a canonical name, and an expert's number
type Leaf = jax.Array | np.ndarray | None  # on the devices, on the host, or discarded

_CURE = "Use the names and shapes of the model's Hugging Face checkpoint."


@dataclass(frozen=True, kw_only=True)
class _Blank(ArrayTensor):
    pass


def _blank(name: str, shape: tuple[int, ...]) -> _Blank:
    dtype = np.dtype(np.float32)
    return _Blank(name=name, shape=shape, dtype=dtype, fetch=partial(np.zeros, shape, dtype))


def pieces(weight: Weight, names: list[str], layout: Layout) -> Iterator[Piece]:
    """The tensors that a trainer has for this weight, which leaves out the KV cache's scales."""
    for source, name in zip(weight.sources, names, strict=True):
        if len(source.axes) == 3:
            yield from ((name, expert) for expert in range(layout.size(Axis.EXPERTS)))
        elif source.axes:
            yield name, None


class Update(ModelCheckpoint):
    """Raises RequestError for whatever the names, shapes and types show to be wrong."""

    def __init__(self, arrays: Mapping[str, Any], model: nnx.Module, layout: Layout) -> None:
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
                super().__init__(ORIGIN, layout.model)
                self._fill_blanks()
                check_tensors(self, model, layout)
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
        """The weight's new leaves. `old` has the scales of inputs, and all if it `keeps_some`."""
        abstract = weight.get_value()
        if not weight.sources[0].axes:
            assert old[0] is not None
            kept = self._kept_cache_scales[names[0]]
            return [np.where(kept, to_host(old[0]), self.cache_scales[names[0]])]
        if isinstance(abstract, Fp8):
            self._match_format(names, abstract, old[-1])
        with fetching_once():
            new = jax.block_until_ready(load_weight(self, self._layout, weight, names))
        if not self.keeps_some(weight, names):
            return [*new]
        spans = (1, abstract.rows) if isinstance(abstract, Fp8) else (1,)
        kept = self._kept_rows(weight, names)
        merged = [
            _merged(leaf, before, kept[..., ::span])
            for leaf, before, span in zip(new, old, spans, strict=False)
        ]
        return [*merged, *new[len(merged) :]]

    def _match_format(self, names: list[str], like: Fp8, input_scale: Leaf) -> None:
        """A trainer has no FP8 values, nor the scale of inputs that calibration found."""
        quantization = self.model.quantization
        if quantization is None or quantization.on_load:
            return
        for name in names:
            block = stored_scheme(quantization, name.removesuffix(".weight")).block
            each = unstack(self.tensors[name])
            if like.input_scale is not None and not all(isinstance(one, Scaled) for one in each):
                assert input_scale is not None
                before = to_host(input_scale).item()
                self.input_scales[name] = max(before, self.input_scales.get(name, 0))
            # Once for each object, as absent experts share one blank.
            floats = {
                id(one): requantized(one, block) for one in each if not isinstance(one, Scaled)
            }
            self.tensors[name] = stack([floats.get(id(one), one) for one in each])

    def _kept_rows(self, weight: Weight, names: list[str]) -> np.ndarray:
        """Bool [devices, local experts, local outputs], without the experts if there are none."""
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
        return {name: as_tensor(name, array) for name, array in self._arrays.items()}

    def _take_cache_scales(self) -> None:
        one = ArrayTensor(shape=(), dtype=np.dtype(np.float32), fetch=partial(np.ones, (), "f4"))
        for layer in range(self.model.num_layers):
            owner = f"model.layers.{layer}.self_attn"
            both = self._found.setdefault(f"{owner}.kv_scale", {None: one})[None]
            kept = [both is one and f"{owner}.{kind}_scale" not in self._found for kind in "kv"]
            if self.model.fp8_cache:
                self._kept_cache_scales[f"{owner}.cache_scales"] = np.array(kept)
        super()._take_cache_scales()

    def _stacked(self, name: str, each: ByExpert) -> Tensor:
        if len(shape := self._shapes.get(name, ())) == 3:
            blank = _blank(name, shape[1:])
            each = dict.fromkeys(range(shape[0]), blank) | each
        elif name not in self._shapes:  # so that it is refused as unused, whatever it lacks
            return stack(list(each.values())) if None not in each else each[None]
        return super()._stacked(name, each)

    def _settle_quantization(self) -> None:
        """The running model's formats stand."""

    def _fill_blanks(self) -> None:
        if self.model.tie_word_embeddings and HEAD in self.tensors:
            self.tensors.setdefault(EMBEDDING, self.tensors[HEAD])
        for name, shape in self._shapes.items():
            if name not in self.tensors:
                self.tensors[name] = (
                    self._stacked(name, {}) if len(shape) == 3 else _blank(name, shape)
                )


def _merged(new: jax.Array, old: Leaf, kept: np.ndarray) -> Leaf:
    """On the host, where it needs no program. `kept` is by device, as `_kept_rows` gives it."""
    if old is None:
        return new
    result, before = to_host(new).copy(), to_host(old)
    places = new.sharding.devices_indices_map(new.shape)
    for device, rows in zip(new.sharding.mesh.devices.flat, kept, strict=True):  # type: ignore[attr-defined]
        result[places[device]][rows] = before[places[device]][rows]
    return result


def reworded(error: Exception) -> str:
    """A message about a checkpoint's files, as one about the arrays."""
    message = str(error).replace("The checkpoint holds", "The update holds")
    return message.replace(MISMATCH, _CURE)
