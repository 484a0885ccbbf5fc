"""Writes tools as the TypeScript-like declarations that gpt-oss was trained on.

The text must equal that of OpenAI's library, quirks included: an `anyOf` or a `$ref` is `any`, no
string is escaped, and a keyword whose value has the wrong type is passed over.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

type Schema = Mapping[str, Any]

_SCALARS = {"number": "number", "integer": "number", "boolean": "boolean"}


def tools_section(functions: Iterable[Mapping[str, Any]]) -> str:
    """Return the part of the developer's message that declares these functions."""
    declarations = "".join(map(_declaration, functions))
    return (
        f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{declarations}"
        "} // namespace functions"
    )


def _declaration(function: Mapping[str, Any]) -> str:
    description = (function.get("description") or "").replace("\r\n", "\n")
    lines = description.removesuffix("\n").split("\n") if description else []
    parameters = function.get("parameters")
    argument = "" if parameters is None else f"_: {_type(parameters, '')}"
    comments = "".join(f"// {line}\n" for line in lines)
    return f"{comments}type {function['name']} = ({argument}) => any;\n\n"


def _type(given: Any, indent: str) -> str:
    schema = _schema(given)
    if (variants := _get(schema, "oneOf", list)) is not None:
        return "".join(
            f"\n{indent} | {_variant(each, indent, quotes_enum=True)}"
            for each in map(_schema, variants)
        )
    if kinds := _strings(schema, "type"):
        return " | ".join("number" if kind == "integer" else kind for kind in kinds)
    match _get(schema, "type", str):
        case "object":
            required = set(_strings(schema, "required"))
            lines = [
                indent + line + "\n"
                for name, each in (_get(schema, "properties", Mapping) or {}).items()
                for line in _property(name + "?" * (name not in required), _schema(each), indent)
            ]
            comment = "".join(f"{indent}{line}\n" for line in _comment(schema, "description"))
            return f"{comment}{{\n{''.join(lines)}{indent}}}"
        case "string":
            return " | ".join(f'"{each}"' for each in _strings(schema, "enum")) or "string"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case kind:
            return _SCALARS.get(kind, "any")


def _property(label: str, schema: Schema, indent: str) -> Iterator[str]:
    """Yield a property's lines, without their indent."""
    if title := _comment(schema, "title"):
        yield from (*title, "//")
    if "oneOf" not in schema:
        yield from _comment(schema, "description")
    if _get(schema, "examples", list):
        yield "// Examples:"
        yield from (f'// - "{each}"' for each in _strings(schema, "examples"))
    if (variants := _get(schema, "oneOf", list)) is not None:
        yield from _union_property(label, schema, list(map(_schema, variants)), indent)
        return
    has_default = "default" in schema and "oneOf" not in schema
    comment = f" // {_default(schema)}" if has_default else ""
    yield f"{label}: {_nullable_type(schema, indent + '    ')},{comment}"


def _union_property(
    label: str, schema: Schema, variants: list[Schema], indent: str
) -> Iterator[str]:
    own = _get(schema, "description", str)
    descriptions = [_get(each, "description", str) for each in variants]
    if descriptions[:1] != [own]:
        yield from _comment(schema, "description")
    if "default" in schema:
        yield f"// {_default(schema)}"
    yield f"{label}:"
    for index, (each, description) in enumerate(zip(variants, descriptions, strict=True)):
        # The property's own description takes the place of its first variant's, and of repeats.
        is_hidden = own is not None and (index == 0 or description == own)
        yield f" | {_variant(each, indent, described=not is_hidden, quotes_enum=False)}"
    yield ","


def _variant(schema: Schema, indent: str, *, described: bool = True, quotes_enum: bool) -> str:
    description = _get(schema, "description", str) if described else None
    notes = [] if description is None else [description]
    if "default" in schema:
        notes.append(_default(schema, quotes_enum=quotes_enum))
    return _nullable_type(schema, indent + "   ") + (f" // {' '.join(notes)}" if notes else "")


def _nullable_type(schema: Schema, indent: str) -> str:
    written = _type(schema, indent)
    is_missing = schema.get("nullable") is True and "null" not in written
    return f"{written} | null" if is_missing else written


def _default(schema: Schema, *, quotes_enum: bool = False) -> str:
    value, is_enum = schema["default"], bool(_get(schema, "enum", list))
    if not isinstance(value, str) or (is_enum and quotes_enum):
        return f"default: {msgspec.json.encode(value).decode()}"  # writes floats as Rust does
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _comment(schema: Schema, keyword: str) -> list[str]:
    text = _get(schema, keyword, str)
    return [] if text is None else [f"// {text}"]


def _strings(schema: Schema, keyword: str) -> list[str]:
    return [each for each in _get(schema, keyword, list) or () if isinstance(each, str)]


def _get(schema: Schema, keyword: str, kind: type) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, kind) else None


def _schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}
