"""Turns a checkpoint's `quantization_config` into each module's scheme. It needs no JAX."""

import reprlib
from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.patterns import Patterns
from jaxllm.config.quantization import Quantization
from jaxllm.config.settings import Settings
from jaxllm.quantization.formats.fp8_config import (
    DEFAULT_SCHEME,
    METHODS,
    Groups,
    asks_for_fp8_cache,
    refusal,
)
from jaxllm.quantization.module_lists import ModuleList

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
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
    method = settings.text("quant_method", settings.section("producer").get("name", unnamed))
    if (method := method.lower().replace("compressed_", "compressed-")) not in METHODS:
        raise refusal(settings, reprlib.repr(method))
    quantization = _assign(settings, METHODS[method](settings), model, method)
    return replace(quantization, fp8_cache=asks_for_fp8_cache(settings))


def quantize_on_load(model: ModelConfig) -> Quantization:
    return Quantization(
        method="fp8", modules=model.linear_modules, usual=DEFAULT_SCHEME, on_load=True
    )


def _assign(settings: Settings, groups: Groups, model: ModelConfig, method: str) -> Quantization:
    if not groups:
        return Quantization(method=method, usual=DEFAULT_SCHEME)
    patterns = Patterns(settings.file, "the quantization config")
    parents = method != "compressed-tensors"
    exemptions = [
        ModuleList(settings, key, model.names, patterns, parents=parents)
        for key in _EXEMPTIONS
        if settings.get(key)
    ]
    targets = [
        (ModuleList(group, "targets", model.names, patterns, parents=False), scheme)
        for group, scheme in groups
    ]

    def is_exempt(module: str) -> bool:
        # Experts go together: `re:.*gate` means a router of that name, not their gates.
        parent = module.rpartition(".")[0]
        together = [f"{parent}.{each}" for each in _PROJECTIONS if parent.endswith(".experts")]
        return all(any(each.match(name) for each in exemptions) for name in together or [module])

    modules, exceptions, usual = [], [], groups[0][1]
    for module in model.linear_modules:
        matches = [(listed.match(module), scheme) for listed, scheme in targets]
        match, scheme = max(matches, key=lambda each: each[0])
        if match and not is_exempt(module):
            modules.append(module)
        if scheme != usual:
            exceptions.append((module, scheme))
    return Quantization(
        method=method, modules=tuple(modules), usual=usual, exceptions=tuple(exceptions)
    )
