"""OLMo 2 and 3: norms after attention and the MLP, and q and k norms that span all heads."""

from dataclasses import dataclass, replace

from jaxllm.config.layers import (
    Array,
    Attention,
    Batch,
    Block,
    FullNormAttention,
    GatedMLP,
    RMSNorm,
    State,
)
from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.family import (
    Family,
    read_attention,
    read_mlp,
    read_model,
    read_norm,
    read_num_layers,
    read_windows,
)
from jaxllm.models.rope import split_by_layer_type


@dataclass(frozen=True, kw_only=True)
class OlmoBlock(Block):
    self_attn: Attention
    post_attention_layernorm: RMSNorm
    mlp: GatedMLP
    post_feedforward_layernorm: RMSNorm

    def mix(self, x: Array, batch: Batch, state: State) -> tuple[Array, State]:
        return self.self_attn(x, batch, state, post_norm=self.post_attention_layernorm, residual=x)

    def feed_forward(self, x: Array, batch: Batch) -> Array:
        return self.mlp(x, batch, post_norm=self.post_feedforward_layernorm, residual=x)


def parse_olmo2(config: Settings) -> ModelConfig:
    return _model(config, [_attention(config, 10_000)] * read_num_layers(config))


def parse_olmo3(config: Settings) -> ModelConfig:
    """Three layers in four have a sliding window, and RoPE scaling applies only to the others."""
    theta = config.section("rope_parameters").get("rope_theta", config.get("rope_theta", 500_000))
    full, sliding = (_attention(each, 500_000) for each in split_by_layer_type(config, theta))
    windows = read_windows(config, lambda index: index % 4 != 3)
    return _model(config, [replace(sliding, window=each) if each else full for each in windows])


def _attention(config: Settings, rope_theta: float) -> Attention:
    plain = read_attention(config, rope_theta=rope_theta, bias=config.flag("attention_bias"))
    return FullNormAttention(**vars(plain), full_norm=read_norm(config))


def _model(config: Settings, attentions: list[Attention]) -> ModelConfig:
    norm, mlp = read_norm(config), read_mlp(config)
    blocks = (
        OlmoBlock(
            self_attn=attention,
            post_attention_layernorm=norm,
            mlp=mlp,
            post_feedforward_layernorm=norm,
        )
        for attention in attentions
    )
    return read_model(config, blocks, norm)


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}

FAMILIES = {
    "olmo2": Family(architecture="Olmo2ForCausalLM", parse=parse_olmo2, defaults=_DEFAULTS),
    "olmo3": Family(
        architecture="Olmo3ForCausalLM",
        parse=parse_olmo3,
        defaults=_DEFAULTS | {"sliding_window": 4096},
    ),
}
