"""Declares tools as TypeScript, in the dialect that Kimi K2.5 was trained on."""

import json
from collections.abc import Iterable
from typing import Any

_INDENT = "  "
_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_LIMITS,
    "integer": _NUMBER_LIMITS,
    "array": ("maxItems", "minItems"),
}
_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_DEFINED, _ROOT = "#/$defs/", "parameters"


def declarations(tools: Iterable[Any]) -> str:
    """Return a namespace of the tools. A schema that the dialect cannot express raises."""
    functions = "".join(_Function(tool["function"]).text for tool in tools)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Function:
    def __init__(self, function: Any) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False
        parameters = function.get("parameters") or {}
        argument, self.text = self._object(parameters, ""), ""
        if self._is_recursive:
            fields = self._fields(parameters, _INDENT, parameters.get("properties", {}))
            argument, self.text = _ROOT, f"interface {_ROOT} {_braced(fields, '')}\n"
        for name, schema in list(self._definitions.items()):
            self.text += f"{_described(schema, '')}interface {name} {self._type(schema, '')}\n"
        self.text += (
            f"{_described(function, '')}type {function['name']} = (_: {argument}) => any;\n"
        )

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case False:
                return "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return _ROOT
            case {"$ref": str(path)}:
                if (name := path.removeprefix(_DEFINED)) == path or name not in self._definitions:
                    raise LookupError(path)
                return name
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in values)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or True, indent + _INDENT
                if comments := _comments(item, inner):
                    return f"Array<\n{comments}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
            case {"type": kind}:
                kinds: list[str] = kind if isinstance(kind, list) else [kind]
                return " | ".join(_NAMES.get(each, each) for each in kinds)
        if schema not in (True, {}):
            raise ValueError("The schema has no type.")
        return "any"

    def _object(self, schema: Any, indent: str) -> str:
        self._definitions |= schema.get("$defs", {})
        required, inner = schema.get("required", ()), indent + _INDENT
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = self._fields(schema, inner, names)
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return _braced(fields, indent)

    def _fields(self, schema: Any, indent: str, names: Iterable[str]) -> list[str]:
        fields = []
        for name in names:
            field = schema["properties"][name]
            comments = _comments(field, indent)
            if isinstance(field, dict) and (value := field.get("default")) is not None:
                shown = value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
                comments += f"{indent}// Default: {shown}\n"
            mark = "" if name in schema.get("required", ()) else "?"
            fields.append(f"{comments}{indent}{name}{mark}: {self._type(field, indent)}")
        return fields


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _described(schema: Any, indent: str) -> str:
    lines = text.split("\n") if (text := schema.get("description")) else []
    return "".join((line and f"{indent}// {line}") + "\n" for line in lines)


def _comments(schema: Any, indent: str) -> str:
    """Return a schema's description and its limits."""
    if isinstance(schema, bool):
        return ""
    is_plain = not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _LIMITS.get(str(schema.get("type")), ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _described(schema, indent) + (limits and f"{indent}// {limits}\n")
