"""Llama 2 and 3. Many other families use its block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxllm.config.layers import Array, Attention, Batch, Block, FeedForward, Mixer, RMSNorm, State
from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.family import (
    Family,
    Windows,
    read_attention,
    read_mlp,
    read_model,
    read_norm,
    read_windows,
)


@dataclass(frozen=True, kw_only=True)
class LlamaBlock(Block):
    """A norm before attention, and one before the MLP."""

    input_layernorm: RMSNorm
    self_attn: Mixer
    post_attention_layernorm: RMSNorm
    mlp: FeedForward

    def mix(self, x: Array, batch: Batch, state: State) -> tuple[Array, State]:
        return self.self_attn(x, batch, state, norm=self.input_layernorm, residual=x)

    def feed_forward(self, x: Array, batch: Batch) -> Array:
        return self.mlp(x, batch, norm=self.post_attention_layernorm, residual=x)


def llama_like(
    config: Settings, attentions: Sequence[Mixer], mlps: FeedForward | Sequence[FeedForward]
) -> ModelConfig:
    """Return a model of Llama's blocks, from each one's attention, and their MLP or MLPs."""
    norm = read_norm(config)
    each = [mlps] * len(attentions) if isinstance(mlps, FeedForward) else mlps
    blocks = (
        LlamaBlock(input_layernorm=norm, self_attn=mixer, post_attention_layernorm=norm, mlp=mlp)
        for mixer, mlp in zip(attentions, each, strict=True)
    )
    return read_model(config, blocks, norm)


def with_windows(attention: Attention, windows: Windows) -> list[Attention]:
    return [replace(attention, window=window) for window in windows]


def with_logit_scale(model: ModelConfig, config: Settings) -> ModelConfig:
    """Apply `logit_scale`, which vLLM reads in some families and transformers in none."""
    return replace(model, logit_scale=config.positive("logit_scale", 1))


def parse(config: Settings) -> ModelConfig:
    attention = read_attention(config, bias=config.flag("attention_bias"))
    # Only the layers that `layer_types` names have a window, as in vLLM.
    attentions = with_windows(attention, read_windows(config, lambda _: False))
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    return with_logit_scale(llama_like(config, attentions, mlp), config)


FAMILIES = {
    "llama": Family(
        architecture="LlamaForCausalLM", parse=parse, defaults={"max_position_embeddings": 2048}
    )
}
