"""Mistral Small 3 and Ministral 3: Mistral's text model, with Pixtral's tower."""

from dataclasses import dataclass, replace

from jaxllm.config import processors, tower, vision
from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.layers import QueryTemperature
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names, Spelling
from jaxllm.config.settings import Settings
from jaxllm.config.tower import Array, Linear, Patches, RMSNorm, Wiring
from jaxllm.models.families.llama import llama_like, with_logit_scale, with_windows
from jaxllm.models.family import Family, read_attention, read_mlp, read_windows

_BETA, _TRAINED = "llama_4_scaling_beta", "original_max_position_embeddings"
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _TRAINED: 16384,
    _BETA: 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Attention(Wiring):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    attend: tower.Attend
    o_proj: Linear

    def __call__(self, x: Array, patches: Patches) -> Array:
        return self.o_proj(self.attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), patches))


@dataclass(frozen=True, kw_only=True)
class Projector(Wiring):
    norm: RMSNorm
    merging_layer: Linear
    mlp: tower.MLP
    patches: int  # of a token

    def __call__(self, x: Array) -> Array:
        tokens = self.norm(x).reshape(*x.shape[:-2], -1, self.patches, x.shape[-1])
        return self.mlp(self.merging_layer(tower.channels_first(tokens)))


@dataclass(frozen=True, kw_only=True)
class Pixtral(Wiring):
    patch_embedding: Linear
    ln_pre: RMSNorm
    layers: tuple[tower.Block, ...]
    projector: Projector

    def __call__(self, pixels: Array, patches: Patches) -> list[Array]:
        x = self.ln_pre(self.patch_embedding(tower.channels_first(pixels)))
        for block in self.layers:
            x = block(x, patches)
        return [self.projector(x)]


def parse(config: Settings) -> ModelConfig:
    """Return Mistral's model. Ministral 3's queries also grow with their position."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope, temperature = config.section(key), None
    if rope.get(_BETA):
        period = rope.count(_TRAINED, most=INT32_MAX)
        temperature = QueryTemperature(scale=rope.positive(_BETA), period=period, first=0)
    config = config.updated({key: rope.values | dict.fromkeys((_BETA, "max_position_embeddings"))})
    attention = replace(read_attention(config), temperature=temperature)
    attentions = with_windows(attention, read_windows(config, lambda _: True))
    return with_logit_scale(llama_like(config, attentions, read_mlp(config)), config)


def parse_tower(config: Settings) -> vision.VisionConfig:
    text = config.section("text_config")
    if (kind := text.text("model_type", "mistral")) not in ("mistral", "ministral", "ministral3"):
        raise config.unsupported(
            f"a text model of type {kind!r}", "It runs mistral and ministral3."
        )
    defaults = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    keys = vision.tower_settings(config, {**defaults, "hidden_act": "gelu"})
    depth = keys.count("num_hidden_layers", 24, most=vision.MAX_COUNT)
    if config.get("vision_feature_layer", -1) not in (-1, depth):
        raise config.invalid("vision_feature_layer", "-1, the tower's last")
    width = keys.count("hidden_size", most=vision.MAX_WIDTH)
    inner = keys.count("intermediate_size", most=vision.MAX_WIDTH)
    patch_size = keys.count("patch_size", 16, most=vision.MAX_PATCH_SIZE)
    merged = config.count("spatial_merge_size", 2, most=vision.MAX_MERGED)
    norm = RMSNorm(width=width, eps=1e-5)
    mlp = tower.gated_mlp(width, inner, vision.read_function(keys, "hidden_act"), bias=False)
    block = tower.Block(norm1=norm, attn=_attention(keys, width), norm2=norm, mlp=mlp)
    encoder = Pixtral(
        patch_embedding=Linear(inputs=3 * patch_size**2, outputs=width),
        ln_pre=norm,
        layers=(block,) * depth,
        projector=_projector(config, width, merged**2),
    )
    longest_edge = keys.count("image_size", 1024, most=vision.MAX_TILE_SIZE)
    return vision.PackedTower(
        encoder=encoder,
        patch_size=patch_size,
        merged=merged,
        row_gap=1,
        token_id=vision.read_token_id(config, 10),
        processor=processors.Processor(
            cutting=processors.LongestEdge(longest_edge=longest_edge),
            mean=processors.CLIP_MEAN,
            deviation=processors.CLIP_DEVIATION,
        ),
    )


def _attention(keys: Settings, width: int) -> Attention:
    dim = vision.read_head_dim(keys, "num_attention_heads")
    both = tower.frequencies(vision.read_rope_base(keys, 10_000), dim // 2)
    heads = Linear(inputs=width, outputs=width, sharded="outputs", unit=dim)
    return Attention(
        q_proj=heads,
        k_proj=heads,
        v_proj=heads,
        attend=tower.Attend(head_dim=dim, scale=dim**-0.5, frequencies=both[::2] + both[1::2]),
        o_proj=replace(heads, sharded="inputs"),
    )


def _projector(config: Settings, width: int, patches: int) -> Projector:
    text = config.section("text_config")
    hidden = text.count("hidden_size", most=vision.MAX_WIDTH)
    eps = 1e-5 if text.get("model_type") == "ministral3" else 1e-6
    function = vision.read_function(config, "projector_hidden_act", "gelu")
    bias = config.flag("multimodal_projector_bias")
    return Projector(
        norm=RMSNorm(width=width, eps=text.positive("rms_norm_eps", eps)),
        merging_layer=Linear(inputs=patches * width, outputs=width),
        mlp=tower.mlp(width, hidden, hidden, function, bias=bias),
        patches=patches,
    )


def _tower_names(wrapper: str) -> Spelling:
    return (
        (".projector.merging_layer.", ".projector.patch_merger.merging_layer."),
        (".projector.mlp.fc1.", ".projector.linear_1."),
        (".projector.mlp.fc2.", ".projector.linear_2."),
        (".patch_embedding.", ".patch_conv."),
        (".layers.", ".transformer.layers."),
        (".norm1.", ".attention_norm."),
        (".attn.", ".attention."),
        (".norm2.", ".ffn_norm."),
        (".mlp.", ".feed_forward."),
        ("^vision.projector.", f"^{wrapper}multi_modal_projector."),
        ("^vision.", f"^{wrapper}vision_tower."),
    )


# An adapter trained beside the tower also suits the model without it, and the reverse.
_TEXT_NAMES: tuple[Spelling, ...] = (
    (("^model.", "^language_model.model."), ("^lm_head.", "^language_model.lm_head.")),
    (("^model.", "^model.language_model."),),
    (),
)
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": None}
_MINISTRAL = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": _MINISTRAL_ROPE,
}

FAMILIES = {
    "mistral3": Family(
        architecture="Mistral3ForConditionalGeneration",
        parse=parse,
        defaults=_MISTRAL,
        names=Names(_TEXT_NAMES, tower=(_tower_names(""), _tower_names("model."))),
        tower=parse_tower,
    ),
    "ministral3": Family(
        architecture="Ministral3ForCausalLM",
        parse=parse,
        defaults=_MINISTRAL,
        names=Names(_TEXT_NAMES[::-1]),
    ),
}
