"""The options that ask for a number format, checked against what the checkpoint is."""

from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.options import EngineOptions
from jaxllm.config.quantization import FLAGS
from jaxllm.progress import log
from jaxllm.quantization.parse import ON_LOAD, quantize_on_load
from jaxllm.types.errors import ConfigError


def with_precision(model: ModelConfig, options: EngineOptions) -> ModelConfig:
    return replace(_with_weights(model, options), fp8_cache=_has_fp8_cache(model, options))


def with_safe_dtype(
    model: ModelConfig, options: EngineOptions
) -> tuple[ModelConfig, EngineOptions]:
    if not model.overflows_float16 or gpu_dtype(model, options) != "float16":
        return model, options
    log.warning(
        "The activations of a %s model overflow float16, so it runs in bfloat16 instead.",
        model.model_type,
    )
    cache = "bfloat16" if options.kv_cache_dtype == "float16" else options.kv_cache_dtype
    if options.dtype != "auto":  # which on a CPU is float32
        options = replace(options, dtype="bfloat16")
    return replace(model, stored_dtype="bfloat16"), replace(options, kv_cache_dtype=cache)


def log_unquantized_inputs(model: ModelConfig) -> None:
    schemes = model.quantization.group_schemes if model.quantization else ()
    if names := sorted({scheme.name for scheme in schemes if scheme.quantizes_inputs}):
        log.info(
            "The %s weights run weight-only: their inputs are not quantized as the checkpoint "
            "describes, and its scales for them are not used.",
            " and ".join(names),
        )


def _with_weights(model: ModelConfig, options: EngineOptions) -> ModelConfig:
    if model.quantization and model.quantization.on_load:
        return model
    stored = model.quantization and model.quantization.method
    if options.quantization in (None, *(FLAGS[stored] if stored else ())):
        return model
    if options.quantization in ON_LOAD and not stored:
        if not (quantization := quantize_on_load(model, options.quantization)).modules:
            raise ConfigError(
                f"--quantization {options.quantization} quantizes only routed experts, and "
                f"{options.model!r} has none. Leave it out, or pass --quantization fp8."
            )
        return replace(model, quantization=quantization)
    found = (
        f"is in the format {stored}. Leave it out: the format is read from config.json."
        if stored
        else "is not quantized. Leave it out, or pass --quantization fp8 to quantize as it loads."
    )
    raise ConfigError(f"--quantization is {options.quantization}, but {options.model!r} {found}")


def _has_fp8_cache(model: ModelConfig, options: EngineOptions) -> bool:
    asked = options.kv_cache_dtype
    if asked == "auto":
        if calibrated := bool(model.quantization and model.quantization.fp8_cache):
            log.info(
                "The KV cache is FP8, as the checkpoint asks. --kv-cache-dtype %s turns that off.",
                gpu_dtype(model, options).replace("float32", "bfloat16"),
            )
        return calibrated
    if asked.startswith("fp8"):
        return True
    if (dtype := gpu_dtype(model, options)) not in (asked, "float32"):
        raise ConfigError(
            f"--kv-cache-dtype is {asked}, but the model runs in {dtype}, and a cache that is not "
            f"FP8 has the model's type. Pass --kv-cache-dtype {dtype}, or --dtype {asked}."
        )
    return False


def gpu_dtype(model: ModelConfig, options: EngineOptions) -> str:
    """Return what --dtype means on a GPU. Elsewhere only `auto` differs."""
    auto = "float16" if model.stored_dtype == "float16" else "bfloat16"
    return {"auto": auto, "half": "float16", "float": "float32"}.get(options.dtype, options.dtype)
