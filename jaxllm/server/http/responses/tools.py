"""Translates the tools of a Responses request to functions, and their calls back."""

from typing import Any, Literal, NamedTuple

import msgspec

from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.translation import (
    by_type,
    converted,
    function_tool,
    named_function,
    parsed_arguments,
)

_HOSTED = (
    "It runs no tool itself. Leave this one out, or offer it as a function. In Codex, set "
    'web_search = "disabled".'
)
_INPUT = "input"  # the one parameter of a custom tool
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {_INPUT: {"type": "string"}},
    "required": [_INPUT],
}


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Grammar(msgspec.Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class _FreeText(msgspec.Struct, tag="text"):
    pass


class _Custom(msgspec.Struct):
    name: str
    description: str | None = None
    format: _Grammar | _FreeText | None = None


class _Namespace(msgspec.Struct):
    name: str
    tools: list[Any]
    description: str | None = None


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Named]


_CALLABLE: dict[str, type[Any]] = {"function": _Function, "custom": _Custom}
_CHOICES: dict[str, type[Any]] = {"function": _Named, "custom": _Named, "allowed_tools": _Allowed}


class Callee(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Tools:
    """A request's tools. Models know only functions, in no namespace."""

    def __init__(self, given: list[Any]) -> None:
        self.functions: list[Json] = []
        self._callees: dict[str, Callee] = {}
        for index, each in enumerate(given):
            place = f"tools[{index}]"
            tool = by_type(place, each, _CALLABLE | {"namespace": _Namespace}, advice=_HOSTED)
            if not isinstance(tool, _Namespace):
                self._add(tool, None)
                continue
            for at, inner in enumerate(tool.tools):
                self._add(by_type(f"{place}.tools[{at}]", inner, _CALLABLE), tool)

    def callee(self, function_name: str) -> Callee:
        return self._callees.get(function_name) or Callee(function_name)

    def _add(self, tool: _Function | _Custom, namespace: _Namespace | None) -> None:
        outer = namespace.name if namespace else None
        name = function_name(tool.name, outer)
        self._callees[name] = Callee(tool.name, outer, isinstance(tool, _Custom))
        notes = [namespace.description if namespace else None, tool.description]
        if isinstance(tool, _Custom) and isinstance(form := tool.format, _Grammar):
            notes.append(f"`{_INPUT}` must follow this {form.syntax} grammar:\n{form.definition}")
        description = "\n\n".join(filter(None, notes)) or None
        if isinstance(tool, _Custom):
            self.functions.append(function_tool(name, description, _CUSTOM_PARAMETERS, None))
        else:
            self.functions.append(function_tool(name, description, tool.parameters, tool.strict))


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def chat_choice(given: Any) -> Any:
    """Return `tool_choice` as a chat completion has it."""
    if isinstance(given, str):
        return converted("tool_choice", given, Literal["none", "auto", "required"])  # type: ignore[arg-type]
    choice = by_type("tool_choice", given, _CHOICES, advice=_HOSTED)
    if isinstance(choice, _Named):
        return named_function(function_name(choice.name, choice.namespace))
    tools = [named_function(function_name(each.name, each.namespace)) for each in choice.tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({_INPUT: text}).decode()


def custom_input(arguments: str) -> str:
    """Return the text in a custom tool's arguments, or them all if the model left that form."""
    text = parsed_arguments(arguments).get(_INPUT)
    return text if isinstance(text, str) else arguments
