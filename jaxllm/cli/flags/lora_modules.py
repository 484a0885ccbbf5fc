"""Parses the values of --lora-modules, in vLLM's forms."""

import json
from argparse import ArgumentTypeError
from typing import Any

from jaxllm.server.options import LoraModule
from jaxllm.types.errors import RequestError
from jaxllm.types.lora import checked_name, checked_source

JSON_FORM = '{"name": "NAME", "path": "PATH"}'

# The last is vLLM's hint about the layout of expert weights, which the weights show themselves.
_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")


def parse(word: str) -> list[LoraModule]:
    if word in ("", "None"):  # what a script's unset variable gives
        return []
    if word.lstrip().startswith(("{", "[")):
        try:
            given = json.loads(word)
        except (ValueError, RecursionError) as error:
            raise ArgumentTypeError(
                f"{word!r} is not JSON ({error}). Quote it whole, as in '{JSON_FORM}'"
            ) from None
        return [_module(each, word) for each in (given if isinstance(given, list) else [given])]
    name, equals, path = word.partition("=")
    if not equals:
        raise ArgumentTypeError(
            f"{word!r} is not NAME=PATH. Give the adapter a name or, if this is the model, "
            "put it before the flags"
        )
    return [_module({"name": name, "path": path}, word)]


def _module(given: Any, word: str) -> LoraModule:
    if not isinstance(given, dict) or not {"name", "path"} <= given.keys() <= set(_KEYS):
        raise ArgumentTypeError(
            f"{word!r} must be like {JSON_FORM}, and may also have a base_model_name"
        )
    base = given.get("base_model_name")
    try:
        return LoraModule(
            checked_name("name", given["name"]),
            checked_source("path", given["path"]),
            checked_source("base_model_name", base) if base else None,
        )
    except RequestError as error:
        raise ArgumentTypeError(f"in {word!r}, {error}") from None
