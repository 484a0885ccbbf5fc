"""The model families, as data, and config.json turned into a `ModelConfig`.

transformers can parse these files too, but takes seconds to import and accepts values that would
fail only after loading. The tests compare the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from jaxllm.config import names, vision
from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.model import LayerConfig, ModelConfig, MoeConfig
from jaxllm.config.names import Names
from jaxllm.config.settings import Settings
from jaxllm.models.layer_pattern import (
    MAX_LAYERS,
    alternating_layers,
    chunked_layers,
    sparse_layers,
    windowed_layers,
)
from jaxllm.models.purpose import refuse_eagle_draft
from jaxllm.models.rope import parse_rope, split_by_layer
from jaxllm.progress import log
from jaxllm.quantization.fp8_formats import parse_quantization

# Far above any real model, and low enough that a damaged file fails at once.
MAX_WIDTH = 1 << 24
MAX_COUNT = 1 << 12  # of experts, of heads, and of the elements in a head

# Where a file has these beside its `text_config`, they hold for the text.
_OUTER_KEYS = (
    *("quantization_config", "compression_config", "quantization"),
    *("eos_token_id", "logit_scale"),
)
# Keys with which transformers or vLLM computes something that no family here does.
_REFUSED_KEYS = {
    "per_layer_config": "settings that differ by layer",
    "llama_4_scaling": "queries that are scaled by their position",
    "ada_rms_norm_t_cond": "norms that are conditioned on time",
    "shared_expert_intermediate_size": "a shared expert with a gate",
}
_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new")}


@dataclass(frozen=True, kw_only=True)
class Experts:
    width_key: str = "intermediate_size"
    step_key: str | None = None  # for every how many layers there are experts
    # Llama 4's: a sigmoid on the input, a shared expert, and tensors that are [experts, in, out].
    sigmoid_and_shared: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    defaults: dict[str, Any]  # for keys that a file leaves out
    fixed: dict[str, Any] = field(default_factory=dict)  # keys that the family does not read
    refused: dict[str, str] = field(default_factory=dict)  # more of _REFUSED_KEYS, for it alone
    names: Names = names.LLAMA
    layers: Callable[[Settings], list[LayerConfig]] = windowed_layers
    experts: Experts | None = None
    mlp_width_key: str = "intermediate_size"
    rope_base: float = 10_000.0
    interleaved_rope: bool = False
    always_qkv_bias: bool = False
    activation_key: str = "hidden_act"
    activation: Literal["silu", "gelu_tanh"] = "silu"
    has_local_rope: bool = False
    adjust: Callable[[ModelConfig, Settings], ModelConfig] | None = None  # for what is its alone
    tower: Callable[[Settings], vision.VisionConfig] | None = None


def _with_multipliers(model: ModelConfig, config: Settings) -> ModelConfig:
    return replace(
        model,
        attention_scale=config.positive("attention_multiplier", 1),
        embedding_scale=config.positive("embedding_multiplier", 1),
        residual_scale=config.positive("residual_multiplier", 1),
        logit_scale=model.logit_scale / config.positive("logits_scaling", 1),
    )


def _as_gemma(model: ModelConfig, config: Settings) -> ModelConfig:
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if config.get(key):
            raise config.unsupported(f"soft-capped logits ({key})", "Use another model.")
    return replace(
        model,
        norm_offset=1.0,
        branch_norms=True,
        attention_scale=config.positive("query_pre_attn_scalar") ** -0.5,
        embedding_scale=model.hidden_size**0.5,
        # Unlike other families' files, these count the positions after scaling.
        max_length=config.count("max_position_embeddings", most=INT32_MAX),
        overflows_float16=True,
    )


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GRANITE_DEFAULTS = {"max_position_embeddings": 2048}
_ONE_WINDOW = {"max_window_layers": 0, "layer_types": None}
_ALL_SPARSE = {"moe_layers": None, "mlp_only_layers": None, "norm_topk_prob": True}
_UNSCALED_LOGITS = {"logit_scale": None}  # transformers never reads it, and vLLM only elsewhere

_MISTRAL = Family(
    architecture="MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    fixed={
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": True,
        "max_window_layers": 0,
    },
)

_LLAMA4_TEXT = Family(
    architecture="Llama4ForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "intermediate_size_mlp": 16384,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "use_qk_norm": True,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "attn_scale": 0.1,
        "floor_scale": 8192,
    },
    fixed={"mlp_bias": False, "mlp_only_layers": None},
    names=names.LLAMA4_TEXT,
    layers=chunked_layers,
    experts=Experts(step_key="interleave_moe_layer_step", sigmoid_and_shared=True),
    mlp_width_key="intermediate_size_mlp",
    rope_base=500_000.0,
    interleaved_rope=True,
)

_GEMMA3_TEXT = Family(
    architecture="Gemma3ForCausalLM",
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_local_base_freq": 10_000.0,
        "tie_word_embeddings": True,
    },
    fixed=_UNSCALED_LOGITS | {"mlp_bias": False},
    names=names.GEMMA3_TEXT,
    layers=alternating_layers,
    rope_base=1_000_000.0,
    activation_key="hidden_activation",
    activation="gelu_tanh",
    has_local_rope=True,
    adjust=_as_gemma,
)

FAMILIES = {
    "llama": Family(
        architecture="LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        # Only the layers that `layer_types` names have a window, as in vLLM.
        fixed={"use_sliding_window": True, "max_window_layers": MAX_LAYERS},
    ),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, architecture="MinistralForCausalLM"),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        defaults=_QWEN_DEFAULTS,
        fixed=_UNSCALED_LOGITS | {"attention_bias": False, "mlp_bias": False},
        refused={"qk_norm": "a norm on queries and keys"},
        always_qkv_bias=True,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed=_UNSCALED_LOGITS | {"mlp_bias": False},
        layers=partial(windowed_layers, qk_norm=True),
    ),
    "granite": Family(
        architecture="GraniteForCausalLM",
        defaults=_GRANITE_DEFAULTS,
        fixed={"use_sliding_window": False},
        adjust=_with_multipliers,
    ),
    "gemma3": replace(
        _GEMMA3_TEXT,
        architecture="Gemma3ForConditionalGeneration",
        fixed={"mlp_bias": False},
        names=names.GEMMA3,
        tower=vision.siglip,
    ),
    "gemma3_text": _GEMMA3_TEXT,
    "llama4": replace(
        _LLAMA4_TEXT,
        architecture="Llama4ForConditionalGeneration",
        names=names.LLAMA4,
        tower=vision.llama4_tower,
    ),
    "llama4_text": _LLAMA4_TEXT,
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        defaults=_QWEN_DEFAULTS
        | {
            "num_key_value_heads": 4,
            "moe_intermediate_size": 768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
        },
        fixed=_ONE_WINDOW | _UNSCALED_LOGITS | {"mlp_bias": False, "moe_layers": None},
        names=names.QWEN3_MOE,
        layers=partial(windowed_layers, qk_norm=True),
        experts=Experts(width_key="moe_intermediate_size", step_key="decoder_sparse_step"),
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        fixed=_ONE_WINDOW
        | _ALL_SPARSE
        | _UNSCALED_LOGITS
        | {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True},
        names=names.MIXTRAL,
        experts=Experts(),
        rope_base=1_000_000.0,
    ),
    "granitemoe": Family(
        architecture="GraniteMoeForCausalLM",
        defaults=_GRANITE_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
        fixed=_ALL_SPARSE | _UNSCALED_LOGITS | {"mlp_bias": False, "use_sliding_window": False},
        names=names.GRANITE_MOE,
        experts=Experts(),
        adjust=_with_multipliers,
    ),
}


def text_settings(config: Settings) -> Settings:
    """The language model's settings, which a multimodal file nests."""
    if config.get("text_config") is None:
        return config
    text = config.section("text_config")
    outer = {key: config.get(key) for key in _OUTER_KEYS if config.get(key) is not None}
    if dtype := config.get("dtype", config.get("torch_dtype")):
        outer["dtype"] = dtype
    return text.updated(outer)


