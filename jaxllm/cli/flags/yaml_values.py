"""YAML's values as JSON data, without the readings of YAML 1.1 that surprise.

PyYAML takes `0100` for 64, `1:30` for 90 and `1e6` for text. Here a number is decimal, and whatever
is not a number, a boolean or null is text.
"""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import yaml

from jaxllm.cli.parser import UsageError

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_BOOLEANS = yaml.SafeLoader.bool_values  # true, yes, on, and their opposites

# For each tag, the unquoted text that has it and how that is read.
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": ("~|null|Null|NULL|", lambda text: None),
    "bool": (f"(?i:{'|'.join(_BOOLEANS)})", lambda text: _BOOLEANS[text.lower()]),
    "int": (f"[-+]?{_DIGITS}", int),
    "float": (rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", float),
    "merge": ("<<", str),
    "str": ("(?s:.*)", str),
}


class Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(rf"(?:{form})\Z")) for tag, (form, _) in _SCALARS.items()]
    }


def is_null(node: yaml.Node) -> bool:
    return node.tag == _TAG + "null"


def as_typed(node: yaml.Node) -> str:
    """Return a scalar's text. Like `data`, it raises ValueError for what is not plain data."""
    if not isinstance(node, yaml.ScalarNode) or node.tag.removeprefix(_TAG) not in _SCALARS:
        raise ValueError(node.tag)
    return str(node.value)


def data(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [data(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node)
    text = as_typed(node)
    _, read = _SCALARS[node.tag.removeprefix(_TAG)]
    return read(text)


def _mapping(node: yaml.MappingNode) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, entry in node.value:
        name, value = as_typed(key), data(entry)
        if key.tag == _TAG + "merge":
            for other in value if isinstance(value, list) else [value]:
                merged = other | merged  # in YAML, the first that has a key decides
        elif name in own:
            raise UsageError(f"the key {name!r} is there twice. Keep one.")
        else:
            own[name] = value
    return merged | own
