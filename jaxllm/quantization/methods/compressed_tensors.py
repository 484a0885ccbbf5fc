"""The method `compressed-tensors`, whose way to describe a KV cache ModelOpt uses too."""

from typing import Any

from jaxllm.config.quantization import (
    UNKNOWN_ORDER,
    Fp8Scheme,
    Int8Scheme,
    PackedFp4Scheme,
    PackedIntScheme,
    Scheme,
)
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.fp8 import block_shape, fp8_scheme
from jaxllm.quantization.methods.rules import MAX_RULES, Rule, group_size, refusal, require

INT8_EXPERTS_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {
        "experts": {
            "targets": ["RoutedExperts"],
            "weights": {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True},
        }
    },
}

_UNNAMED = (None, "mixed-precision")  # as a group's format, which its numbers then imply
_SORTED_INTO_GROUPS = ("group", "dynamic", True)  # as `actorder`. The others leave no trace.


def read(settings: Settings) -> list[Rule]:
    if settings.section("sparsity_config").get("format", "dense") != "dense":
        raise refusal(settings, "sparse weights, in sparsity_config")
    if settings.get("transform_config"):
        raise refusal(settings, "rotated weights, in transform_config")
    sections = settings.section("config_groups")
    if len(sections.values) > MAX_RULES:
        raise settings.invalid("config_groups", f"at most {MAX_RULES} groups")
    rules = []
    for group in map(sections.section, sections.values):
        group = group.updated({"format": group.get("format", settings.get("format"))})
        rules.append(Rule(_scheme(group), tuple(group.names("targets"))))
    return rules


def asks_for_fp8_cache(settings: Settings) -> bool:
    require(settings, "a KV cache", kv_cache_quant_algo=(None, "FP8"))
    scheme = settings.get("kv_cache_scheme")
    if scheme not in (None, {}, "FP8"):
        cache = settings.section("kv_cache_scheme")
        _require_fp8(cache, "a KV cache", strategy=(None, "tensor"), dynamic=(None, False))
    return bool(scheme or settings.get("kv_cache_quant_algo"))


def _scheme(group: Settings) -> Scheme:
    if not group.get("weights") or group.get("output_activations"):
        raise refusal(group, "activations other than the inputs of quantized weights")
    weights = group.section("weights")
    match number := _number_type(weights):
        case "float8":
            return _fp8(group, weights)
        case "float4":
            return _fp4(group, weights)
        case "int4" | "int8":
            return _integers(group, weights)
    raise refusal(group, f"weights in {number}")


def _integers(group: Settings, weights: Settings) -> Scheme:
    number, has_inputs = _number_type(weights), bool(group.get("input_activations"))
    unpacked = ("int-quantized", "naive-quantized") if number == "int8" else ()
    require(group, f"weights in {number}", format=(*_UNNAMED, "pack-quantized", *unpacked))
    require(weights, "weights", dynamic=(None, False))
    require(weights, "weights", actorder=(None, False, "weight", "static", *_SORTED_INTO_GROUPS))
    strategy = weights.get("strategy", "group" if weights.get("group_size") else "tensor")
    symmetric = weights.flag("symmetric", True)
    what, strategies = "integer weights", ("group", "channel", *["tensor"] * symmetric)
    require(weights.updated({"strategy": strategy}), what, strategy=strategies)
    size = group_size(weights) if strategy == "group" else None
    stored = group.get("format")
    is_unpacked = stored in unpacked or (stored in _UNNAMED and unpacked and has_inputs)
    return (Int8Scheme if is_unpacked else PackedIntScheme)(
        element="int8" if number == "int8" else "int4",
        group=size,
        zero_points=not symmetric,
        order=UNKNOWN_ORDER if size and weights.get("actorder") in _SORTED_INTO_GROUPS else None,
        quantizes_inputs=has_inputs,
    )


def _fp4(group: Settings, weights: Settings) -> Scheme:
    what = "weights in float4"
    require(weights, what, group_size=(16, 32), symmetric=(None, True), dynamic=(None, False))
    require(weights, what, actorder=(None, False, "weight", "static"))
    is_nvfp4 = weights.get("group_size") == 16
    require(weights, what, strategy=("tensor_group" if is_nvfp4 else "group",))
    require(group, what, format=(*_UNNAMED, f"{'nv' if is_nvfp4 else 'mx'}fp4-pack-quantized"))
    return PackedFp4Scheme(
        element="nvfp4" if is_nvfp4 else "mxfp4",
        group=group_size(weights),
        quantizes_inputs=bool(group.get("input_activations")),
    )


def _fp8(group: Settings, weights: Settings) -> Scheme:
    _require_fp8(weights, "weights", strategy=("tensor", "channel", "block"), dynamic=(None, False))
    require(group, "weights", format=(*_UNNAMED, "float-quantized", "naive-quantized"))
    block = block_shape(weights, "block_structure") if weights.get("strategy") == "block" else None
    inputs = group.section("input_activations")
    if not inputs.values:
        return Fp8Scheme(block=block, activations=None)
    _require_fp8(inputs, "activations", dynamic=(None, False, True))
    if not inputs.get("dynamic"):
        require(inputs, "static activations", strategy=(None, "tensor"))
        return fp8_scheme(group, block, "static")
    # One dynamic scale for a whole batch would tie a request's answer to its neighbours.
    require(inputs, "activations", strategy=(None, "tensor", "token", "group"))
    if inputs.get("strategy") == "group":
        require(inputs, "activations", group_size=(block[1] if block else None,))
    return Fp8Scheme(block=block)


def _number_type(settings: Settings) -> str:
    return f"{settings.text('type', 'int')[:20]}{settings.count('num_bits', 8, most=64)}"


def _require_fp8(settings: Settings, what: str, **allowed: tuple[Any, ...]) -> None:
    if (number := _number_type(settings)) != "float8":
        raise refusal(settings, f"{what} in {number}")
    require(settings, what, symmetric=(None, True), **allowed)
