"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like, with_windows
from jaxllm.models.family import (
    MAX_COUNT,
    Family,
    Windows,
    read_attention,
    read_mlp,
    read_windows,
    refuse_keys,
)

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def qwen_windows(config: Settings) -> Windows:
    """Return each layer's window. With `use_sliding_window`, the later layers have one."""
    if not config.flag("use_sliding_window"):
        return read_windows(config.updated({"sliding_window": None}), lambda _: False)
    return read_windows(
        config, lambda index: index >= config.count("max_window_layers", least=0, most=MAX_COUNT)
    )


def parse(config: Settings) -> ModelConfig:
    refuse_keys(config, {"qk_norm": "a norm on queries and keys"})
    attention = replace(read_attention(config), qkv_bias=True)
    return llama_like(config, with_windows(attention, qwen_windows(config)), read_mlp(config))


FAMILIES = {"qwen2": Family(architecture="Qwen2ForCausalLM", parse=parse, defaults=DEFAULTS)}
