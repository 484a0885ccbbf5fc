"""Declares the fields of a dataclass of options, and checks their values."""

import json
import numbers
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

from jaxllm.types.errors import ConfigError

INT32_MAX = 2**31 - 1
_COUNT = range(1, INT32_MAX + 1)
_TYPE_NAMES = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "a dict that JSON can hold",
    list: "a list of strings",
    tuple: "a list",
}


def option(
    default: Any,
    help: str,
    *,
    short: str | None = None,
    span: range = _COUNT,
    also: int | None = None,
    secret: bool = False,
) -> Any:
    """Declare an option. `span` bounds it if it is an integer, except for the value `also`."""
    metadata = {"help": help, "short": short, "span": span, "also": also}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class OptionField:
    """One option, as a command line or a reference page needs it."""

    name: str
    type: type  # bool, int, float, str, dict, list or tuple; with a default of None, None too
    choices: tuple[str, ...] | None
    default: Any
    help: str
    short: str | None
    span: range
    also: int | None


def option_fields(options: type[Any]) -> list[OptionField]:
    described = []
    for each in fields(options):
        if not each.init:  # derived from the options
            continue
        hint: Any = each.type
        if get_origin(hint) in (Union, UnionType):
            hint = get_args(hint)[0]
        if isinstance(hint, TypeAliasType):
            hint = hint.__value__
        choices = get_args(hint) if get_origin(hint) is Literal else None
        kind = str if choices else get_origin(hint) or hint
        kind = tuple if kind is Sequence else kind
        described.append(
            OptionField(
                name=each.name, type=kind, choices=choices, default=each.default, **each.metadata
            )
        )
    return described


def check_fields(options: Any) -> None:
    """Check each value of a frozen dataclass against its declaration, and make it plain."""
    for described in option_fields(type(options)):
        value = _checked(described, getattr(options, described.name))
        object.__setattr__(options, described.name, value)


def with_flag(name: str) -> str:
    """Return an option's name for an error message, as `block_size (--block-size)`."""
    return f"{name} (--{name.replace('_', '-')})"


def _checked(option: OptionField, given: Any) -> Any:
    """Return the value as a plain Python object of the option's type, or raise."""
    if given is None and option.default is None:
        return None
    value = _plain(option, given)
    if option.choices and (type(value) is not str or value not in option.choices):
        wanted = "one of " + ", ".join(option.choices)
    elif type(value) is not option.type:
        wanted = _TYPE_NAMES[option.type]
    elif option.type is int and value not in option.span and value != option.also:
        wanted = f"from {option.span[0]} to {option.span[-1]}"
    elif isinstance(value, str) and (not value.strip() or "\0" in value):
        wanted = "text that is not blank and has no NUL character"
    else:
        return value
    raise ConfigError(f"{with_flag(option.name)} must be {wanted}, not {reprlib.repr(given)}.")


def _plain(option: OptionField, value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if option.type is int and isinstance(value, numbers.Integral):
        return int(value)
    if option.type is float and isinstance(value, numbers.Real):
        return float(value)
    if option.type is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if option.type is list:
        is_list = isinstance(value, list | tuple | set)
        return list(value) if is_list and all(type(each) is str for each in value) else None
    if option.type is tuple and isinstance(value, list):
        return tuple(value)
    if option.type is dict:
        try:  # a copy, which the caller's later changes do not reach
            return json.loads(json.dumps(value))
        except (TypeError, ValueError, RecursionError):
            return None
    return value
