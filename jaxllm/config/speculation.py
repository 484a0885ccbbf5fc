"""Parses and checks vLLM's `speculative_config`."""

import reprlib
from typing import Any, NamedTuple

from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Speculation

MAX_SPECULATIVE_TOKENS = 32
MAX_LOOKUP = 64
DEFAULT_LOOKUP = 5

_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'
_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "quantization", "draft_tensor_parallel_size"),
}


class SpeculativeOptions(NamedTuple):
    speculation: Speculation
    draft: dict[str, Any] | None  # the engine options that name the draft model


def parse(given: dict[str, Any], tensor_size: int, stages: int) -> SpeculativeOptions:
    values = {key: value for key, value in given.items() if value is not None}
    model = values.pop("model", None)
    looks_up = model in (None, "ngram", "[ngram]")
    method = values.pop("method", "ngram" if model and looks_up else model and "draft_model")
    if not isinstance(method, str) or method not in _KEYS:
        raise _error(f"its method must be ngram or draft_model, not {reprlib.repr(method)}")
    if looks_up != (method == "ngram"):
        raise _error("draft_model needs a model" if looks_up else "ngram takes no model")
    num_tokens = _count(values, "num_speculative_tokens", MAX_SPECULATIVE_TOKENS)
    if unknown := values.keys() - {"num_speculative_tokens", *_KEYS[method]}:
        others = ", ".join(_KEYS[method])
        raise _error(f"{method} may also have {others}, but not {min(unknown)[:100]!r}")
    if looks_up:
        either = values.get("prompt_lookup_max", values.get("prompt_lookup_min", DEFAULT_LOOKUP))
        values = dict.fromkeys(_KEYS[method], either) | values
        longest = _count(values, "prompt_lookup_max", MAX_LOOKUP)
        lookup = (_count(values, "prompt_lookup_min", longest), longest)
        return SpeculativeOptions(Speculation(num_tokens, lookup), None)
    if values.get("draft_tensor_parallel_size", tensor_size) != tensor_size:
        raise _error("the draft model is split as the main one is: drop draft_tensor_parallel_size")
    if stages > 1:
        raise _error("a draft model cannot run in a pipeline. Use ngram, or only one stage")
    draft = {key: values.get(key) for key in ("revision", "quantization")}
    return SpeculativeOptions(Speculation(num_tokens), draft | {"model": model})


def _count(values: dict[str, Any], key: str, most: int) -> int:
    if type(value := values.get(key)) is not int or not 1 <= value <= most:
        raise _error(f"{key} must be from 1 to {most}, not {reprlib.repr(value)}")
    return value


def _error(problem: str) -> ConfigError:
    return ConfigError(f"In speculative_config (--speculative-config), {problem}. Try {_EXAMPLE}.")
