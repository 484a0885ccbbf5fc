"""Constrains the arguments of strict tools, in an answer that may call any tool or none."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from jaxllm.frontend.grammars.json_schema.to_lark import used_definitions
from jaxllm.frontend.grammars.strict_calls import Argument, StrictCallsParams, StrictTool
from jaxllm.frontend.tools.calls import CallFormat
from jaxllm.frontend.tools.definitions import Tool
from jaxllm.frontend.tools.schemas import strict_schemas
from jaxllm.progress import log


def constraint_for(
    call_format: CallFormat, tools: Mapping[str, Tool], **settings: Any
) -> StrictCallsParams | None:
    """Return the constraint, or None if no tool is strict or the format has no grammar."""
    if not any(tool.strict for tool in tools.values()):
        return None
    if not call_format.shapes:
        _warn("has no grammar for its arguments, so they are not constrained")
        return None
    is_tagged = any(shape.tags for shape in call_format.shapes)
    strict = {
        name: StrictTool(schema, _arguments(schema) if is_tagged and tools[name].strict else None)
        for name, schema in strict_schemas(tools).items()
    }
    return StrictCallsParams(shapes=call_format.shapes, tools=strict, **settings)


def _arguments(schema: dict[str, Any]) -> tuple[Argument, ...] | None:
    definitions = schema.get("$defs", {})
    root, *others = [*_cases(schema, definitions)] or [{}]
    if others or not (root.get("properties") or root.get("additionalProperties") is False):
        _warn("writes each argument apart, so only parameters that list properties are constrained")
        return None
    required = root.get("required", ())
    each = (
        _argument(key, key in required, value, definitions)
        for key, value in root.get("properties", {}).items()
    )
    return tuple(one for one in each if one.json is not None or one.texts != ())


def _argument(key: str, is_required: bool, schema: Any, definitions: dict[str, Any]) -> Argument:
    """Divide a value's cases into strings, which are written bare, and the rest."""
    texts: list[str] = []
    takes_any_text, others = False, []
    for case in _cases(schema, definitions):
        if listed := case.get("enum", [case["const"]] if "const" in case else None):
            texts += [each for each in listed if isinstance(each, str)]
            others += [{"const": each} for each in listed if not isinstance(each, str)]
        elif case.get("type", "string") == "string":
            takes_any_text = True
            if case.keys() - {"type"}:
                _warn("writes strings bare, so their patterns and lengths are not enforced")
        else:
            others.append(case)
    rest: dict[str, Any] = {"anyOf": others}
    as_json = rest | {"$defs": used_definitions(rest, definitions)} if others else None
    return Argument(key, is_required, None if takes_any_text else tuple(texts), as_json)


def _cases(schema: Any, definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a normalized schema's alternatives."""
    pending, seen = [schema], set()
    for each in pending:
        if isinstance(each, bool):
            yield from [{}] * each
        elif reference := each.get("$ref"):
            pending += [definitions[reference.rpartition("/")[2]]] * (reference not in seen)
            seen.add(reference)
        elif "anyOf" in each:
            pending += each["anyOf"]
        else:
            yield each


@cache
def _warn(limit: str) -> None:
    log.warning(
        'A tool is "strict", but this --tool-call-parser %s. With tool_choice "required" or a '
        "named function, the whole schema holds.",
        limit,
    )
