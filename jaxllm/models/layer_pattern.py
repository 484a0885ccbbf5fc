"""What differs from layer to layer: how far it sees, its RoPE, and whether it has experts."""

from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.model import LayerConfig, QueryTemperature
from jaxllm.config.settings import Settings
from jaxllm.types.window import AttentionWindow

MAX_LAYERS = 1 << 12


def windowed_layers(config: Settings, *, qk_norm: bool = False) -> list[LayerConfig]:
    """Layers that see everything or a sliding window."""
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    local = _listed_as_local(config, count, "sliding_attention")
    # Some files have 0 for no window.
    slides = config.flag("use_sliding_window") and config.get("sliding_window") not in (None, 0)
    if slides and not local:
        first = config.count("max_window_layers", least=0, most=MAX_LAYERS)
        local = [index >= first for index in range(count)]
    span = (
        AttentionWindow(config.count("sliding_window", most=INT32_MAX))
        if slides and any(local)
        else None
    )
    return [
        LayerConfig(window=span if is_local else None, qk_norm="learned" if qk_norm else None)
        for is_local in local or [False] * count
    ]


def alternating_layers(config: Settings) -> list[LayerConfig]:
    """Gemma 3's layers: a few with a sliding window, then one that sees everything."""
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    period = config.count("sliding_window_pattern", most=INT32_MAX)
    local = _listed_as_local(config, count, "sliding_attention")
    span = AttentionWindow(config.count("sliding_window", most=INT32_MAX))
    return [
        LayerConfig(window=span if is_local else None, qk_norm="learned")
        for is_local in local or [(index + 1) % period != 0 for index in range(count)]
    ]


def chunked_layers(config: Settings) -> list[LayerConfig]:
    """Llama 4's layers: with RoPE and within a chunk, or without RoPE and over everything."""
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    # Despite the key's name, 1 marks a layer with RoPE.
    rotating = [bool(flag) for flag in config.integers("no_rope_layers")[:count]]
    if not rotating:
        interval = config.count("no_rope_layer_interval", most=INT32_MAX)
        rotating = [(index + 1) % interval != 0 for index in range(count)]
    if len(rotating) < count:
        raise config.invalid("no_rope_layers", f"a list of {count}, one for each layer")
    local = _listed_as_local(config, count, "chunked_attention") or rotating
    chunk = temperature = None
    if config.get("attention_chunk_size") is not None:
        chunk = AttentionWindow(config.count("attention_chunk_size", most=INT32_MAX), chunked=True)
    if config.get("attn_temperature_tuning"):  # the first files have 4 for true
        temperature = QueryTemperature(
            gain=config.positive("attn_scale"), period=config.count("floor_scale", most=INT32_MAX)
        )
    return [
        LayerConfig(
            window=chunk if is_local else None,
            rotates=rotates,
            qk_norm="unit" if rotates and config.flag("use_qk_norm") else None,
            temperature=None if rotates else temperature,
        )
        for rotates, is_local in zip(rotating, local, strict=True)
    ]


def sparse_layers(config: Settings, count: int, step_key: str | None) -> set[int]:
    if config.get("moe_layers") is not None:
        return set(config.integers("moe_layers")) & set(range(count))
    step = config.count(step_key, 1, most=INT32_MAX) if step_key else 1
    return set(range(step - 1, count, step)) - set(config.integers("mlp_only_layers"))


def _listed_as_local(config: Settings, count: int, local_kind: str) -> list[bool]:
    """Empty if the file has no list. A longer one remains where num_hidden_layers is overridden."""
    kinds = config.names("layer_types")[:count]
    if 0 < len(kinds) < count:
        raise config.invalid("layer_types", f"a list of {count}, one for each layer")
    for kind in kinds:
        if kind not in ("full_attention", local_kind):
            raise config.unsupported(
                f"layers of type {kind!r}", f"It runs full_attention and {local_kind}."
            )
    return [kind == local_kind for kind in kinds]
