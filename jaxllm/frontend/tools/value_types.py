"""Gives a value that a model writes as plain text the type that its tool's schema names."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self

from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.reader import Malformed, Reading, expect

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}


class Place:
    """A place in a tool's arguments, with every schema that a value there may follow."""

    def __init__(self, parameters: Any, schemas: Iterable[Any]) -> None:
        self._parameters = parameters
        self._schemas: list[Mapping[str, Any]] = []
        pending, seen = list(schemas), set()
        for schema in pending:
            if not isinstance(schema, Mapping) or id(schema) in seen:  # references may loop
                continue
            seen.add(id(schema))
            self._schemas.append(schema)
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _listed(schema, keyword)
            if isinstance(reference := schema.get("$ref"), str):
                pending.append(_at(parameters, reference.split("/")[1:]))

    @classmethod
    def of_arguments(cls, calls: Calls, name: str) -> Self:
        parameters = calls.tools[name].parameters if name in calls.tools else None
        return cls(parameters, [parameters])

    def under(self, key: str) -> "Place":
        schemas = (
            _at(each, ["properties", key]) or each.get("additionalProperties")
            for each in self._schemas
        )
        return Place(self._parameters, schemas)

    def items(self) -> "Place":
        return Place(self._parameters, (each.get("items") for each in self._schemas))

    def types(self) -> set[str]:
        """Return the types that the schemas name, which are none for an unknown place."""
        types: set[str] = set()
        for schema in self._schemas:
            kinds = [schema.get("type"), *_listed(schema, "type")]
            types.update(kind for kind in kinds if isinstance(kind, str))
            types.update(map(_type_of, _listed(schema, "enum")))
            if "const" in schema:
                types.add(_type_of(schema["const"]))
            if schema.get("nullable") is True:  # OpenAPI's way, which transformers writes too
                types.add("null")
        return types


def write_text(
    calls: Calls, types: set[str], ends: tuple[str, ...], nulls: tuple[str, ...] = ()
) -> Reading[str]:
    """Write the text before one of `ends` as a value. Returns that end, unread.

    A string is streamed. Any other value waits for its end, as it may turn out to be no JSON.
    `nulls` are the words that are no string where null is allowed.
    """
    reader = calls.reader
    is_null = "null" in types and (yield from reader.sees(a + b for a in nulls for b in ends))
    if types <= {"string", "null"} and not is_null:
        calls.arguments('"')
        end = yield from reader.until(ends, lambda text: calls.arguments(quoted(text)[1:-1]))
        expect(end)
        calls.arguments('"')
        return end
    start = reader.mark()
    if not (end := (yield from reader.until(ends, None))):
        calls.arguments(reader.since(start))
        raise Malformed
    calls.arguments(typed(reader.since(start), types))
    return end


def typed(text: str, types: set[str]) -> str:
    """Return the text if it is JSON that the schema wants, and else quote it as a string."""
    bare = _PYTHONS_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = _type_of(json.loads(bare, parse_constant=_refuse))
        fits = kind in types or (kind == "integer" and "number" in types)
        if "string" not in types or (fits and kind != "string"):
            return bare
    return quoted(text)


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _at(document: Any, path: list[str]) -> Any:
    for step in path:
        document = document.get(step) if isinstance(document, Mapping) else None
    return document


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "string")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
