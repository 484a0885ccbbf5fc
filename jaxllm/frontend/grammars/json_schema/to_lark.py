"""Converts a normalized schema to a Lark expression.

That is llguidance's `%json`, unless it would misread a number, or let a listed property come again
under an escaped form of its name. Then the objects, arrays and those numbers are Lark rules,
and the rest stays `%json`.
"""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from jaxllm.frontend.grammars import gbnf
from jaxllm.frontend.grammars.json_schema import numbers
from jaxllm.types.errors import RequestError

type Normalized = dict[str, Any]

MAX_CHARACTERS = 2**23
_MOST_UNROLLED_ITEMS = 1000  # %json makes a rule for each item up to maxItems
# Rules take more of llguidance's symbols and stack than %json does.
_MOST_PARTS, _MOST_PROPERTIES = 4000, 500
_NAME = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


def expression(schema: Normalized, options: Normalized) -> str:
    """Convert `schema`, which this may alter. `options` is llguidance's `x-guidance`."""
    definitions = schema.pop("$defs")
    parts = [part for each in (schema, *definitions.values()) for part in _parts(each)]
    misread = list(filter(_is_misread_number, parts))
    has_to = not all(map(numbers.can_be_narrowed, misread))
    benefits = misread or any(map(_is_better_as_rules, parts))
    if has_to or (
        benefits and len(parts) <= _MOST_PARTS and not any(map(_is_worse_as_rules, parts))
    ):
        return _Rules(definitions, options).grammar(schema)
    return _json(schema, definitions, options)


def _parts(schema: Normalized | bool) -> Iterator[Normalized]:
    """Yield a schema and those nested in it, without following references."""
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get("items"), schema.get("additionalProperties")]
        for keyword in ("anyOf", "allOf", "prefixItems"):
            inner += schema.get(keyword, ())
        for keyword in ("properties", "patternProperties"):
            inner += schema.get(keyword, {}).values()
        for each in filter(None, inner):
            yield from _parts(each)


def _is_misread_number(schema: Normalized) -> bool:
    return schema.get("type") in ("number", "integer") and numbers.is_misread(schema)


def _is_better_as_rules(schema: Normalized) -> bool:
    is_open = schema.get("properties") and schema.get("additionalProperties") is not False
    return is_open or schema.get("maxItems", 0) > _MOST_UNROLLED_ITEMS


def _is_worse_as_rules(schema: Normalized) -> bool:
    """Return whether rules would be too large: each %json within copies its definitions."""
    copies = _stays_json(schema) and any("$ref" in part for part in _parts(schema))
    return copies or len(schema.get("properties", ())) > _MOST_PROPERTIES


def _stays_json(schema: Normalized) -> bool:
    is_counted = "minProperties" in schema or "maxProperties" in schema
    return is_counted or (schema.get("type") == "object" and "allOf" in schema)


def _name_of(reference: Normalized) -> str:
    return str(reference["$ref"]).removeprefix("#/$defs/")


def used_definitions(schema: Normalized, definitions: dict[str, Normalized]) -> Normalized:
    """Return the definitions that a schema refers to, at any remove."""
    used: dict[str, Normalized] = {}
    reached = [schema]
    for each in reached:
        for part in _parts(each):
            if "$ref" in part and (name := _name_of(part)) not in used:
                used[name] = definitions[name]
                reached.append(used[name])
    return used


def _json(schema: Normalized, definitions: dict[str, Normalized], options: Normalized) -> str:
    schema, used = json.loads(json.dumps([schema, used_definitions(schema, definitions)]))
    for each in (schema, *used.values()):
        for part in filter(_is_misread_number, _parts(each)):
            moved = numbers.narrowed(part)
            part.clear()
            part.update(moved)
    document = schema | {"$defs": used, "x-guidance": options}
    return "%json " + json.dumps(document, separators=(",", ":"), ensure_ascii=False)


def _regex(pattern: Any) -> str:
    return f"/{regex_to_lark(str(pattern), '')}/"


class _Rules:
    def __init__(self, definitions: dict[str, Normalized], options: Normalized) -> None:
        self._definitions, self._options = definitions, options
        self._comma = _regex(options.get("item_separator", ","))
        self._colon = _regex(options.get("key_separator", ":"))
        self._names: dict[str, str] = {}  # of rules and terminals, by their bodies
        self._characters = 0

    def grammar(self, schema: Normalized) -> str:
        lines = [f"d{name}: {self._value(each)}" for name, each in self._definitions.items()]
        lines.append(f"start: {self._value(schema)}")
        lines += [f"{name}: {body}" for body, name in self._names.items()]
        # With the same white space as the %json within it, llguidance lexes them as one.
        lines.append('%llguidance {"ignore_once": true}')
        if (whitespace := self._options.get("whitespace_pattern")) is not None:
            lines.append(f"%ignore {_regex(whitespace)}")
        return "%lark {\n" + "\n".join(lines) + "\n}"

    def _named(self, body: str, prefix: str = "r") -> str:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise RequestError(f"its grammar has over {MAX_CHARACTERS} characters. Shorten it.")
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")

    def _value(self, schema: Normalized) -> str:
        if "$ref" in schema:
            return f"d{_name_of(schema)}"
        if any(map(_is_misread_number, schema.get("anyOf", ()))) or any(
            each.get("type") in ("array", "object") for each in schema.get("anyOf", ())
        ):
            return self._named(" | ".join(map(self._value, schema["anyOf"])))
        if _is_misread_number(schema) and "multipleOf" not in schema:
            return self._named(numbers.terminal(schema), "T")
        if schema.get("type") == "array":
            return self._array(schema)
        if schema.get("type") == "object" and not _stays_json(schema):
            return self._object(schema)
        return self._named(_json(schema, self._definitions, self._options))

    def _array(self, schema: Normalized) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        slots = [*schema.get("prefixItems", ()), schema["items"]]
        if False in slots:
            most = min(slots.index(False), len(slots) if most is None else most)
        if most == 0:
            return self._named('"[" "]"')
        first, *middle = map(self._value, slots[:most])
        rest = ""
        if most is None or most > len(slots):
            fewest, more = max(least - len(slots), 0), "" if most is None else most - len(slots)
            rest = f"({self._comma} {[first, *middle][-1]}){{{fewest},{more}}}"
        for index, item in reversed(list(enumerate(middle, 1))):
            rest = self._named(f"{self._comma} {item} {rest}") + ("" if index < least else "?")
        return self._named(f'"[" ({first} {rest}){"" if least else "?"} "]"')

    def _object(self, schema: Normalized) -> str:
        listed, required = schema["properties"], set(schema["required"])
        keys = {name: gbnf.literal(json.dumps(name, ensure_ascii=False)) for name in listed}
        members = [
            (f"{keys[name]} {self._colon} {self._value(each)}", name in required)
            for name, each in listed.items()
            if each is not False
        ]
        if (others := schema["additionalProperties"]) is not False:
            if listed:
                key = self._named(f"{_NAME} & ~({' | '.join(keys.values())})", "T")
            else:
                key = self._value({"type": "string"})
            other = self._named(f"{key} {self._colon} {self._value(others)}")
            members.append((f"{other} ({self._comma} {other})*", False))
        some, may_be_none = "", True  # the rule for one or more of the members so far
        for member, is_required in members:
            ways = [member] if may_be_none else []
            if some:
                ways += [f"{some} {self._comma} {member}", *([] if is_required else [some])]
            some, may_be_none = self._named(" | ".join(ways)), may_be_none and not is_required
        return self._named(f'"{{" {some}{"?" if some and may_be_none else ""} "}}"')
