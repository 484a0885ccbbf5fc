"""Reads the arguments of `LLM.embed`, `classify` and `score`, in vLLM's forms."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxllm.frontend.pooling.texts import Tokenization
from jaxllm.frontend.prompt import Prompt, split_prompt
from jaxllm.types.errors import RequestError

_KEYS = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("truncation", "max_length"),  # as transformers has them
)


def text_or_prompt(prompt: Any) -> str | Prompt:
    text, token_ids = split_prompt(prompt)
    extras = prompt if isinstance(prompt, Mapping) else {}
    if extras.get("multi_modal_data") or extras.get("mm_processor_kwargs"):
        raise RequestError("Only text is embedded and classified. Leave out multi_modal_data.")
    if token_ids is not None:
        return Prompt(token_ids, text, cache_salt=extras.get("cache_salt"))
    if extras.get("cache_salt") is not None:
        raise RequestError("Here cache_salt goes only with prompt_token_ids. Tokenize the text.")
    return text or ""


def tokenization(given: Any, **more: Any) -> Tokenization:
    """Return the settings of `tokenization_kwargs`."""
    if not isinstance(given, Mapping | None):
        raise RequestError(f"tokenization_kwargs must be a dict; got {reprlib.repr(given)}.")
    settings = {key: value for key, value in (given or {}).items() if value is not None}
    for key in settings.keys() - _KEYS:
        raise RequestError(f"tokenization_kwargs has {key!r}. Its keys are: {', '.join(_KEYS)}.")
    length, truncation = settings.pop("max_length", None), settings.pop("truncation", False)
    if truncation not in (True, False, "longest_first") or (length and not truncation):
        raise RequestError("In tokenization_kwargs, truncation must be True to cut at max_length.")
    if truncation:
        settings.setdefault("truncate_prompt_tokens", -1 if length is None else length)
    return Tokenization(**settings, **more)
