"""Gemma 3, with or without its SigLIP tower: four norms in a block, and mostly local layers."""

from dataclasses import dataclass, replace
from math import isqrt

from jaxllm.config import vision
from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.layers import Array, Attention, Batch, Block, GatedMLP, RMSNorm, State
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names, Spelling
from jaxllm.config.processors import PanAndScan, Processor
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import with_logit_scale
from jaxllm.models.family import (
    Family,
    read_attention,
    read_mlp,
    read_model,
    read_norm,
    read_windows,
    refuse_keys,
)
from jaxllm.models.rope import split_by_layer_type

_DEFAULTS = {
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
}
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


@dataclass(frozen=True, kw_only=True)
class Gemma3Block(Block):
    """A norm before and after attention, and before and after the MLP."""

    input_layernorm: RMSNorm
    self_attn: Attention
    post_attention_layernorm: RMSNorm
    pre_feedforward_layernorm: RMSNorm
    mlp: GatedMLP
    post_feedforward_layernorm: RMSNorm

    def mix(self, x: Array, batch: Batch, state: State) -> tuple[Array, State]:
        before, after = self.input_layernorm, self.post_attention_layernorm
        return self.self_attn(x, batch, state, norm=before, post_norm=after, residual=x)

    def feed_forward(self, x: Array, batch: Batch) -> Array:
        before, after = self.pre_feedforward_layernorm, self.post_feedforward_layernorm
        return self.mlp(x, batch, norm=before, post_norm=after, residual=x)


def parse(config: Settings) -> ModelConfig:
    refuse_keys(config, dict.fromkeys(_SOFT_CAPS, "soft-capped logits"))
    norm = read_norm(config, offset=1.0)
    full, sliding = (
        replace(
            read_attention(each, rope_theta=1e6, bias=config.flag("attention_bias")),
            scale=config.positive("query_pre_attn_scalar") ** -0.5,
            qk_norm=norm,
        )
        for each in split_by_layer_type(config, config.positive("rope_local_base_freq"))
    )
    mlp = read_mlp(config, activation="gelu_tanh", activation_key="hidden_activation")
    period = config.count("sliding_window_pattern", most=INT32_MAX)
    config.count("sliding_window", most=INT32_MAX)  # here it cannot be turned off
    blocks = (
        Gemma3Block(
            input_layernorm=norm,
            self_attn=replace(sliding, window=window) if window else full,
            post_attention_layernorm=norm,
            pre_feedforward_layernorm=norm,
            mlp=mlp,
            post_feedforward_layernorm=norm,
        )
        for window in read_windows(config, lambda index: (index + 1) % period != 0)
    )
    model = read_model(config, blocks, norm)
    return replace(
        model,
        embedding_scale=model.hidden_size**0.5,
        # Unlike other families' files, these count the positions after scaling.
        max_length=config.count("max_position_embeddings", most=INT32_MAX),
        overflows_float16=True,
    )


def parse_tower(config: Settings) -> vision.VisionConfig:
    defaults = {"image_size": 224, "patch_size": 16, "hidden_size": 768, "num_hidden_layers": 12}
    defaults |= {"intermediate_size": 3072, "num_attention_heads": 12}
    tower = vision.tower_settings(config, defaults)
    activation = tower.text("hidden_act", "gelu_pytorch_tanh")
    if activation not in ("gelu_pytorch_tanh", "gelu"):
        raise tower.unsupported(f"the activation {activation!r} (hidden_act)", "It runs GELU.")
    sizes = vision.read_sizes(tower)
    grid = sizes["tile_size"] // sizes["patch_size"]
    tokens = config.count("mm_tokens_per_image", 256, most=vision.MAX_WIDTH)
    if isqrt(tokens) ** 2 != tokens or grid % isqrt(tokens):
        raise config.invalid("mm_tokens_per_image", f"the square of a divisor of {grid}")
    return vision.SquareTower(
        **sizes,  # type: ignore[arg-type]
        merged=grid // isqrt(tokens),
        eps=tower.positive("layer_norm_eps", 1e-6),
        token_id=vision.read_token_id(config, 262144),
        exact_gelu=activation == "gelu",
        bidirectional="all",
        processor=Processor(cutting=PanAndScan(), resample=2),
    )


def _tower_names(wrapper: str, tower: str) -> Spelling:
    return (
        (".projector.norm.", ".projector.mm_soft_emb_norm."),
        (".projector.weight.", ".projector.mm_input_projection_weight."),
        (".patch_embedding.", ".embeddings.patch_embedding."),
        (".position_embedding.", ".embeddings.position_embedding.weight."),
        (".layers.", ".encoder.layers."),
        (".input_layernorm.", ".layer_norm1."),
        (".post_attention_layernorm.", ".layer_norm2."),
        (".o_proj.", ".out_proj."),
        ("^vision.projector.", f"^{wrapper}multi_modal_projector."),
        ("^vision.", f"^{wrapper}{tower}"),
    )


# An adapter trained beside the tower also suits the model without it, and the reverse.
_TEXT_NAMES: tuple[Spelling, ...] = (
    (("^model.", "^language_model.model."), ("^lm_head.", "^language_model.lm_head.")),
    (("^model.", "^model.language_model."),),
    (),
)
_TOWER_NAMES = tuple(
    _tower_names(wrapper, tower)
    for tower in ("vision_tower.vision_model.", "vision_tower.")
    for wrapper in ("", "model.")
)

FAMILIES = {
    "gemma3": Family(
        architecture="Gemma3ForConditionalGeneration",
        parse=lambda config: with_logit_scale(parse(config), config),
        defaults=_DEFAULTS,
        names=Names(_TEXT_NAMES, tower=_TOWER_NAMES),
        tower=parse_tower,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        parse=parse,
        defaults=_DEFAULTS,
        names=Names(_TEXT_NAMES[::-1]),
    ),
}
