"""Reads a JSON schema of any draft from 4 to 2020-12, and follows its references."""

import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

import msgspec

from jaxllm.frontend.grammars.json_schema import patterns
from jaxllm.frontend.grammars.json_schema.cases import (
    ANYTHING,
    EVERY_VALUE,
    NOTHING,
    Allowed,
    Array,
    Case,
    Condition,
    Constant,
    Count,
    Exact,
    Exclusion,
    Number,
    Object,
    Part,
    Patterned,
    Schema,
    Schemas,
    String,
    Unevaluated,
    Union,
    Unsupported,
)
from jaxllm.frontend.grammars.json_schema.formats import FORMATS
from jaxllm.types.errors import RequestError

type Written = dict[str, Any]

_TYPES = (*EVERY_VALUE, "integer")
_APPLICATORS = ("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
# Under these keywords are plain values, and under those, schemas by the user's own names.
_VALUES = {"const", "enum", "default", "examples"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_BASE = "https://schema.invalid/"  # urljoin resolves against only the schemes that it knows


def read(root: Written) -> Schema:
    reader = _Reader(root)
    schema = reader.schema(root)
    while reader.unread:
        written, empty = reader.unread.pop()
        empty.parts = reader.parts(written)
    return schema


class _References:
    def __init__(self, root: Written) -> None:
        self._bases: dict[int, str] = {}
        self._by_address: dict[str, Written] = {_BASE: root}
        self._index(root, _BASE)

    def target(self, written: Written, reference: str) -> Any:
        """Resolve a `$ref`. Its pointer is also tried undecoded, as generators write it so."""
        address, _, fragment = reference.partition("#")
        address = _joined(self._bases.get(id(written), _BASE), address)
        if address not in self._by_address:
            raise RequestError(
                f"its $ref {reprlib.repr(reference)} is not fetched. A $ref may only point within "
                "the schema, such as #/$defs/Name."
            )
        found = self._by_address.get(f"{address}#{fragment}")
        for pointer in (unquote(fragment), fragment):
            for start in (address, _BASE):  # a pasted-in $id often hides the document's $defs
                found = _at(self._by_address[start], pointer) if found is None else found
        if found is None:
            raise RequestError(f"its $ref {reprlib.repr(reference)} points to nothing.")
        return found

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for each in value:
                self._index(each, base)
        if not isinstance(value, dict):
            return
        anchors = [value.get("$anchor"), value.get("$dynamicAnchor")]
        if isinstance(name := value.get("$id", value.get("id")), str):
            address, _, anchor = name.partition("#")
            base = _joined(base, address)
            self._by_address.setdefault(base, value)
            anchors.append(anchor)
        for name in anchors:
            if isinstance(name, str) and name[:1].isalpha():
                self._by_address.setdefault(f"{base}#{name}", value)
        self._bases[id(value)] = base
        for keyword, inner in value.items():
            if keyword in _NAMED and isinstance(inner, dict):
                self._index(list(inner.values()), base)
            elif keyword not in _VALUES and isinstance(inner, dict | list):
                self._index(inner, base)

    @cached_property
    def has_several_documents(self) -> bool:
        return len(set(self._bases.values())) > 1


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:  # no URI, and so a name like any other
        return address


def _at(value: Any, pointer: str) -> Any:
    first, *steps = pointer.split("/")
    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", name):
            value = value[int(name)] if int(name) < len(value) else None
        else:
            value = value.get(name) if isinstance(value, dict) else None
    return None if first else value


class _Reader:
    def __init__(self, root: Written) -> None:
        self.unread: list[tuple[Written, Schema]] = []
        self._root = root
        self._schemas: dict[int, Schema] = {}

    @cached_property
    def _references(self) -> _References:
        return _References(self._root)

    def schema(self, written: Any) -> Schema:
        """Return the Schema for a JSON value. Its parts are read later, as they may refer to it."""
        if isinstance(written, bool) or written == {}:
            return NOTHING if written is False else ANYTHING
        if not isinstance(written, dict):
            raise RequestError(
                f"a schema must be an object or a boolean; got {reprlib.repr(written)}."
            )
        if (key := id(written)) in self._schemas:
            return self._schemas[key]
        if isinstance(written.get("$ref"), str) and written.keys() - _ANNOTATIONS == {"$ref"}:
            # The target itself, so that it is solved once however often it is used.
            self._schemas[key] = self.schema(self._references.target(written, written["$ref"]))
        else:
            self._schemas[key] = Schema()
            self.unread.append((written, self._schemas[key]))
        return self._schemas[key]

    def parts(self, written: Written) -> list[Part]:
        """Read a schema's parts in the order of its keywords, which orders the properties."""
        by_keyword = {name: self._applied(written, name) for name in _APPLICATORS}
        parts: list[Part | None] = [by_keyword.get(keyword) for keyword in written]
        place = list(written).index("properties") if "properties" in written else 0
        parts[place:place] = self._own(written)
        if written.get("enum") is not None:
            parts.append(_literals(_value(written, "enum", list)))
        if "const" in written:
            parts.append(_literals([written["const"]]))
        if negated := self._inner(written, "not"):
            parts.append(Exclusion("not", [negated]))
        found = [*filter(None, parts), *self._conditions(written)]
        properties = self._inner(written, "unevaluatedProperties")
        items = self._inner(written, "unevaluatedItems")
        return [Unevaluated(Schema(found), properties, items)] if properties or items else found

    def _inner(self, written: Written, keyword: str) -> Schema | None:
        return None if written.get(keyword) is None else self.schema(written[keyword])

    def _applied(self, written: Written, keyword: str) -> Part | None:
        if written.get(keyword) is None:
            return None
        if keyword.startswith("$"):
            if keyword != "$ref" and self._references.has_several_documents:
                raise RequestError(f"{keyword} cannot lead from one $id to another. Write $ref.")
            return self.schema(self._references.target(written, _value(written, keyword, str)))
        listed = _value(written, keyword, list)
        schemas = [self.schema(each) for each in listed]
        if keyword == "allOf":
            return Schema([*schemas])
        is_exclusive = keyword == "oneOf" and not _are_different_constants(listed)
        match written.get("discriminator"):
            case {"propertyName": str(tag)} | str(tag):
                return Union(schemas, is_exclusive, tag)
        return Union(schemas, is_exclusive)

    def _conditions(self, written: Written) -> Iterator[Condition]:
        if "if" in written and ("then" in written or "else" in written):
            test, then, otherwise = (
                self._inner(written, keyword) or ANYTHING for keyword in ("if", "then", "else")
            )
            yield Condition("if", test, then, otherwise)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in _value(written, keyword, dict, {}).items():
                test = Schema([Allowed({"object": [Object(required=(name,))]})])
                if isinstance(needs, list):
                    names = tuple(_value({keyword: needs}, keyword, list[str]))
                    then = Schema([Allowed({"object": [Object(required=names)]})])
                else:
                    then = self.schema(needs)
                yield Condition(keyword, test, then, ANYTHING)

    def _own(self, written: Written) -> list[Part]:
        """Read `type`, and the keywords that apply to one type each."""
        types = _value(written, "type", str | list[str | None], _TYPES)
        types = [types] if isinstance(types, str) else [each or "null" for each in types]
        if unknown := [each for each in types if each not in _TYPES]:
            raise RequestError(f"Invalid type: {unknown[0][:50]}. Use {', '.join(_TYPES)}.")
        unsupported: list[Part] = []
        cases = [EVERY_VALUE[each] for each in ("null", "boolean") if each in types]
        if "number" in types or "integer" in types:
            cases.append(_number(written, is_integer="number" not in types))
        for name, case in (("string", _string), ("array", self._array), ("object", self._object)):
            if name in types:
                keywords: list[str] = []
                cases.append(case(written, keywords))
                unsupported += [Unsupported(keyword, name) for keyword in keywords]
        if cases == list(EVERY_VALUE.values()):
            return unsupported
        return [Allowed({case.type: [case] for case in cases}), *unsupported]

    def _array(self, written: Written, unsupported: list[str]) -> Array:
        is_old_tuple = isinstance(written.get("items"), list)
        prefix = _value(written, "items" if is_old_tuple else "prefixItems", list, [])
        others = self._inner(written, "additionalItems" if is_old_tuple else "items")
        length = _count(written, "Items")
        if written.get("uniqueItems") and length.most > 1:
            unsupported.append("uniqueItems")
        if "contains" in written and _count({"minContains": 1} | written, "Contains") != Count():
            unsupported.append("contains")
        return Array(length, tuple((self.schema(each),) for each in prefix), _one(others))

    def _object(self, written: Written, unsupported: list[str]) -> Object:
        listed = _value(written, "properties", dict, {})
        required = _value(written, "required", list[str] | bool, [])
        required = [] if isinstance(required, bool) else required
        # Draft 3 marks the property itself, and so do tools that are written by hand.
        marked = [n for n, s in listed.items() if isinstance(s, dict) and s.get("required") is True]
        others = self._inner(written, "additionalProperties")
        case = Object(
            {name: (self.schema(each),) for name, each in listed.items()},
            tuple(dict.fromkeys([*required, *marked])),
            _one(others),
            names=_one(self._inner(written, "propertyNames")),
            count=_count(written, "Properties"),
        )
        if not (by_pattern := _value(written, "patternProperties", dict, {})):
            return case
        regexes = [patterns.translated(each) for each in by_pattern]
        if not all(is_exact for _, is_exact in regexes):
            unsupported.append("patternProperties")
        # A regex that is not exact may match a listed name that the pattern does not.
        schemas = {
            regex: self.schema(each) if is_exact or not listed else ANYTHING
            for (regex, is_exact), each in zip(regexes, by_pattern.values(), strict=True)
        }
        own = Patterned(tuple(listed), schemas, others or ANYTHING)
        return replace(case, others=(ANYTHING,) if others else (), patterned=(own,))


def _value(written: Written, keyword: str, kind: Any, default: Any = None) -> Any:
    """Read a keyword as `kind`. Serializers write null for unset, and 2.0 or "2" for 2."""
    if (value := written.get(keyword)) is None or type(value) is kind:
        return default if value is None else value
    if kind is dict and value == []:  # PHP's and Lua's empty object
        return {}
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f'its "{keyword}" of {reprlib.repr(value)} is wrong: {error}.') from None


def _one(schema: Schema | None) -> Schemas:
    return (schema,) if schema else ()


def _count(written: Written, noun: str) -> Count:
    least = _exact(_value(written, f"min{noun}", int | float, 0))
    most = _value(written, f"max{noun}", int | float)
    return Count(max(math.ceil(least), 0), math.inf if most is None else math.floor(_exact(most)))


def _exact(number: float) -> Exact:
    """Return the decimal number that was written, which the float only approximates."""
    if isinstance(number, int):
        return number
    if not math.isfinite(number):
        raise RequestError(f"{number} is no JSON number.")
    return Fraction(repr(number))


def _number(written: Written, *, is_integer: bool) -> Number:
    lows, highs = [Number.low], [Number.high]
    for bounds, keyword, inwards in ((lows, "minimum", 1), (highs, "maximum", -1)):
        exclusive = f"exclusive{keyword.title()}"
        is_flag = isinstance(written.get(exclusive), bool)  # as in draft 4
        if (bound := _value(written, keyword, int | float)) is not None:
            bounds.append((_exact(bound), inwards if is_flag and written[exclusive] else 0))
        if not is_flag and (bound := _value(written, exclusive, int | float)) is not None:
            bounds.append((_exact(bound), inwards))
    step = _value(written, "multipleOf", int | float)
    return Number(is_integer, max(lows), min(highs), abs(Fraction(_exact(step))) if step else None)


def _string(written: Written, unsupported: list[str]) -> String:
    regex, is_exact = patterns.translated(_value(written, "pattern", str, ""))
    if not is_exact:
        unsupported.append("pattern")
    formats = tuple(name for name in FORMATS if name == written.get("format"))
    if not formats and written.get("contentEncoding") == "base64":
        formats = ("base64",)
    return String(_count(written, "Length"), (regex,) if regex else (), formats)


def _literals(values: list[Any]) -> Allowed:
    cases: list[Case] = []
    if strings := {each: None for each in values if isinstance(each, str)}:
        cases.append(String(values=strings))
    if numbers := {_exact(each): None for each in values if type(each) in (int, float)}:
        cases.append(Number(values=numbers))
    for value in values:
        if value is None or isinstance(value, bool):
            cases.append(Constant("null" if value is None else "boolean", frozenset([value])))
        elif isinstance(value, list):
            items = tuple((Schema([_literals([each])]),) for each in value)
            cases.append(Array(Count(len(value), len(value)), items, is_literal=True))
        elif isinstance(value, dict):
            named: dict[str, Schemas] = {n: (Schema([_literals([v])]),) for n, v in value.items()}
            cases.append(Object(named, tuple(value), (NOTHING,), is_literal=True))
    return Allowed({name: [each for each in cases if each.type == name] for name in EVERY_VALUE})


def _are_different_constants(schemas: list[Any]) -> bool:
    """Return whether a `oneOf` is really an `enum`, so its pairs need no comparing."""
    constants = [each.get("const") for each in schemas if isinstance(each, dict)]
    return len({each for each in constants if isinstance(each, str | int)}) == len(schemas)