def parse_model_config(config: Settings) -> ModelConfig:
    refuse_eagle_draft(config)
    family, model_type = _family(config), config.text("model_type")
    has_tower = config.get("vision_config") is not None
    tower = family.tower(config) if family.tower and has_tower else None
    may_tie = config.flag("tie_word_embeddings", True)  # transformers 5 also reads it out here
    config = text_settings(config)
    config = config.updated(family.defaults | config.values | family.fixed)
    _refuse_other_computations(config, family)
    hidden_size = config.count("hidden_size", most=MAX_WIDTH)
    num_heads = config.count("num_attention_heads", most=MAX_COUNT)
    num_kv_heads = config.count("num_key_value_heads", num_heads, most=MAX_COUNT)
    if num_heads % num_kv_heads:
        raise config.invalid(
            "num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})"
        )
    config = config.updated({"head_dim": config.get("head_dim", hidden_size // num_heads)})
    head_dim = config.count("head_dim", most=MAX_COUNT)
    if head_dim % 2:
        raise config.invalid("head_dim", "even, since RoPE turns pairs")
    full, local = split_by_layer(config) if family.has_local_rope else (config, None)
    rope, max_length = parse_rope(full, head_dim, family.rope_base)
    model = ModelConfig(
        model_type=model_type,
        vocab_size=config.count("vocab_size", most=MAX_WIDTH),
        hidden_size=hidden_size,
        intermediate_size=config.count(family.mlp_width_key, most=MAX_WIDTH),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        layers=tuple(family.layers(config)),
        rope=replace(rope, interleaved=family.interleaved_rope),
        local_rope=parse_rope(local, head_dim, family.rope_base)[0] if local else None,
        activation=family.activation,
        vision=tower,
        rms_norm_eps=config.positive("rms_norm_eps", 1e-6),
        max_length=min(max_length, _dual_chunk_limit(config)),
        tie_word_embeddings=may_tie and config.flag("tie_word_embeddings"),
        qkv_bias=family.always_qkv_bias or config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        logit_scale=config.positive("logit_scale", 1),
        names=family.names,
        stored_dtype=_stored_dtype(config),
    )
    if "sliding_window" not in family.defaults:
        _warn_of_idle_window(model, config)
    if family.experts:
        model = _with_experts(model, config, family.experts)
    if family.adjust:
        model = family.adjust(model, config)
    return replace(model, quantization=parse_quantization(config, model))


def _warn_of_idle_window(model: ModelConfig, config: Settings) -> None:
    """vLLM would apply it to every layer, even in a family that has no windows."""
    window = config.get("sliding_window")
    is_idle = not config.get("layer_types") and not any(layer.window for layer in model.layers)
    if is_idle and type(window) is int and 0 < window < model.max_length:
        log.warning(
            "%s: sliding_window has no effect on a %s model, as in transformers.",
            *(config.file, model.model_type),
        )


def _dual_chunk_limit(config: Settings) -> int:
    """The length up to which dual chunk attention (Qwen's 1M models) is plain attention."""
    chunks = config.section("dual_chunk_attention_config")
    keys = ("chunk_size", "original_max_position_embeddings")
    return min(chunks.count(key, INT32_MAX, most=INT32_MAX) for key in keys)


def _with_experts(model: ModelConfig, config: Settings, experts: Experts) -> ModelConfig:
    sparse = sparse_layers(config, model.num_layers, experts.step_key)
    count_key = "num_local_experts" if config.get("num_experts") is None else "num_experts"
    count = config.count(count_key, least=0, most=MAX_COUNT)
    if not sparse or not count:
        return model
    moe = MoeConfig(
        num_experts=count,
        experts_per_token=config.count("num_experts_per_tok", most=count),
        expert_width=config.count(experts.width_key, most=MAX_WIDTH),
        gate="chosen_softmax" if config.flag("norm_topk_prob") else "softmax",
    )
    if experts.sigmoid_and_shared:
        moe = replace(
            moe,
            shared_width=moe.expert_width,
            gate="sigmoid",
            gates_input=True,
            stored_inputs_first=True,
        )
    layers = (replace(layer, sparse=index in sparse) for index, layer in enumerate(model.layers))
    return replace(model, moe=moe, layers=tuple(layers))


def _family(config: Settings) -> Family:
    supported = ", ".join(f"{each.architecture} ({name})" for name, each in FAMILIES.items())
    model_type = config.text("model_type", "")
    if not model_type:
        raise config.invalid("model_type", "one of " + ", ".join(FAMILIES))
    architectures = config.names("architectures")
    # Old Llama files spell it LLaMA, and some conversions name a sibling family.
    known = {each.architecture.lower() for each in FAMILIES.values()}
    generates = not architectures or any(name.lower() in known for name in architectures)
    if model_type not in FAMILIES or not generates:
        named = f"the architecture {architectures[0]!r}" if architectures else "a model"
        raise config.unsupported(f"{named} of type {model_type!r}", f"It runs {supported}.")
    return FAMILIES[model_type]


def _refuse_other_computations(config: Settings, family: Family) -> None:
    key, spellings = family.activation_key, _ACTIVATIONS[family.activation]
    if (activation := config.text(key, spellings[0])) not in spellings:
        raise config.unsupported(
            f"the activation {activation!r} ({key})", f"It runs {spellings[0]}."
        )
    for key, what in (_REFUSED_KEYS | family.refused).items():
        if config.get(key):
            raise config.unsupported(f"{what} ({key})", "Use another model.")
    for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if config.flag(key, causal) != causal:
            raise config.unsupported(f"attention in both directions ({key})", "Use another model.")


def _stored_dtype(config: Settings) -> Literal["bfloat16", "float16", "float32"]:
    key = "dtype" if config.get("dtype") else "torch_dtype"
    match config.text(key, "bfloat16").removeprefix("torch."):
        case "bfloat16":
            return "bfloat16"
        case "float16":
            return "float16"
        case "float32":
            return "float32"
    raise config.invalid(key, "bfloat16, float16 or float32")
