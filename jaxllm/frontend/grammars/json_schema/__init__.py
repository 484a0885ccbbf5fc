"""Converts a JSON schema to a Lark expression.

llguidance takes a part of JSON Schema, rounds its numbers, and leaves every object open. So a
schema is first normalized to that part: `reader` follows its references, `solver` merges its
`allOf`s and `oneOf`s into `cases`, and `normalize` writes those as a schema again. `to_lark` makes
the grammar of it.
"""

import json
from typing import Any

from jaxllm.frontend.cache_scope import scoped_cache
from jaxllm.frontend.grammars.json_schema import normalize, to_lark
from jaxllm.types.errors import RequestError
from jaxllm.types.structured import StructuredOutputsParams, ToolCallParams

# Enough to indent, and so little that a model which loves white space still gets on.
WHITESPACE = r" |\n[ \t]{0,32}"


def expression(schema: dict[str, Any], params: StructuredOutputsParams) -> str:
    options = schema.get("x-guidance", {})  # llguidance's own, if the schema has any
    if not isinstance(options, dict):
        raise RequestError("A schema's x-guidance must be an object.")
    if params.disable_any_whitespace or params.whitespace_pattern == "":
        options = options | {"whitespace_flexible": False, "whitespace_pattern": None}
    elif params.whitespace_pattern is not None:
        options = options | {"whitespace_pattern": params.whitespace_pattern}
    elif options.get("whitespace_flexible", True) and options.get("whitespace_pattern") is None:
        options = options | {"whitespace_pattern": WHITESPACE}
    try:
        return _expression(
            json.dumps([schema, options]),
            is_normalized=isinstance(params, ToolCallParams),
            best_effort=any([params.best_effort, *map(options.get, ("lenient", "coerce_one_of"))]),
        )
    except RequestError as error:
        raise RequestError(f"{params.subject} cannot be used: {error}") from None


@scoped_cache(32)
def _expression(text: str, *, is_normalized: bool, best_effort: bool) -> str:
    schema, options = json.loads(text)
    if not is_normalized:
        normalizer = normalize.Normalizer()
        root = normalizer.normalize(schema, best_effort=best_effort)
        schema = root | {"$defs": normalizer.definitions}
    return to_lark.expression(schema, options)
