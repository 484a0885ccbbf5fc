"""Changes to config.json: those of `hf_overrides`, and keys that the file itself gives again."""

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.settings import Settings
from jaxllm.models import pooling
from jaxllm.models.families import parse_model_config, text_settings
from jaxllm.progress import log, muted
from jaxllm.types.errors import ConfigError

_OUTER_ONLY = ("architectures", "model_type")
_SCALING = ("rope_scaling", "rope_parameters")


def overridden(config: Settings, overrides: dict[str, Any]) -> Settings:
    """Return the config with the overrides, and warn of each that changes nothing."""
    if not overrides:
        return config
    config = replace(config, file=Path(f"{config.file} with --hf-overrides"))
    if meaning := _meaning(config, overrides):
        for key, others in _each_left_out(overrides):
            if _meaning(config, others) == meaning:
                log.warning("hf_overrides has no effect with %r: the model is the same.", key)
    return _applied(config, overrides)


def refuse_conflicting_keys(config: Settings, overrides: dict[str, Any]) -> None:
    """Refuse a file that gives a key twice, with different effects.

    JSON keeps a key's last value, so one that was pasted in above the old one would be lost.
    """
    repeated: list[str] = []

    def keeping_first(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        repeated.extend(key for key, value in pairs if value != last[key])
        return dict(reversed(pairs))

    by_first = Settings.read(config.file, keeping_first)
    if repeated and _meaning(by_first, overrides) != _meaning(config, overrides):
        raise ConfigError(
            f"{config.file} gives {reprlib.repr(repeated)[1:-1]} twice, with different values. "
            "Delete the one that is wrong, or set the key with --hf-overrides."
        )


def _meaning(config: Settings, overrides: dict[str, Any]) -> object:
    try:
        config = _applied(config, overrides)
        with muted(log.name, lambda _: True):  # only the config that runs gets warnings
            models = [parse_model_config(config, length) for length in (None, INT32_MAX)]
            head = pooling.task_of_architecture(config), [*map(config.get, pooling.KEYS)]
            return models, head, text_settings(config).get("eos_token_id")
    except ConfigError:
        return None


def _each_left_out(overrides: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in overrides.items():
        if key == "text_config" and isinstance(value, dict):
            for inner in value:
                yield f"{key}.{inner}", overrides | {key: _without(value, inner)}
        else:
            yield key, _without(overrides, key)


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != key}


def _applied(config: Settings, overrides: dict[str, Any]) -> Settings:
    """Apply overrides. A key at the top of a multimodal config also goes to its `text_config`."""
    if config.get("text_config"):
        plain = {
            key: value
            for key, value in overrides.items()
            if key not in _OUTER_ONLY and not key.endswith("_config")
        }
        config = _merged(config, {"text_config": plain})
    return _merged(config, overrides)


def _merged(config: Settings, changes: dict[str, Any]) -> Settings:
    """Merge nested configs, and replace other objects, as two kinds of RoPE must not mix."""
    values = dict(changes)
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict) and config.get(key):
            values[key] = _merged(config.section(key), value).values
    # Each of these has two spellings, and the file's must not outrank the one given.
    for one, other in (("dtype", "torch_dtype"), ("num_experts", "num_local_experts")):
        if one in changes or other in changes:
            values = {one: None, other: None} | values
    if changes.keys() & {"rope_theta", *_SCALING}:
        values = _plain_rope(config, keeps_scaling=changes.keys().isdisjoint(_SCALING)) | values
    return config.updated(values)


def _plain_rope(config: Settings, *, keeps_scaling: bool) -> dict[str, Any]:
    """Return the file's RoPE settings, spelled so that base and scaling can change apart."""
    older, newer = (config.section(key) for key in _SCALING)
    sliding = newer.section("sliding_attention").values
    if sliding or newer.get("full_attention"):  # Gemma 3, whose local layers keep their own
        newer = newer.section("full_attention")
    scaling = dict(older.values or newer.values)
    base = scaling.pop("rope_theta", None) or config.get("rope_theta", newer.get("rope_theta"))
    return {
        "rope_theta": base,
        **{key: newer.get(key) for key in ["partial_rotary_factor"] if newer.get(key)},
        "rope_scaling": scaling if keeps_scaling else None,
        "rope_parameters": {"sliding_attention": sliding} if sliding else None,
    }
