"""Parses and checks vLLM's `speculative_config`."""

import reprlib
from typing import Any, Literal, NamedTuple

from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Speculation

MAX_SPECULATIVE_TOKENS = 32
MAX_LOOKUP = 64
DEFAULT_LOOKUP = 5

type Method = Literal["ngram", "draft_model", "eagle3", "mtp"]

_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'
_SPLIT = "draft_tensor_parallel_size"
_SYNTHETIC = ("rejection_sample_method", "synthetic_acceptance_length")
_KEYS: dict[Method, tuple[str, ...]] = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "quantization", _SPLIT),
    "eagle3": ("revision", _SPLIT, *_SYNTHETIC),
    "mtp": (_SPLIT, *_SYNTHETIC),
}
# These tune parts of vLLM that jaxllm lacks.
_IDLE_KEYS = ("attention_backend", "moe_backend", "disable_padded_drafter_batch", "enforce_eager")


class SpeculativeOptions(NamedTuple):
    method: Method | None  # None if the config of the model that is named decides
    speculation: Speculation
    draft: dict[str, Any] | None = None  # the engine options that name a draft model or a head
    idle_keys: tuple[str, ...] = ()  # those that were given, and have no effect


def parse(given: dict[str, Any], tensor_size: int, stages: int) -> SpeculativeOptions:
    values = {key: value for key, value in given.items() if value is not None}
    model = values.pop("model", None)
    named = _method(values.pop("method", None), model)
    method = named or "draft_model"
    num_tokens = _count(values, "num_speculative_tokens", MAX_SPECULATIVE_TOKENS)
    idle = tuple(key for key in _IDLE_KEYS if values.pop(key, None) is not None)
    if values.get(_SYNTHETIC[0]) == "standard":
        del values[_SYNTHETIC[0]]
    if unknown := values.keys() - {"num_speculative_tokens", *_KEYS[method]}:
        others = ", ".join(_KEYS[method])
        raise _error(f"{method} may also have {others}, but not {min(unknown)[:100]!r}")
    if method == "ngram":
        either = values.get("prompt_lookup_max", values.get("prompt_lookup_min", DEFAULT_LOOKUP))
        values = dict.fromkeys(_KEYS[method], either) | values
        longest = _count(values, "prompt_lookup_max", MAX_LOOKUP)
        lookup = (_count(values, "prompt_lookup_min", longest), longest)
        return SpeculativeOptions(method, Speculation(num_tokens, lookup), None, idle)
    if (split := values.get(_SPLIT, tensor_size)) != tensor_size:
        if method == "draft_model" or split != 1:
            raise _error(f"the draft model is split as the main one is: drop {_SPLIT}")
        idle += (_SPLIT,)  # a head is small, and reads the model's own shards
    if stages > 1:
        raise _error("a draft model or head cannot run in a pipeline. Use ngram, or only one stage")
    speculation = Speculation(num_tokens, forced=_forced_rates(values, num_tokens))
    draft = {key: values.get(key) for key in ("revision", "quantization")} | {"model": model}
    return SpeculativeOptions(named, speculation, None if method == "mtp" else draft, idle)


def _method(given: Any, model: Any) -> Method | None:
    looks_up = model in ("ngram", "[ngram]")
    if given is None and model:
        return "ngram" if looks_up else None
    if isinstance(given, str) and given.endswith("_mtp"):  # vLLM's older names, one for each family
        given = "mtp"
    method = next((each for each in _KEYS if each == given), None)
    if method is None:
        raise _error(f"its method must be one of {', '.join(_KEYS)}, not {reprlib.repr(given)}")
    if method in ("ngram", "mtp"):
        if model is not None and not (looks_up and method == "ngram"):
            raise _error(f"{method} takes no model")
    elif model is None or looks_up:
        raise _error(f"{method} needs a model")
    return method


def _forced_rates(values: dict[str, Any], count: int) -> tuple[float, ...] | None:
    """Return the chance of each draft token under synthetic acceptance, which varies the least."""
    method: Any = values.get(_SYNTHETIC[0])
    length: Any = values.get(_SYNTHETIC[1])
    if method is None and length is None:
        return None
    if method != "synthetic" or type(length) not in (int, float) or not 1 <= length <= count + 1:
        raise _error(
            f"{_SYNTHETIC[0]} must be standard, or else synthetic with a {_SYNTHETIC[1]} from 1 "
            f"to {count + 1}"
        )
    return tuple(min(1.0, max(0.0, length - 1 - place)) for place in range(count))


def _count(values: dict[str, Any], key: str, most: int) -> int:
    if type(value := values.get(key)) is not int or not 1 <= value <= most:
        raise _error(f"{key} must be from 1 to {most}, not {reprlib.repr(value)}")
    return value


def _error(problem: str) -> ConfigError:
    return ConfigError(f"In speculative_config (--speculative-config), {problem}. Try {_EXAMPLE}.")
