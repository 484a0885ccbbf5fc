"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like
from jaxllm.models.family import Family, read_attention, read_mlp, read_rope_layers, read_windows


def parse(config: Settings) -> ModelConfig:
    plain = read_attention(config, rope_theta=2_000_000, bias=config.flag("attention_bias"))
    rotating = read_rope_layers(config)
    # `layer_types` outranks `use_sliding_window`, as in transformers' masks.
    slides = config.flag("use_sliding_window")
    windows = read_windows(config, lambda index: slides and not rotating[index])
    attentions = [
        replace(plain, rope=plain.rope if rotates else None, window=window)
        for rotates, window in zip(rotating, windows, strict=True)
    ]
    return llama_like(config, attentions, read_mlp(config, bias=config.flag("mlp_bias")))


FAMILIES = {
    "smollm3": Family(
        architecture="SmolLM3ForCausalLM",
        parse=parse,
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "no_rope_layer_interval": 4,
            "sliding_window": None,
            "tie_word_embeddings": True,
        },
    )
}
