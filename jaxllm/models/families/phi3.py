"""Phi-3, Phi-3.5 and Phi-4: Llama with fused weights, and in some LongRoPE and partial rotary."""

from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like
from jaxllm.models.family import Family, read_attention, read_mlp, read_num_layers, read_window


def parse(config: Settings) -> ModelConfig:
    attention = read_attention(_with_longrope_named(config), partial_rotary=True)
    attention = replace(attention, window=read_window(config), stored_fused=True)
    mlp = replace(read_mlp(config), stored_fused=True)
    return llama_like(config, [attention] * read_num_layers(config), mlp)


def _with_longrope_named(config: Settings) -> Settings:
    """The first files call LongRoPE `su` or `yarn`."""
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.section(key)
        names = [name for name in ("type", "rope_type") if rope.get(name) in ("su", "yarn")]
        if names:
            config = config.updated({key: rope.values | dict.fromkeys(names, "longrope")})
    return config


FAMILIES = {
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        parse=parse,
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
    )
}
