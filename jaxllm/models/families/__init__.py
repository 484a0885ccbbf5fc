"""The registry of model families, and config.json turned into a `ModelConfig` by one of them.

No family imports JAX, so a config is parsed, or refused, at once and in any process.
"""

import re
from dataclasses import replace
from importlib import import_module

from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names
from jaxllm.config.settings import Settings
from jaxllm.models.family import Family, refuse_keys
from jaxllm.models.purpose import refuse_eagle_draft
from jaxllm.models.rope import MAX_MODEL_LEN
from jaxllm.progress import log
from jaxllm.quantization.parse import parse_quantization

# The files of this folder. Each has a dict FAMILIES, by `model_type`.
_REGISTRY = (
    "llama",
    "llama4",
    "mistral",
    "mistral3",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen_vl",
    "gemma3",
    "gemma4",
    "granite",
    "granite_hybrid",
    "nemotron_h",
    "phi3",
    "olmo",
    "glm4_moe",
    "deepseek",
    "minimax_m2",
    "smollm3",
    "gpt_oss",
    "bert",
)

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in _REGISTRY
    for model_type, family in import_module(f"{__name__}.{module}").FAMILIES.items()
}

# The ends of the names of other architectures that a pooler serves. Encoders have two more.
_OTHER_HEADS = ("model", "forsequenceclassification")
_PRETRAINING_HEADS = ("formaskedlm", "forpretraining")
# Where a file has these beside its `text_config`, they hold for the text.
_OUTER_KEYS = (
    *("model_type", "quantization_config", "compression_config", "quantization"),
    *("eos_token_id", "logit_scale"),
)
# Keys with which transformers or vLLM computes something else. A family that reads one has a
# default for it.
_REFUSED_KEYS = {
    "per_layer_config": "settings that differ by layer",
    "llama_4_scaling": "queries that are scaled by their position",
    "ada_rms_norm_t_cond": "norms that are conditioned on time",
    "shared_expert_intermediate_size": "a shared expert with a gate",
}
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # which only a checkpoint's own code uses
# Well-known models that are not what their names suggest: what each is, and the way out.
_REFUSED_TYPES = {
    "deepseek_v4": (
        "DeepSeek V4 (deepseek_v4)",
        "It needs a compressed KV cache, hyper-connections and hash routing, which no earlier "
        "version has. Use DeepSeek V3.2.",
    ),
}


def text_settings(config: Settings) -> Settings:
    """Return the language model's settings, which a multimodal file nests."""
    if config.get("text_config") is None:
        return config
    text = config.section("text_config")
    outer = {key: config.get(key) for key in _OUTER_KEYS if config.get(key) is not None}
    if dtype := config.get("dtype", config.get("torch_dtype")):
        outer["dtype"] = dtype
    return text.updated(outer)


def parse_model_config(config: Settings, max_model_len: int | None = None) -> ModelConfig:
    """Return the model that config.json describes. LongRoPE depends on `max_model_len`."""
    refuse_eagle_draft(config)
    family = _family(config)
    has_tower = config.get("vision_config") is not None
    tower = family.tower(config) if family.tower and has_tower else None
    may_tie = config.flag("tie_word_embeddings", True)  # transformers 5 also reads it out here
    tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings") else {}
    config = text_settings(config)
    config = config.updated(family.defaults | tied | config.values | {MAX_MODEL_LEN: max_model_len})
    refuse_keys(config, {k: what for k, what in _REFUSED_KEYS.items() if k not in family.defaults})
    for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if key not in family.defaults and config.flag(key, causal) != causal:
            raise config.unsupported(f"attention in both directions ({key})", "Use another model.")
    model = family.parse(config)
    model = replace(
        model,
        names=family.names if model.names == Names() else model.names,
        vision=tower,
        max_length=min(model.max_length, _dual_chunk_limit(config)),
        tie_word_embeddings=may_tie and model.tie_word_embeddings,
    )
    if "sliding_window" not in family.defaults:
        _warn_of_idle_window(model, config)
    return replace(model, quantization=parse_quantization(config, model))


def _family(config: Settings) -> Family:
    supported = ", ".join(f"{each.architecture} ({name})" for name, each in FAMILIES.items())
    model_type = config.text("model_type", "")
    if not model_type:
        raise config.invalid("model_type", "one of " + ", ".join(FAMILIES))
    architectures = config.names("architectures")
    model_type = _OTHER_NAMES.get(model_type, model_type)
    if model_type in _REFUSED_TYPES:
        raise config.unsupported(*_REFUSED_TYPES[model_type])
    # Old Llama files spell it LLaMA, and some conversions name a sibling family.
    known = {_plain(each.architecture) for each in FAMILIES.values()}
    known |= {re.sub("model$", head, name) for name in known for head in _PRETRAINING_HEADS}
    known |= {re.sub("(for.*|model)$", head, name) for name in known for head in _OTHER_HEADS}
    is_known = not architectures or any(_plain(name) in known for name in architectures)
    if model_type not in FAMILIES or not is_known:
        named = f"the architecture {architectures[0]!r}" if architectures else "a model"
        raise config.unsupported(f"{named} of type {model_type!r}", f"It runs {supported}.")
    return FAMILIES[model_type]


def _plain(architecture: str) -> str:
    return architecture.lower().replace("_", "")


def _warn_of_idle_window(model: ModelConfig, config: Settings) -> None:
    """Warn of an unused `sliding_window`, which vLLM would apply to every layer."""
    window = config.get("sliding_window")
    is_idle = not config.get("layer_types") and not any(layer.window for layer in model.layers)
    if is_idle and type(window) is int and 0 < window < model.max_length:
        log.warning(
            "%s: sliding_window has no effect on a %s model, as in transformers.",
            *(config.file, model.model_type),
        )


def _dual_chunk_limit(config: Settings) -> int:
    """Return the length up to which dual chunk attention is plain attention."""
    chunks = config.section("dual_chunk_attention_config")
    keys = ("chunk_size", "original_max_position_embeddings")
    return min(chunks.count(key, INT32_MAX, most=INT32_MAX) for key in keys)
