"""How users hand over arrays: by name, in a mapping or in pairs."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.types.errors import RequestError

type NamedArrays = Mapping[str, Any] | Iterable[tuple[str, Any]]

_FORM = "Pass a flat mapping from tensor names to arrays, or (name, array) pairs."


def by_name(given: NamedArrays) -> dict[str, Any]:
    """Return the named arrays as a new dict. The arrays themselves are not checked."""
    pairs = given.items() if isinstance(given, Mapping) else given
    if not isinstance(pairs, Iterable):
        raise RequestError(f"Got a {type(given).__name__}. {_FORM}")
    arrays = {}
    for pair in pairs:
        match pair:
            case (str(name), _) if name in arrays:
                raise RequestError(f"{name!r} was given twice. Keep one.")
            case (str(name), array) if not isinstance(array, Mapping):
                arrays[name] = array
            case _:
                raise RequestError(f"Got {reprlib.repr(pair)}. {_FORM}")
    if not arrays:
        raise RequestError(f"No arrays were given. {_FORM}")
    return arrays
