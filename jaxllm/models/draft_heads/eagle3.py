"""Reads an EAGLE-3 head's config.json, from its authors, SpecForge, ModelOpt or speculators."""

from dataclasses import replace

from jaxllm.config.draft_head import Eagle3Config
from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like
from jaxllm.models.family import MAX_WIDTH, read_attention, read_mlp, read_windows, refuse_keys
from jaxllm.models.rope import MAX_MODEL_LEN
from jaxllm.types.errors import ConfigError
from jaxllm.types.window import AttentionWindow

_TAPS = "eagle_aux_hidden_state_layer_ids"
_REFUSED = {
    "quantization_config": "a quantized head",
    "kv_lora_rank": "a head with latent attention",
    "parallel_drafting": "a head that drafts its tokens in parallel",
    "use_qk_norm": "a head with norms on queries and keys",
}


def is_eagle3(config: Settings) -> bool:
    names = [*config.names("architectures"), str(config.get("speculators_model_type"))]
    is_named = any("eagle3" in name.lower() for name in names)
    is_other = config.get("speculators_model_type", "eagle3") != "eagle3"
    return not is_other and (is_named or config.get("draft_vocab_size") is not None)


def parse_eagle3(config: Settings, target: ModelConfig, max_model_len: int) -> Eagle3Config:
    """Return the head for this target. It runs at the target's length, whatever its own is."""
    if (kind := config.text("speculators_model_type", "eagle3")) != "eagle3":
        raise config.unsupported(f"a speculator of the type {kind!r}", "Use an EAGLE-3 head.")
    # speculators nests the block's keys, and ModelOpt the head's.
    config = config.section("transformer_layer_config").updated(_given(config))
    config = config.updated(_given(config.section("eagle_config")))
    defaults = {"model_type": "llama", "max_position_embeddings": 2048, "num_hidden_layers": 1}
    config = config.updated(defaults | config.values | {MAX_MODEL_LEN: max_model_len})
    refuse_keys(config, _REFUSED)
    if config.get("num_hidden_layers") != 1 or not config.flag("use_aux_hidden_state", True):
        what = "a head of several layers, or one that reads only the last hidden state"
        raise config.unsupported(what, "Use an EAGLE-3 head of one layer.")
    attention = read_attention(config, bias=config.flag("attention_bias"))
    [window] = read_windows(config, lambda _: False)
    if (kept := _kept_by(target)) and not (window and window.size < kept.size):
        window = kept
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    block = llama_like(config, [replace(attention, window=window)], mlp)
    width = config.count("target_hidden_size", block.hidden_size, most=MAX_WIDTH)
    if (block.vocab_size, width) != (target.vocab_size, target.hidden_size):
        raise ConfigError(
            f"{config.file} is of a head for a model with a vocabulary of {block.vocab_size} and "
            f"a width of {width}, but this one has {target.vocab_size} and {target.hidden_size}. "
            "Use the head that was trained for this model."
        )
    rows = config.count("draft_vocab_size", block.vocab_size, most=block.vocab_size)
    return Eagle3Config(
        model_type="eagle3",
        vocab_size=block.vocab_size,
        hidden_size=block.hidden_size,
        layers=block.layers,
        norm=block.norm,
        max_length=target.max_length,
        logit_scale=config.positive("logit_scale", 1),
        taps=_taps(config, target.num_layers),
        target_hidden_size=width,
        own_embedding=width != block.hidden_size,
        draft_vocab_size=rows,
        maps_vocabulary=rows < block.vocab_size,
        norm_output=config.flag("norm_output"),
        norm_before_fc=config.flag("norm_before_fc"),
        norm_each_tap=config.flag("fc_norm"),
        norm_before_residual=config.flag("norm_before_residual"),
    )


def _given(config: Settings) -> dict[str, object]:
    return {key: value for key, value in config.values.items() if value is not None}


def _kept_by(target: ModelConfig) -> AttentionWindow | None:
    """Return what a head can see if all the target's layers are local, as it has their pages.

    It runs one position behind them.
    """
    first, *others = (target.layers[index].window for index in target.paged_layers)
    if first is None or not all(others):
        return None
    return first if first.chunked else AttentionWindow(max(1, first.size - 1))


def _taps(config: Settings, count: int) -> tuple[int, ...]:
    """Return the layers whose inputs it reads, in the order of the layers, as vLLM does."""
    taps = sorted(config.integers(_TAPS) or (2, count // 2, count - 3))
    if not 0 <= taps[0] <= taps[-1] < count:
        raise config.invalid(_TAPS, f"a list of the model's layers, from 0 to {count - 1}")
    return tuple(taps)
