"""Checks a request's `tools` and `tool_choice`."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxllm.types import checks
from jaxllm.types.errors import RequestError

NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
MAX_TOOLS_CHARACTERS = 2**21  # of all tools, as JSON
MAX_TOOLS_NESTING = 64

_FUNCTION = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool


@dataclass(frozen=True)
class AllowedTools:
    """The tools that may be called, of all those that the model is shown."""

    mode: str  # "auto" or "required"
    by_name: dict[str, Tool]


@dataclass(frozen=True)
class CallRules:
    """Which calls a request's answers may hold."""

    choice: str | Tool  # "none", "auto", "required", or the tool that must be called
    by_name: dict[str, Tool]
    allowed: dict[str, Tool] | None  # None if a call of any name is passed on
    parallel: bool

    @property
    def reason_after_calls(self) -> str:
        return "stop" if isinstance(self.choice, Tool) else "tool_calls"


def checked_rules(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> CallRules:
    """Check a request's three fields for tools, as OpenAI's API has them."""
    by_name = checked_tools(tools)
    choice = checked_choice(tool_choice, by_name)
    parallel = parallel_tool_calls is None or checks.switch(
        "parallel_tool_calls", parallel_tool_calls
    )
    if isinstance(choice, AllowedTools):
        return CallRules(choice.mode, choice.by_name, choice.by_name, parallel)
    if isinstance(choice, Tool):
        return CallRules(choice, by_name, {choice.name: choice}, parallel=False)
    return CallRules(choice, by_name, by_name if choice == "required" else None, parallel)


def checked_tools(tools: Any) -> dict[str, Tool]:
    """Check a request's `tools`, and return them by name."""
    if tools is None:
        return {}
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list; got {reprlib.repr(tools)}.")
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools may have at most {MAX_TOOLS} entries; got {len(tools)}.")
    _check_size(tools)
    by_name: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = _tool(f"tools[{index}]", given)
        if by_name.setdefault(tool.name, tool) != tool:
            raise RequestError(f"Two different tools are named {tool.name!r}. Rename one.")
    return by_name


def checked_choice(choice: Any, tools: Mapping[str, Tool]) -> str | Tool | AllowedTools:
    """Return the tool that must be called, those that may be, or "none", "auto" or "required"."""
    match choice:
        case None | "auto":
            return "auto" if tools else "none"
        case "required" if not tools:
            raise RequestError('tool_choice "required" needs at least one entry in tools.')
        case "none" | "required":
            return choice
        case {"function": {"name": str(name)}} if choice.get("type") in (None, "function"):
            return _named(name, tools)
        case {"type": "allowed_tools"}:
            return _allowed(choice.get("allowed_tools"), tools)
    raise RequestError(
        f'tool_choice must be "none", "auto", "required", {_FUNCTION} or of the type '
        f'"allowed_tools"; got {reprlib.repr(choice)}.'
    )


def _named(name: str, tools: Mapping[str, Tool]) -> Tool:
    if name not in tools:
        raise RequestError(
            f"tool_choice names {reprlib.repr(name)}, which is not in tools: "
            f"{reprlib.repr(list(tools))}."
        )
    return tools[name]


def _allowed(given: Any, tools: Mapping[str, Tool]) -> AllowedTools:
    match given:
        case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
            by_name = {}
        case _:
            raise RequestError(
                'tool_choice.allowed_tools must be {"mode": "auto" or "required", "tools": [...]}; '
                f"got {reprlib.repr(given)}."
            )
    for index, entry in enumerate(listed):
        match entry:
            case {"function": {"name": str(name)}} if entry.get("type") in (None, "function"):
                by_name[name] = _named(name, tools)
            case _:
                raise RequestError(
                    f"tool_choice.allowed_tools.tools[{index}] must be {_FUNCTION}; "
                    f"got {reprlib.repr(entry)}."
                )
    if mode == "required" and not by_name:
        raise RequestError('tool_choice.allowed_tools with the mode "required" needs a tool.')
    return AllowedTools(mode, by_name)


def _check_size(tools: Any) -> None:
    level = [tools]
    for _ in range(MAX_TOOLS_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise RequestError(
            f"tools may nest objects and arrays at most {MAX_TOOLS_NESTING} deep. "
            "Move inner parts of the schema to $defs."
        )
    try:
        text = json.dumps(tools, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"tools is not valid JSON: {error}.") from None
    if len(text) > MAX_TOOLS_CHARACTERS:
        raise RequestError(
            f"tools may have at most {MAX_TOOLS_CHARACTERS} characters as JSON; got {len(text)}. "
            "Send fewer, or shorten their descriptions."
        )
    checks.text("tools", text)


def _tool(place: str, given: Any) -> Tool:
    match given:
        case {"function": {**function}} if given.get("type") in (None, "function"):
            place += ".function"
        case _:
            raise RequestError(f"{place} must be {_FUNCTION}; got {reprlib.repr(given)}.")
    name = checks.text(f"{place}.name", function.get("name"))
    if not 1 <= len(name) <= MAX_NAME_LENGTH or not NAME_CHARACTERS.fullmatch(name):
        raise RequestError(
            f"{place}.name must have 1 to {MAX_NAME_LENGTH} letters, digits or any of _-.:/; "
            f"got {reprlib.repr(name)}."
        )
    if (description := function.get("description")) is not None:
        checks.text(f"{place}.description", description)
    parameters = function.get("parameters")
    if not isinstance(parameters, Mapping | None):
        raise RequestError(
            f"{place}.parameters must be a JSON schema, as an object; "
            f"got {reprlib.repr(parameters)}."
        )
    return Tool(name, parameters, checks.switch(f"{place}.strict", function.get("strict") or False))
