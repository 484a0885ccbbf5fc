"""Reads the FP8 schemes in a `quantization_config`, for each `quant_method` that has them."""

import reprlib
from collections.abc import Callable
from typing import Any, Literal

from jaxllm.config.quantization import Fp8Scheme
from jaxllm.config.settings import Settings
from jaxllm.types.errors import ConfigError

MAX_BLOCK = 1 << 16
MAX_GROUPS = 256
# What `--quantization fp8` gives: the scheme, and how a converted checkpoint's config.json says it.
DEFAULT_SCHEME = Fp8Scheme()
DEFAULT_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}

# Each scheme comes with the section whose `targets` say where it applies.
type Groups = list[tuple[Settings, Fp8Scheme]]


def _compressed_tensors(settings: Settings) -> Groups:
    if settings.section("sparsity_config").get("format", "dense") != "dense":
        raise refusal(settings, "sparse weights, in sparsity_config")
    if settings.get("transform_config"):
        raise refusal(settings, "rotated weights, in transform_config")
    sections = settings.section("config_groups")
    if len(sections.values) > MAX_GROUPS:
        raise settings.invalid("config_groups", f"at most {MAX_GROUPS} groups")
    groups = [sections.section(name) for name in sections.values]
    schemes = [_group_scheme(group) for group in groups]
    for group in groups:
        stored = group.updated({"format": group.get("format", settings.get("format"))})
        _require(stored, "weights", format=(None, "float-quantized", "naive-quantized"))
    return list(zip(groups, schemes, strict=True))


def _group_scheme(group: Settings) -> Fp8Scheme:
    if not group.get("weights") or group.get("output_activations"):
        raise refusal(group, "activations other than the inputs of quantized weights")
    weights, inputs = group.section("weights"), group.section("input_activations")
    _require_fp8(weights, "weights", strategy=("tensor", "channel", "block"), dynamic=(None, False))
    block = _block(weights, "block_structure") if weights.get("strategy") == "block" else None
    if not inputs.values:
        return Fp8Scheme(block=block, activations=None)
    _require_fp8(inputs, "activations", dynamic=(None, False, True))
    if not inputs.get("dynamic"):
        _require(inputs, "static activations", strategy=(None, "tensor"))
        return _scheme(group, block, "static")
    # One dynamic scale for a whole batch would tie a request's answer to its neighbours.
    _require(inputs, "activations", strategy=(None, "tensor", "token", "group"))
    if inputs.get("strategy") == "group":
        _require(inputs, "activations", group_size=(block[1] if block else None,))
    return Fp8Scheme(block=block)


def _native(settings: Settings) -> Groups:
    _require(settings, "FP8", fmt=(None, "e4m3"), activation_scheme=(None, "dynamic", "static"))
    _require(settings, "FP8", store_dtype=(None, "fp8"))  # mxfp4 is for experts in FP4
    block = _block(settings, "weight_block_size") if settings.get("weight_block_size") else None
    activations = settings.get("activation_scheme", "dynamic")
    return _everywhere(settings, _scheme(settings, block, activations))


def _fbgemm(settings: Settings) -> Groups:
    cap = settings.positive("activation_scale_ub", 1200)
    return _everywhere(settings, Fp8Scheme(input_cap=cap))


def _modelopt(settings: Settings) -> Groups:
    _require(settings, "ModelOpt", quant_algo=("FP8", "FP8_PER_CHANNEL_PER_TOKEN"))
    static = settings.get("quant_algo") == "FP8"
    return _everywhere(settings, Fp8Scheme(activations="static" if static else "dynamic"))


METHODS: dict[str, Callable[[Settings], Groups]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _native,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}


def asks_for_fp8_cache(settings: Settings) -> bool:
    _require(settings, "a KV cache", kv_cache_quant_algo=(None, "FP8"))
    scheme = settings.get("kv_cache_scheme")
    if scheme not in (None, {}, "FP8"):
        cache = settings.section("kv_cache_scheme")
        _require_fp8(cache, "a KV cache", strategy=(None, "tensor"), dynamic=(None, False))
    return bool(scheme or settings.get("kv_cache_quant_algo"))


def _everywhere(settings: Settings, scheme: Fp8Scheme) -> Groups:
    return [(Settings({"targets": ["Linear"]}, settings.file), scheme)]


def _scheme(
    settings: Settings, block: tuple[int, int] | None, activations: Literal["dynamic", "static"]
) -> Fp8Scheme:
    if block and activations == "static":
        raise refusal(settings, "blocks of weights with static activations")
    return Fp8Scheme(block=block, activations=activations)


def _block(settings: Settings, key: str) -> tuple[int, int]:
    value = settings.get(key)
    if isinstance(value, str):  # older files have "128x128"
        value = [int(side) if side.isdecimal() else side for side in value[:20].split("x")]
    match value:
        case [int(rows), int(columns)] if 0 < rows <= MAX_BLOCK and 0 < columns <= MAX_BLOCK:
            return rows, columns
    raise settings.invalid(key, "two sizes, such as [128, 128]")


def _require_fp8(settings: Settings, what: str, **allowed: tuple[Any, ...]) -> None:
    kind, bits = settings.text("type", "int"), settings.count("num_bits", 8, most=64)
    if (kind, bits) != ("float", 8):
        raise refusal(settings, f"{what} in {kind[:20]}{bits}")
    _require(settings, what, symmetric=(None, True), **allowed)


def _require(settings: Settings, what: str, **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise refusal(settings, f"{what} with {key} {reprlib.repr(settings.get(key))}")


def refusal(settings: Settings, detail: str) -> ConfigError:
    return settings.unsupported(
        f"a quantized checkpoint ({detail})",
        f"It reads FP8 (e4m3) in the formats {', '.join(METHODS)}. Use such a copy of the model, "
        "or its bfloat16 weights, with --quantization fp8 to halve their size.",
    )
