"""--reasoning-config: how a model opens its reasoning, and how a budget ends it."""

from typing import Any, NamedTuple

from jaxllm.types.errors import ConfigError

_KEYS = ("reasoning_start_str", "reasoning_end_str")


class ReasoningMarkers(NamedTuple):
    opener: str
    ending: str  # what is written when the budget is spent
    closer: str | None = None  # how the model ends by itself; by default the ending's last token


def markers_of(config: dict[str, Any] | None) -> ReasoningMarkers | None:
    if not config:
        return None
    if config.keys() != {*_KEYS} or not all(type(each) is str and each for each in config.values()):
        raise ConfigError(
            "reasoning_config (--reasoning-config) must have two strings, such as "
            '{"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}.'
        )
    return ReasoningMarkers(config[_KEYS[0]], config[_KEYS[1]])
