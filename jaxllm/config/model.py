"""A model's architecture, free of the spellings of any one config file."""

from dataclasses import dataclass
from typing import Literal

from jaxllm.config.names import LLAMA, Names
from jaxllm.config.quantization import Quantization
from jaxllm.config.vision import VisionConfig
from jaxllm.types.window import AttentionWindow


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """Rotary position embedding, with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians per position, for each of head_dim / 2 pairs
    magnitude: float = 1.0  # multiplies cos and sin (YaRN's attention factor)
    interleaved: bool = False  # a pair is elements 2i and 2i + 1, not i and i + head_dim / 2


@dataclass(frozen=True, kw_only=True)
class QueryTemperature:
    """Multiplies the query at position p by 1 + gain * ln(1 + (p + 1) // period)."""

    gain: float
    period: int


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    num_experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int | None = None  # of an expert that every token also takes
    # An expert's weight: from a softmax over all experts or over the chosen ones, or a sigmoid.
    gate: Literal["softmax", "chosen_softmax", "sigmoid"] = "chosen_softmax"
    gates_input: bool = False  # the weight multiplies the expert's input, not its output
    stored_inputs_first: bool = False  # fused tensors are [experts, in, out]


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    window: AttentionWindow | None = None  # None sees every earlier key
    rotates: bool = True  # whether RoPE is applied
    # An RMSNorm on each query and key head. A `unit` one has no weight.
    qk_norm: Literal["learned", "unit"] | None = None
    temperature: QueryTemperature | None = None
    sparse: bool = False  # experts take the place of the MLP


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str  # for messages; nothing branches on it
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    rope: RopeConfig
    local_rope: RopeConfig | None = None  # if layers with a span have their own
    rms_norm_eps: float
    norm_offset: float = 0.0  # added to every norm's stored weight
    branch_norms: bool = False  # a branch's output is normalised too, before it is added
    activation: Literal["silu", "gelu_tanh"] = "silu"  # of a dense MLP's gate
    max_length: int
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    moe: MoeConfig | None = None
    attention_scale: float | None = None  # None is head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on each branch, before it is added
    logit_scale: float = 1.0
    vision: VisionConfig | None = None  # None also if images are turned off
    quantization: Quantization | None = None
    fp8_cache: bool = False  # whether keys and values are kept in FP8
    names: Names = LLAMA
    stored_dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    overflows_float16: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def rope_of(self, layer: LayerConfig) -> RopeConfig:
        return self.local_rope if layer.window and self.local_rope else self.rope
