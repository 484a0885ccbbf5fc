"""Checks of one value in a request. Each returns a plain Python value, or names the field."""

import reprlib
import sys
from typing import Any

from jaxllm.types.errors import RequestError


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    plain = value if type(value) is int else _plain_number(value, int)
    if plain is not None and low <= plain and (high is None or plain <= high):
        return int(plain)
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise RequestError(f"{name} must be an integer {bounds}; got {reprlib.repr(value)}.")


def number(name: str, value: Any, low: float, high: float) -> float:
    plain = value if type(value) is float else _plain_number(value, int, float)
    if plain is not None and low <= plain <= high:  # a NaN is in no range
        return float(max(-sys.float_info.max, min(plain, sys.float_info.max)))
    raise RequestError(
        f"{name} must be a number from {low:g} to {high:g}; got {reprlib.repr(value)}."
    )


def switch(name: str, value: Any) -> bool:
    plain = _plain(value)
    if isinstance(plain, int) and plain in (0, 1):
        return bool(plain)
    raise RequestError(f"{name} must be True or False; got {reprlib.repr(value)}.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string; got {reprlib.repr(value)}.")
    try:
        return value.encode().decode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate, "
            f"{value[error.start]!a}. Decode the text with its real encoding."
        ) from None


def int_if_whole(value: Any) -> Any:
    """Convert a float such as 20.0, as tools write in files, to an int if no digits are lost."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _plain(value: Any) -> Any:
    """Return the Python value of a NumPy or JAX scalar, and anything else unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _plain_number(value: Any, *kinds: type) -> Any:
    """Return the Python value of a scalar of one of these kinds, or else None. A bool is none."""
    plain = _plain(value)
    return plain if isinstance(plain, kinds) and not isinstance(plain, bool) else None
