"""BERT, RoBERTa and XLM-RoBERTa: encoders, which embed and classify but do not generate."""

from dataclasses import dataclass, replace
from functools import partial

from jaxllm.config.encoder import EncoderAttention, EncoderInputs, GeluMLP, LayerNorm, NoNorm
from jaxllm.config.layers import Array, Batch, Block, State
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names, Spelling
from jaxllm.config.settings import Settings
from jaxllm.models.family import (
    MAX_COUNT,
    MAX_WIDTH,
    Family,
    read_model,
    read_num_layers,
    refuse_keys,
)

_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")  # the first is exact
# The heads that pretraining leaves in a checkpoint, and buffers that older versions saved.
_UNUSED = (
    *("pooler.", "cls.", "lm_head.", "roberta.pooler."),
    *(
        f"{owner}embeddings.{buffer}"
        for owner in ("", "bert.", "roberta.")
        for buffer in ("position_ids", "token_type_ids")
    ),
)


@dataclass(frozen=True, kw_only=True)
class BertBlock(Block):
    """A norm after each residual sum."""

    self_attn: EncoderAttention
    attention_norm: LayerNorm
    mlp: GeluMLP
    output_norm: LayerNorm

    def mix(self, x: Array, batch: Batch, state: State) -> tuple[Array, State]:
        x, state = self.self_attn(x, batch, state, residual=x)
        return self.attention_norm(x), state

    def feed_forward(self, x: Array, batch: Batch) -> Array:
        return self.output_norm(self.mlp(x, batch, residual=x))


def parse(config: Settings, *, counts_from_pad: bool = False) -> ModelConfig:
    """With `counts_from_pad`, as in RoBERTa, a text's positions start after `pad_token_id`."""
    refuse_keys(config, {"is_decoder": "a decoder", "add_cross_attention": "cross-attention"})
    if (kind := config.text("position_embedding_type", "absolute")) != "absolute":
        raise config.unsupported(f"positions of the type {kind!r}", "It runs absolute ones.")
    if (activation := config.text("hidden_act")) not in _GELUS:
        raise config.unsupported(f"the activation {activation!r} (hidden_act)", "It runs gelu.")
    hidden_size = config.count("hidden_size", most=MAX_WIDTH)
    heads = config.count("num_attention_heads", most=MAX_COUNT)
    if hidden_size % heads:
        raise config.invalid("num_attention_heads", f"a divisor of hidden_size ({hidden_size})")
    norm = LayerNorm(eps=config.positive("layer_norm_eps"))
    block = BertBlock(
        self_attn=EncoderAttention(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=hidden_size // heads,
            scale=(hidden_size // heads) ** -0.5,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        ),
        attention_norm=norm,
        mlp=GeluMLP(
            intermediate_size=config.count("intermediate_size", most=MAX_WIDTH),
            exact=activation == _GELUS[0],
        ),
        output_norm=norm,
    )
    positions = config.count("max_position_embeddings", most=MAX_WIDTH)
    first = config.count("pad_token_id", least=0, most=positions - 2) + 1 if counts_from_pad else 0
    inputs = EncoderInputs(
        num_positions=positions,
        first_position=first,
        num_token_types=config.count("type_vocab_size", most=MAX_COUNT),
        norm=norm,
    )
    model = read_model(config, [block] * read_num_layers(config), NoNorm())
    return replace(
        model, encoder_inputs=inputs, max_length=positions - first, skipped_prefixes=_UNUSED
    )


def _spelling(owner: str) -> Spelling:
    return (
        (".self_attn.q_proj.", ".attention.self.query."),
        (".self_attn.k_proj.", ".attention.self.key."),
        (".self_attn.v_proj.", ".attention.self.value."),
        (".mlp.up_proj.", ".intermediate.dense."),
        # These two come first, so that they are the last to be tried on a stored name.
        (".mlp.down_proj.", ".output.dense."),
        (".output_norm.", ".output.LayerNorm."),
        (".self_attn.o_proj.", ".attention.output.dense."),
        (".attention_norm.", ".attention.output.LayerNorm."),
        ("^model.layers.", f"^{owner}encoder.layer."),
        ("^model.embed_tokens.", f"^{owner}embeddings.word_embeddings."),
        ("^model.inputs.positions.", f"^{owner}embeddings.position_embeddings.weight."),
        ("^model.inputs.token_types.", f"^{owner}embeddings.token_type_embeddings.weight."),
        ("^model.inputs.input_norm.", f"^{owner}embeddings.LayerNorm."),
    )


_CLASSIFIER = (
    ("^classifier.dense.", "^bert.pooler.dense."),
    ("^classifier.out_proj.weight.", "^classifier.weight."),
    ("^classifier.out_proj.bias.", "^classifier.bias."),
)
_FROM_TENSORFLOW = (("_norm.weight.", "_norm.gamma."), ("_norm.bias.", "_norm.beta."))
_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_ROBERTA = Family(
    architecture="RobertaModel",
    parse=partial(parse, counts_from_pad=True),
    defaults=_DEFAULTS | {"pad_token_id": 1, "vocab_size": 50265},
    names=Names((_spelling(""), _spelling("roberta."))),
)

FAMILIES = {
    "bert": Family(
        architecture="BertModel",
        parse=parse,
        defaults=_DEFAULTS,
        names=Names((_spelling("") + _CLASSIFIER, _spelling("bert."), _FROM_TENSORFLOW)),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(
        _ROBERTA, architecture="XLMRobertaModel", defaults=_DEFAULTS | {"pad_token_id": 1}
    ),
}
