"""Turns a checkpoint's `quantization_config` into each module's scheme. It needs no JAX."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxllm.config.experts import MoE
from jaxllm.config.model import ModelConfig
from jaxllm.config.patterns import Patterns
from jaxllm.config.quantization import Quantization
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from jaxllm.quantization.methods.rules import Rule, refusal
from jaxllm.quantization.module_lists import Match, ModuleList

METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
}

# The values of --quantization that quantize as a model loads, as a `quantization_config` says them.
ON_LOAD: dict[str, dict[str, Any]] = {
    "fp8": fp8.DEFAULT_CONFIG,
    "int8_per_channel_weight_only": compressed_tensors.INT8_EXPERTS_CONFIG,
    "experts_int8": compressed_tensors.INT8_EXPERTS_CONFIG,
}

_EXEMPTIONS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")


def parse_quantization(config: Settings, model: ModelConfig) -> Quantization | None:
    """Return None if the checkpoint is not quantized, and refuse an unknown scheme."""
    # The last is MLX's key.
    keys = ("quantization_config", "compression_config", "quantization")
    if not (key := next(filter(config.get, keys), None)):
        return None
    settings = config.section(key)
    # ModelOpt nests its settings, and may name only itself.
    settings = settings.updated(settings.section("quantization").values)
    unnamed = "compressed-tensors" if settings.get("config_groups") else key
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        unnamed = "bitsandbytes"
    method = settings.text("quant_method", settings.section("producer").get("name", unnamed))
    method = method.lower().replace("compressed_", "compressed-")
    if (method := "modelopt" if method.startswith("modelopt") else method) not in METHODS:
        raise refusal(settings, reprlib.repr(method))
    quantization = _assign(settings, METHODS[method](settings), model, method)
    return replace(quantization, fp8_cache=compressed_tensors.asks_for_fp8_cache(settings))


def quantize_on_load(model: ModelConfig, flag: str) -> Quantization:
    """Return what a flag of `ON_LOAD` makes of an unquantized model."""
    stored = parse_quantization(Settings({"quantization_config": ON_LOAD[flag]}, Path(flag)), model)
    assert stored is not None
    return replace(stored, on_load=True)


def _assign(settings: Settings, rules: list[Rule], model: ModelConfig, method: str) -> Quantization:
    if not rules or (usual := rules[0].scheme) is None:
        return Quantization(method=method, usual=fp8.DEFAULT_SCHEME)
    patterns = Patterns(settings.file, "the quantization config")
    parents = method != "compressed-tensors"
    exemptions = [
        ModuleList(settings.names(key), key, model.names, patterns, parents=parents)
        for key in _EXEMPTIONS
        if settings.get(key)
    ]
    targets = [
        (ModuleList(rule.targets, rule.key, model.names, patterns, parents=False), rule.scheme)
        for rule in rules
    ]

    projections = (*model.moe.expert.first_projections, "down_proj") if model.moe else ()

    def is_exempt(module: str) -> bool:
        # Experts go together: `re:.*gate` means a router of that name, not their gates.
        parent = module.rpartition(".")[0]
        together = [f"{parent}.{each}" for each in projections if parent.endswith(".experts")]
        return all(any(each.match(name) for each in exemptions) for name in together or [module])

    # These never run quantized, but their schemes are needed to decode them.
    routers = [
        f"model.layers.{index}.{name}.router"
        for index, block in enumerate(model.layers)
        for name, layer in block.layers.items()
        if isinstance(layer, MoE)
    ]
    widened = {"model.embed_tokens", "lm_head", *routers}
    modules, exceptions = [], []
    for module in sorted({*model.linear_modules, *widened}):
        matches = [(listed.match(module), scheme) for listed, scheme in targets]
        match, scheme = max(matches, key=lambda each: each[0])
        if match != Match.NONE and scheme and module not in widened and not is_exempt(module):
            modules.append(module)
        if scheme not in (usual, None):
            exceptions.append((module, scheme))
    return Quantization(
        method=method, modules=tuple(modules), usual=usual, exceptions=tuple(exceptions)
    )
