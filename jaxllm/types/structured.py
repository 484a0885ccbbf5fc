"""The parameters of structured output, and their validation."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jaxllm.types import checks
from jaxllm.types.errors import RequestError

# Of a schema as compact JSON, a regex, a grammar, or all choices together.
MAX_CONSTRAINT_CHARACTERS = 2**18
MAX_SCHEMA_NESTING = 64  # of objects and arrays in its JSON

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_JSON_SCHEMA_FORM = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'


@dataclass
class StructuredOutputsParams:
    """One constraint, with vLLM's names."""

    json: str | dict[str, Any] | None = None  # a schema; a pydantic model becomes its schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark, in which `<[7]>` is the token with that id
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # objects are closed with or without it
    whitespace_pattern: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    # Not vLLM's. The answer is free up to and including this token, given as its text or its id.
    start_after: str | int | None = None
    # Not vLLM's. What cannot be enforced in a schema is logged, and not refused.
    best_effort: bool = False

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = checks.switch("json_object", self.json_object) or None
        given = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs needs exactly one of {', '.join(_KINDS)}; "
                f"got {' and '.join(given) or 'none'}."
            )
        if isinstance(self.json, type) and hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name in ("json", "structural_tag"):
            if (document := getattr(self, name)) is not None:
                copy = json_document(name, document)
                setattr(self, name, document if isinstance(document, str) else copy)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if (text := getattr(self, name)) is not None:
                _check_size(name, len(checks.text(f"structured_outputs.{name}", text)))
        if self.choice is not None:
            self.choice = _choices(self.choice)
        for name in ("disable_any_whitespace", "disable_additional_properties", "best_effort"):
            setattr(self, name, checks.switch(name, getattr(self, name)))
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError("Give disable_any_whitespace or whitespace_pattern, not both.")
        if isinstance(self.start_after, str):
            checks.text("start_after", self.start_after)
        elif self.start_after is not None:
            self.start_after = checks.integer("start_after", self.start_after, 0)

    @property
    def kind(self) -> str:
        """The name of the field that holds the constraint."""
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def subject(self) -> str:
        """The constraint's name in error messages."""
        return f"The structured output's {self.kind}"

    @classmethod
    def of(cls, value: Any) -> Self:
        """Return a validated copy of an instance, or of a mapping of fields where None is unset."""
        given = vars(value) if isinstance(value, cls) else value
        if not isinstance(given, Mapping):
            raise RequestError(
                "structured_outputs must be a StructuredOutputsParams, or an object such as "
                f'{{"regex": "[0-9]+"}}; got {reprlib.repr(value)}.'
            )
        given = {name: each for name, each in given.items() if each is not None}
        kind = type(value) if isinstance(value, cls) else cls
        names = [each.name for each in fields(kind)]
        if unknown := [name for name in given if name not in names]:
            raise RequestError(
                f"structured_outputs has no field {reprlib.repr(unknown[0])}. "
                f"It has: {', '.join(names)}."
            )
        return kind(**given)

    @classmethod
    def from_response_format(cls, response_format: Any) -> Self | None:
        """Convert OpenAI's `response_format`. Returns None for plain text."""
        match response_format:
            case {"type": "text" | "json_object" as kind} if any(
                response_format.get(name) for name in ("schema", "json_schema")
            ):
                raise RequestError(
                    f'A response_format of type "{kind}" takes no schema. Send {_JSON_SCHEMA_FORM}.'
                )
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return cls(json_object=True)
            case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
                strict = response_format["json_schema"].get("strict")
                strict = response_format.get("strict") if strict is None else strict
                is_strict = strict is not None and checks.switch("response_format's strict", strict)
                return cls(json=schema, best_effort=not is_strict)
            case {"type": "json_schema"}:
                raise RequestError(
                    f'A response_format of type "json_schema" must be {_JSON_SCHEMA_FORM}.'
                )
            case {"type": "structural_tag"}:
                return cls(structural_tag=dict(response_format))
        raise RequestError(
            'response_format must be an object whose "type" is "text", "json_object", '
            f'"json_schema" or "structural_tag"; got {reprlib.repr(response_format)}.'
        )


class ToolCallParams(StructuredOutputsParams):
    """The calls that `tool_choice` forces. `json` is made from the tools, as a plain schema."""

    def __post_init__(self) -> None:
        """Skip validation: the tools were checked, and have limits of their own."""

    @property
    def subject(self) -> str:
        return "The parameters in tools"


@dataclass
class CallNamesParams(StructuredOutputsParams):
    """Free text, in which a call that follows one of the `openers` has one of the `names`."""

    names: tuple[str, ...] = ()
    openers: tuple[str, ...] = ()
    has_bare_names: bool = False  # a name may stand outside JSON
    before_name: str = ""  # what leads from an opener to the name, in the place of JSON's key
    markers: tuple[str, ...] = ()  # the special tokens that the text may hold

    def __post_init__(self) -> None:
        """Skip validation: the names were checked with the tools."""

    @property
    def subject(self) -> str:
        return "tool_choice.allowed_tools"


@dataclass
class FramedParams(StructuredOutputsParams):
    """A chat format's Lark grammar, in which each of `parts` is the rule with its name."""

    frame: str = ""
    parts: Mapping[str, StructuredOutputsParams] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Skip validation: each part has had its own."""

    @property
    def subject(self) -> str:
        return next((part.subject for part in self.parts.values()), "tool_choice")


def json_document(name: str, value: Any) -> dict[str, Any]:
    """Return a copy of a JSON object, given as text or a dict. Refuse one beyond the limits."""
    too_deep = RequestError(
        f"structured_outputs.{name} may nest objects and arrays at most {MAX_SCHEMA_NESTING} deep. "
        "Move inner parts to $defs."
    )
    if isinstance(value, str):
        _check_size(name, len(value))
    try:
        document = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(document, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"structured_outputs.{name} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError(
            f"structured_outputs.{name} must be a JSON object; got {reprlib.repr(value)}."
        )
    _check_size(name, len(text))
    document = json.loads(checks.text(f"structured_outputs.{name}", text))
    level = [document]
    for _ in range(MAX_SCHEMA_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return document


def _choices(value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not value:
        raise RequestError(
            "structured_outputs.choice must be a list of at least one string; "
            f"got {reprlib.repr(value)}."
        )
    _check_size("choice", len(value))
    choices = [checks.text("Each entry of structured_outputs.choice", each) for each in value]
    _check_size("choice", sum(map(len, choices)))
    return choices


def _check_size(name: str, size: int) -> None:
    if size > MAX_CONSTRAINT_CHARACTERS:
        raise RequestError(
            f"structured_outputs.{name} may have at most {MAX_CONSTRAINT_CHARACTERS} characters; "
            f"got {size}. Shorten it."
        )
