"""The files that a case serves, and the other libraries' models of them."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm.checkpoints.convert import convert
from jaxllm.config.options import EngineOptions
from tests.matrix.cases import CASES, WITH_EXPERTS
from tests.pictures import mute_image_tokens
from tests.tiny_adapters import LINEARS, STACKS, adapt
from tests.tiny_fp8 import USUALLY_IGNORED, to_native, write_fp8
from tests.tiny_models import FAMILIES, reference_model

# Without a tower, these two are model types of their own.
TEXT_ONLY = {"gemma3": "gemma3_text", "llama4": "scout"}
WITH_IMAGES = {"gemma3": "gemma3", "llama4": "llama4_vision"}
# Three layers, for three stages. Where a family's layers can differ in kind, these do.
WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
OVERRIDES = {
    "qwen2": WINDOWS,
    "llama4": {"no_rope_layers": [0, 1, 0]},  # two layers that see as far back as the image
}
# These families multiply their embeddings themselves.
EMBEDDING_GAINS = {"gemma3": 1, "gemma3_text": 1, "granite": 8, "granitemoe": 8}
BLOCK = (32, 32)  # it divides no width
IGNORED = (*USUALLY_IGNORED, "re:.*vision", "re:.*modal")
PROJECTIONS = rf"(?!.*vision).*\.({'|'.join(LINEARS)})"


class Served(NamedTuple):
    folder: Path
    options: dict[str, Any]
    reference: Any


def temper(model):
    """An `edit`, without which compressed-tensors' own rounding can miss the bar."""
    mute_image_tokens(model)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight *= EMBEDDING_GAINS.get(model.config.model_type, 24)
        elif "q_proj" in name or "q_norm" in name:
            weight *= 0.5


def tiny_family(case):
    if (case.family, case.weights) == ("mistral", "converted"):
        return "ministral"  # the same family, under its other model type
    return (WITH_IMAGES if case.images else TEXT_ONLY).get(case.family, case.family)


def model_type_of(name):
    return FAMILIES[name].get("model_type", name)


# tests/models/test_family_features.py serves these.
_SERVED = {model_type_of(tiny_family(case)) for case in CASES}
OUTSIDE_THE_MATRIX = [name for name in FAMILIES if model_type_of(name) not in _SERVED]


def write_model(case, tiny, folder):
    overrides = {"num_hidden_layers": 3} | OVERRIDES.get(case.family, {})
    source = tiny(tiny_family(case), edit=temper, **overrides)
    if case.weights == "float":
        return Served(source, {}, reference_model(source))
    if case.weights == "converted":
        convert(EngineOptions(model=source), str(folder))
        return Served(folder, {}, reference_model(source))
    scheme = {"fp8-tensor": ("tensor", "static"), "fp8-block": (BLOCK, "dynamic")}
    weights, inputs = scheme.get(case.weights, ("channel", "dynamic"))
    dequantized = write_fp8(source, folder, weights, inputs, ignore=IGNORED).dequantized
    if case.weights == "fp8-on-load":
        return Served(source, {"quantization": "fp8"}, dequantized)
    if case.weights == "fp8-block":  # as Qwen publishes it
        to_native(folder, weight_block_size=list(BLOCK), activation_scheme="dynamic")
    return Served(folder, {}, dequantized)


def write_adapter(case, reference, folder):
    """On every projection and expert. Its rank divides by no number of devices but one."""
    stacked = case.family in WITH_EXPERTS and "fp8" not in case.weights
    targets = {"target_modules": PROJECTIONS, "target_parameters": STACKS if stacked else None}
    return adapt(copy.deepcopy(reference), folder, r=5, **targets)
