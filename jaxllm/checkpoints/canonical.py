"""A checkpoint under the model's own names, whatever its family and its format call them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxllm.checkpoints.experts import FUSED, unfuse
from jaxllm.checkpoints.orbax.read import OrbaxTensor, converted_tensors
from jaxllm.checkpoints.safetensors import Checkpoint, Tensor
from jaxllm.checkpoints.scales import FP8, Scaled, largest_scale, stored_scheme
from jaxllm.checkpoints.views import Flat, stack, unstack
from jaxllm.config.files import list_folder
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import LLAMA, TOWER
from jaxllm.hub.manifest import is_converted
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

MISMATCH = "Check that config.json and the weights come from the same model, or download it again."

_SYNONYMS = {
    "weight_scale_inv": "weight_scale",  # it multiplies too
    "activation_scale": "input_scale",
    "k_proj.k_scale": "k_scale",
    "v_proj.v_scale": "v_scale",
}
_SYNONYM = re.compile(f"(?<=[._])({'|'.join(map(re.escape, _SYNONYMS))})$")
# What config.json says too, and the scales of attention's operands, which are not rounded here.
_NEEDLESS = (".inv_freq", ".input_scale_ub", ".self_attn.q_scale", ".self_attn.prob_scale")
_PATCH_EMBEDDING = f"{TOWER}patch_embedding.weight"

type ByExpert = dict[int | None, Tensor]  # None is the key of what belongs to no expert


class ModelCheckpoint(Checkpoint):
    """In `tensors`, a layer's experts are stacked, and an FP8 matrix is `Scaled`."""

    def __init__(self, folder: Path | str, model: ModelConfig) -> None:
        super().__init__(folder)
        self.model = model  # in the end, with those modules in FP8 that are stored so
        self.input_scales: dict[str, float] = {}  # by weight: the largest of its experts'
        self.cache_scales: dict[str, np.ndarray] = {}
        self.stored_cache_scales: dict[str, Tensor] = {}  # whether or not the cache is FP8
        self._found: dict[str, ByExpert] = {}
        for name, expert, tensor in self._renamed():
            other = self._found.setdefault(name, {}).setdefault(expert, tensor)
            if other is not tensor:
                raise ConfigError(
                    f"The checkpoint holds both {other.name!r} and {tensor.name!r}, which are the "
                    "same tensor. Keep the files of only one checkpoint in the folder."
                )
        self._take_cache_scales()
        for name in [name for name in self._found if name.endswith(".weight")]:
            self._take_scales(name.removesuffix(".weight"))
        self.tensors = {name: self._stacked(name, each) for name, each in self._found.items()}
        self._settle_quantization()

    def spelling(self, name: str, expert: int | None = None) -> str:
        """What the files would call a tensor that they lack."""
        return self.model.names.spelled(name, expert)[0]

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        if is_converted(list_folder(folder), folder):
            return converted_tensors(folder)
        return super()._find_tensors(folder)

    def _renamed(self) -> Iterator[tuple[str, int | None, Tensor]]:
        skipped = 0
        for stored, tensor in self.tensors.items():
            names = LLAMA if isinstance(tensor, OrbaxTensor) else self.model.names
            name, expert = names.canonical(stored)
            if name.startswith(TOWER) and self.model.vision is None:
                skipped += 1
            elif name == _PATCH_EMBEDDING and self._is_convolution(tensor):
                yield name, None, Flat(tensor)
            elif not stored.endswith(_NEEDLESS):
                name = _SYNONYM.sub(lambda match: _SYNONYMS[match[0]], name)
                if self.model.moe and expert is None and (fused := FUSED.fullmatch(name)):
                    yield from unfuse(fused, tensor, self.model)
                else:
                    yield name, expert, tensor
        if skipped:
            log.info("Skipping the %d tensors of the vision tower: images are off.", skipped)

    def _is_convolution(self, tensor: Tensor) -> bool:
        """With channels first. Any other layout keeps its shape, and is refused for that."""
        vision = self.model.vision
        return vision is not None and tensor.shape[1:] == (3, vision.patch_size, vision.patch_size)

    def _take_cache_scales(self) -> None:
        lacking = []
        for layer in range(self.model.num_layers):
            owner = f"model.layers.{layer}.self_attn"
            keys, values, both = (
                self._found.pop(f"{owner}.{kind}_scale", {}).get(None) for kind in ("k", "v", "kv")
            )
            pair = {f"{owner}.k_scale": keys or both, f"{owner}.v_scale": values or both}
            self.stored_cache_scales |= {name: found for name, found in pair.items() if found}
            if self.model.fp8_cache:
                lacking += [name for name, found in pair.items() if not found]
                scales = [largest_scale([found]) if found else 1 for found in pair.values()]
                self.cache_scales[f"{owner}.cache_scales"] = np.array(scales, np.float32)
        if lacking:
            log.warning(
                "The checkpoint lacks %d of the FP8 KV cache's %d scales, such as %s. They are "
                "taken as 1, so keys and values beyond 448 are clipped.",
                *(len(lacking), 2 * self.model.num_layers, self.spelling(lacking[0])),
            )

    def _take_scales(self, module: str) -> None:
        """Scales that belong to no FP8 matrix stay behind, and are refused as unused."""
        each, quantization = self._found[f"{module}.weight"], self.model.quantization
        narrow = {e: one for e, one in each.items() if one.dtype == FP8 and len(one.shape) == 2}
        if not narrow:
            return
        if quantization is None or quantization.on_load:
            first = next(iter(narrow.values()))
            raise ConfigError(
                f"{first.name} in {first.file} is stored in FP8, but config.json has no "
                f"quantization_config to say how it is scaled. {MISMATCH}"
            )
        scheme = stored_scheme(quantization, module)

        def take(kind: str, expert: int | None) -> Tensor:
            name, weight = f"{module}.{kind}", narrow[expert]
            if (scale := self._found.get(name, {}).pop(expert, None)) is None:
                inverse = "_inv" * (kind == "weight_scale" and self._scales_end_in_inv)
                raise ConfigError(
                    f"The checkpoint lacks '{self.spelling(name, expert)}{inverse}', a scale of "
                    f"the FP8 tensor {weight.name}. {MISMATCH}"
                )
            if not self._found[name]:
                del self._found[name]
            return scale

        for expert, weight in narrow.items():
            each[expert] = Scaled(weight, take("weight_scale", expert), scheme.block)
        if scheme.activations == "static":
            scales = [take("input_scale", expert) for expert in narrow]
            self.input_scales[f"{module}.weight"] = largest_scale(scales)

    @property
    def _scales_end_in_inv(self) -> bool:
        return any(stored.endswith("_scale_inv") for stored in self.tensors)

    def _stacked(self, name: str, each: ByExpert) -> Tensor:
        if each.keys() == {None} and ".experts." not in name:
            return each[None]
        if self.model.moe and name.endswith("_proj.weight") and ".experts." in name:
            experts = range(self.model.moe.num_experts)
            if surplus := [one.name for expert, one in each.items() if expert not in experts]:
                raise ConfigError(
                    f"The checkpoint holds {surplus[0]!r}, which is none of the {len(experts)} "
                    f"experts in config.json. {MISMATCH}"
                )
            if missing := [self.spelling(name, expert) for expert in experts if expert not in each]:
                raise ConfigError(f"The checkpoint lacks {missing[0]!r}. {MISMATCH}")
            return stack([each[expert] for expert in experts])
        return stack(list(each.values()))  # nothing will use it

    def _settle_quantization(self) -> None:
        quantization = self.model.quantization
        if quantization is None or quantization.on_load:
            return
        modules = frozenset(
            name.removesuffix(".weight")
            for name, tensor in self.tensors.items()
            if all(isinstance(one, Scaled) for one in unstack(tensor))
        )
        if not modules:
            log.warning("config.json describes FP8 weights, but the checkpoint holds none.")
        self.model = replace(self.model, quantization=quantization.with_stored(modules))
