"""Parses tool calls whose arguments stand between tags, and writes those as JSON.

A string has no quotes there, so only the tool's schema tells the text "1" from the number.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.reader import SPACE, Malformed, Reading, expect

OPENER, CLOSER = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
INNER_MARKERS = (_KEY, _KEY_END, _VALUE, _VALUE_END)

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}


def keys_and_values(calls: Calls) -> Reading[None]:
    """Parse `name<arg_key>key</arg_key><arg_value>value</arg_value>...`, as GLM writes it."""
    reader = calls.reader
    yield from reader.stream(SPACE)
    name = yield from reader.word(NAME_CHARACTERS)
    yield from reader.stream(SPACE)
    expect((yield from reader.sees((_KEY, CLOSER))))
    calls.begin(name)
    calls.arguments("{")
    parameters = (calls.tools[name].parameters if name in calls.tools else None) or {}
    separator = ""
    while (yield from reader.take_after_space(_KEY)):
        start = reader.mark()
        yield from reader.until(calls.markers, None)
        key = reader.since(start).strip()
        expect((yield from reader.take(_KEY_END)))
        expect((yield from reader.take_after_space(_VALUE)))
        calls.arguments(f"{separator}{_quoted(key)}: ")
        yield from _value(calls, _types_of(key, parameters))
        separator = ", "
    # A stop string may have taken the closer, but at the limit of tokens more might have come.
    has_stopped = not (yield from reader.peek()) and not reader.hit_limit
    if not has_stopped and not (yield from reader.sees((CLOSER,))):
        reader.take_cut_off((_KEY, CLOSER))
        raise Malformed
    calls.arguments("}")
    calls.end()


def _value(calls: Calls, types: set[str]) -> Reading[None]:
    """Stream a string. Any other value waits for its end, as it may turn out to be no JSON."""
    reader = calls.reader
    is_null = "null" in types and (yield from reader.sees(("null" + _VALUE_END,)))
    if types <= {"string", "null"} and not is_null:
        calls.arguments('"')
        end = yield from reader.until((_VALUE_END,), lambda s: calls.arguments(_quoted(s)[1:-1]))
        expect(end)
        written = '"'
    else:
        start = reader.mark()
        if not (yield from reader.until((_VALUE_END,), None)):
            calls.arguments(reader.since(start))
            raise Malformed
        written = _typed(reader.since(start), types)
    yield from reader.take(_VALUE_END)
    calls.arguments(written)


def _typed(text: str, types: set[str]) -> str:
    """Return the text if it is JSON that the schema wants, and else quote it as a string."""
    bare = _PYTHONS_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = _type_of(json.loads(bare, parse_constant=_refuse))
        fits = kind in types or (kind == "integer" and "number" in types)
        if "string" not in types or (fits and kind != "string"):
            return bare
    return _quoted(text)


def _types_of(key: str, parameters: Mapping[str, Any]) -> set[str]:
    """Return the types that a parameter's schema names, which are none for an unknown one."""
    types: set[str] = set()
    schemas, followed = [_at(parameters, ["properties", key])], set()
    for schema in schemas:
        if not isinstance(schema, Mapping):
            continue
        kinds = [schema.get("type"), *_listed(schema, "type")]
        types.update(kind for kind in kinds if isinstance(kind, str))
        types.update(map(_type_of, _listed(schema, "enum")))
        if "const" in schema:
            types.add(_type_of(schema["const"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += _listed(schema, keyword)
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            schemas.append(_at(parameters, reference.split("/")[1:]))
    return types


def _at(document: Any, path: list[str]) -> Any:
    for step in path:
        document = document.get(step) if isinstance(document, Mapping) else None
    return document


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "string")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
