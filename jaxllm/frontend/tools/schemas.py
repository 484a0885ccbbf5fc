"""The JSON schemas that make a model call a tool."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.frontend.cache_scope import scoped_cache
from jaxllm.frontend.grammars.json_schema import normalize, to_lark
from jaxllm.frontend.tools.definitions import Tool
from jaxllm.types.errors import RequestError

_CONSTRAIN_OTHER_PROPERTIES = (
    *("required", "patternProperties", "propertyNames", "minProperties", "unevaluatedProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "if"),
)


def arguments_schemas(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """Return a schema of its own for each tool's arguments."""
    by_name, definitions = _normalized_schemas(tools)
    return [{**each, "$defs": to_lark.used_definitions(each, definitions)} for _, each in by_name]


def strict_schemas(tools: Mapping[str, Tool]) -> dict[str, dict[str, Any]]:
    """Return `arguments_schemas` by name, where a tool that is not strict takes any object."""
    anything = {"type": "object"}
    each = (tool if tool.strict else Tool(name, anything, False) for name, tool in tools.items())
    return dict(zip(tools, arguments_schemas(each), strict=True))


def calls_schema(tools: Iterable[Tool], *, parallel: bool) -> dict[str, Any]:
    """Return the schema of `[{"name": ..., "parameters": ...}, ...]`, as in vLLM."""
    by_name, definitions = _normalized_schemas(tools)
    calls = [
        {
            "type": "object",
            "properties": {"name": {"type": "string", "enum": [name]}, "parameters": arguments},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for name, arguments in by_name
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if parallel else schema | {"maxItems": 1}


def _normalized_schemas(tools: Iterable[Tool]) -> Any:
    """Return each tool's name and normalized schema, and the definitions that those refer to."""
    described = [(tool.name, _parameters(tool), tool.strict) for tool in tools]
    return json.loads(_normalized(json.dumps(described)))


@scoped_cache(16)  # an agent sends the same tools with every request
def _normalized(described: str) -> str:
    normalizer, schemas = normalize.Normalizer(), []
    for name, parameters, is_strict in json.loads(described):
        try:
            schemas.append((name, normalizer.normalize(parameters, best_effort=not is_strict)))
        except RequestError as error:
            raise RequestError(
                f"The parameters of {name!r} in tools cannot be used: {error}"
            ) from None
    return json.dumps([schemas, normalizer.definitions])


def _parameters(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"properties": {}}
    kind = parameters.get("type") or "object"
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(
            f'The parameters of the tool {tool.name!r} must have the type "object"; '
            f"got {reprlib.repr(kind)}."
        )
    # This is how a function with no arguments is written.
    takes_none = parameters.get("properties") in ({}, []) and not any(
        value for keyword, value in parameters.items() if keyword in _CONSTRAIN_OTHER_PROPERTIES
    )
    return {
        **({"additionalProperties": False} if takes_none else {}),
        **parameters,
        "type": "object",
    }
