"""Mistral and Ministral: Llama with a sliding window."""

from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like, with_logit_scale, with_windows
from jaxllm.models.family import Family, read_attention, read_mlp, read_windows

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def parse(config: Settings) -> ModelConfig:
    attentions = with_windows(read_attention(config), read_windows(config, lambda _: True))
    return with_logit_scale(llama_like(config, attentions, read_mlp(config)), config)


FAMILIES = {
    "mistral": Family(architecture="MistralForCausalLM", parse=parse, defaults=_DEFAULTS),
    "ministral": Family(architecture="MinistralForCausalLM", parse=parse, defaults=_DEFAULTS),
}
