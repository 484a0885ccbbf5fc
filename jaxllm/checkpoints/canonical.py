"""A checkpoint under the model's own names, whatever its family and its format call them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jaxllm.checkpoints.experts import STACKED, are_inputs_first, gate_first, unstack_experts
from jaxllm.checkpoints.orbax.read import OrbaxTensor, converted_tensors
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.checkpoints.views import Column, Reshaped, flat, stack, unstack
from jaxllm.config.files import QUANTIZER_CONFIGS, list_folder
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import TOWER, Names
from jaxllm.hub.manifest import is_converted
from jaxllm.progress import log
from jaxllm.quantization.interface import ModuleTensors, QuantizedMatrix, WeightFormat, input_scale
from jaxllm.quantization.registry import ALIASES, FORMATS, stored_format
from jaxllm.quantization.scales import largest_scale
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Tensor

MISMATCH = "Check that config.json and the weights come from the same model, or download it again."
_NAME_THE_METHOD = (
    f"If the model has a {' or '.join(QUANTIZER_CONFIGS)}, pass --quantization gptq or awq."
)

_PROJECTION_OF_CACHE_SCALE = re.compile(r"(?<=\.)[qkv]+_proj\.(?=[kv]_scale$)")
# What config.json says too, and the scales of attention's operands, which are not rounded here.
_NEEDLESS = (".inv_freq", ".self_attn.q_scale", ".self_attn.prob_scale")
_LAYER_BEFORE_A_MODULE = re.compile(r"(?<=\.layers\.)[0-9]+(?=\.)")
_PATCH_EMBEDDING = f"{TOWER}patch_embedding.weight"
_AXIAL_POSITIONS = f"{TOWER}axial_positions.weight"

type ByExpert = dict[int | None, Tensor]  # None is the key of what belongs to no expert


class ModelCheckpoint(Checkpoint):
    """Has `tensors` by canonical name, with a layer's experts stacked for each projection.

    All tensors of a quantized module are one `QuantizedMatrix`, named `weight`.
    """

    def __init__(self, folder: Path | str, model: ModelConfig) -> None:
        super().__init__(folder)
        self.model = model  # in the end, with those modules quantized that are stored so
        self.cache_scales: dict[str, np.ndarray] = {}
        self.stored_cache_scales: dict[str, Tensor] = {}  # whether or not the cache is FP8
        self._found: dict[str, ByExpert] = {}
        self._aliases_in_use: dict[str, str] = {}  # by kind
        for name, expert, tensor in self._renamed():
            self._keep(name, expert, tensor)
        self._take_cache_scales()
        self._open_quantized()
        self.tensors = {name: self._stacked(name, each) for name, each in self._found.items()}
        self.input_scales = {  # by weight: the largest of its experts'
            name: scale
            for name, tensor in self.tensors.items()
            if (scale := input_scale(unstack(tensor))) is not None
        }
        self._settle_quantization()

    def stored_name(self, name: str, expert: int | None = None) -> str:
        """Return what the files would call a tensor that they lack."""
        return self.model.names.spelled(name, expert)[0]

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        if is_converted(list_folder(folder), folder):
            return converted_tensors(folder)
        return super()._find_tensors(folder)

    def _renamed(self) -> Iterator[tuple[str, int | None, Tensor]]:
        """Yield each tensor that the model may use, with its canonical name and its expert."""
        skipped: Counter[str] = Counter()  # by what they belong to, and why
        inputs_first = are_inputs_first(self.tensors.items(), self.model)
        for stored, tensor in self.tensors.items():
            names = Names() if isinstance(tensor, OrbaxTensor) else self.model.names
            name, expert = names.canonical(stored)
            if name.startswith(TOWER) and self.model.vision is None:
                skipped["the vision tower: images are off"] += 1
            elif prefix := next(filter(name.startswith, self.model.skipped_prefixes), None):
                owner = _LAYER_BEFORE_A_MODULE.sub("N", prefix.removesuffix("."))
                skipped[f"{owner}, which the model does not run"] += 1
            elif (name == _PATCH_EMBEDDING and self._is_convolution(tensor)) or (
                name.endswith(".conv1d.weight") and tensor.shape[1:-1] == (1,)
            ):
                yield name, None, flat(tensor)
            elif name == _AXIAL_POSITIONS and len(tensor.shape) == 3 and tensor.shape[0] == 2:
                yield name, None, Reshaped(tensor, (2 * tensor.shape[1], tensor.shape[2]))
            elif name.startswith(TOWER) and name.endswith(("_min", "_max")) and not tensor.shape:
                yield name, None, Reshaped(tensor, (1,))
            elif not stored.endswith(_NEEDLESS):
                name = _PROJECTION_OF_CACHE_SCALE.sub("", name)
                if self.model.moe and expert is None and (stacked := STACKED.fullmatch(name)):
                    for each in unstack_experts(
                        stacked, tensor, self.model, inputs_first=inputs_first
                    ):
                        yield from self._unfused(*each)
                else:
                    yield from self._unfused(name, expert, tensor)
        for owner, count in skipped.items():
            log.info("Skipping the %d tensors of %s.", count, owner)

    def _unfused(
        self, name: str, expert: int | None, tensor: Tensor
    ) -> Iterator[tuple[str, int | None, Tensor]]:
        """Yield a tensor under its format's name for it. An expert's gate and up are split."""
        module, dot, alias = name.rpartition(".")
        if (kind := ALIASES.get(alias, alias)) is None:
            return
        self._aliases_in_use[kind] = alias
        if self.model.moe and module.endswith(".experts.gate_up_proj"):
            halves = [module.replace("gate_up", half) for half in ("gate", "up")]
            format = stored_format(self.model.quantization, halves[0])
            tensor = gate_first(tensor, self.model.moe)
            views = format.split(kind, tensor, [self.model.moe.expert_width] * 2)
            for half, view in zip(halves, views, strict=True):
                yield f"{half}.{kind}", expert, view
        else:
            yield module + dot + kind, expert, tensor

    def _is_convolution(self, tensor: Tensor) -> bool:
        """Whether it is a patch convolution with channels first. Others are refused by shape."""
        if (vision := self.model.vision) is None:
            return False
        side = vision.patch_size
        return tensor.shape[1:] in ((3, side, side), (3, vision.frames, side, side))

    def _take_cache_scales(self) -> None:
        lacking = []
        for layer in self.model.paged_layers:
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
        if self.model.fp8_cache:
            self.cache_scales |= self._for_kv_readers(self.cache_scales)
        if lacking:
            log.warning(
                "The checkpoint lacks %d of the FP8 KV cache's %d scales, such as %s. They are "
                "taken as 1, so keys and values beyond 448 are clipped.",
                *(len(lacking), 2 * len(self.model.paged_layers), self.stored_name(lacking[0])),
            )

    def _for_kv_readers(self, by_name: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return layers' entries again, under the names of the layers that read their pages."""
        name = "model.layers.{}.self_attn.cache_scales".format
        pairs = self.model.kv_sources.items()
        return {name(reader): by_name[name(source)] for reader, source in pairs}

    def _open_quantized(self) -> None:
        """Join each quantized module's tensors. Stray scales stay, and are refused as unused."""
        modules: dict[str, dict[int | None, dict[str, Tensor]]] = {}
        for name, each in self._found.items():
            module, _, kind = name.rpartition(".")
            for expert, tensor in each.items():
                modules.setdefault(module, {}).setdefault(expert, {})[kind] = tensor
        for module, experts in modules.items():
            format = stored_format(self.model.quantization, module)
            for expert, tensors in experts.items():
                if shown := format.recognizes(tensors):
                    own = ModuleTensors(tensors, partial(self._lacks, module, expert, shown))
                    matrix = format.open(own)
                    for kind in tensors.keys() - own.left.keys():
                        del self._found[f"{module}.{kind}"][expert]
                    self._keep(f"{module}.weight", expert, matrix)
                else:
                    _refuse_if_quantized(tensors, format)
        self._found = {name: each for name, each in self._found.items() if each}

    def _keep(self, name: str, expert: int | None, tensor: Tensor) -> None:
        if (other := self._found.setdefault(name, {}).setdefault(expert, tensor)) is not tensor:
            raise ConfigError(
                f"The checkpoint holds both {other.name!r} and {tensor.name!r}, which are the "
                "same tensor. Keep the files of only one checkpoint in the folder."
            )

    def _lacks(self, module: str, expert: int | None, weight: Tensor, kind: str) -> ConfigError:
        lacking = self.stored_name(f"{module}.{self._aliases_in_use.get(kind, kind)}", expert)
        return ConfigError(
            f"The checkpoint lacks {lacking!r}, which belongs to the quantized tensor "
            f"{weight.name}. {MISMATCH}"
        )

    def _stacked(self, name: str, each: ByExpert) -> Tensor:
        if each.keys() == {None} and ".experts." not in name:
            return each[None]
        if self.model.moe and name.endswith(("_proj.weight", "_proj.bias")) and ".experts." in name:
            experts = range(self.model.moe.num_experts)
            if surplus := [one.name for expert, one in each.items() if expert not in experts]:
                raise ConfigError(
                    f"The checkpoint holds {surplus[0]!r}, which is none of the {len(experts)} "
                    f"experts in config.json. {MISMATCH}"
                )
            if missing := [
                self.stored_name(name, expert) for expert in experts if expert not in each
            ]:
                raise ConfigError(f"The checkpoint lacks {missing[0]!r}. {MISMATCH}")
            found = (each[expert] for expert in experts)  # a bias is held as a matrix
            return stack([Column(one) if len(one.shape) == 1 else one for one in found])
        return stack(list(each.values()))  # nothing will use it

    def _settle_quantization(self) -> None:
        quantization = self.model.quantization
        if quantization is None or quantization.on_load:
            return
        schemes = {}
        for name, tensor in self.tensors.items():
            module, matrices = name.removesuffix(".weight"), unstack(tensor)
            if all(isinstance(one, QuantizedMatrix) for one in matrices):
                schemes[module] = stored_format(quantization, module).settled(matrices)
        if not schemes:
            log.warning(
                "config.json describes %s weights, but the checkpoint holds none.",
                quantization.name,
            )
        self.model = replace(self.model, quantization=quantization.with_stored(schemes))


def _refuse_if_quantized(tensors: dict[str, Tensor], expected: WeightFormat) -> None:
    for format in FORMATS.values():
        if shown := format.recognizes(tensors):
            but = (
                f"gives that module the format {expected.stored_as}"
                if expected.stored_as
                else "has no quantization_config to say how it is scaled"
            )
            is_older = "qweight" in tensors and not expected.stored_as
            raise ConfigError(
                f"{shown.name} in {shown.file} is stored in {format.stored_as}, but config.json "
                f"{but}. {_NAME_THE_METHOD if is_older else MISMATCH}"
            )
