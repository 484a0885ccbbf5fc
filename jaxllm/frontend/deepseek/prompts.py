"""Writes a conversation as DeepSeek V3.2 was trained to read it."""

import reprlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.tools.tagged_calls import DSML
from jaxllm.frontend.tools.value_types import quoted
from jaxllm.types.errors import RequestError

# ruff: noqa: RUF001 (the tokens have full-width bars)

_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_THINK, _THINK_END = "<think>", "</think>"
TOKENS = (DSML, _BOS, _EOS, _USER, _ASSISTANT, _THINK, _THINK_END)

_SYSTEM_ROLES = ("system", "developer")


def _element(tag: str, body: str, gap: str = "\n", **attributes: str) -> str:
    named = "".join(f' {key}="{value}"' for key, value in attributes.items())
    return f"<{DSML}{tag}{named}>{gap}{body}{gap}</{DSML}{tag}>"


def _parameter(name: str, is_string: str, value: str) -> str:
    return _element("parameter", value, "", name=name, string=is_string)


_EXAMPLE_ARGUMENTS = _parameter("$PARAMETER_NAME", "true|false", "$PARAMETER_VALUE") + "\n..."
_EXAMPLE_CALLS = (
    _element("invoke", _EXAMPLE_ARGUMENTS, name="$FUNCTION_NAME"),
    _element("invoke", "...", name="$FUNCTION_NAME2"),
)
# This wording is part of the format.
_ABOUT_TOOLS = (
    "## Tools",
    "You have access to a set of tools you can use to answer the user's question.\n"
    f'You can invoke functions by writing a "<{DSML}function_calls>" block like the following as '
    "part of your reply to the user:\n" + _element("function_calls", "\n".join(_EXAMPLE_CALLS)),
    "String and scalar parameters should be specified as is without any escaping or quotes, while "
    'lists and objects should use JSON format. The "string" attribute should be set to "true" for '
    'string type parameters and "false" for other types (numbers, booleans, arrays, objects).',
    "If the thinking_mode is enabled, then after function results you should strongly consider "
    "outputting a thinking block. Here is an example:",
    _element("function_calls", "..."),
    "<function_results>\n...\n</function_results>",
    f"{_THINK}...thinking about results{_THINK_END}",
    "Here are the functions available in JSONSchema format:",
)


def write(
    conversation: list[Message], tools: list[Any], *, thinking: bool, opened: bool, continued: bool
) -> str:
    """Return the prompt. It ends by opening an answer if `opened`, and in one if `continued`."""
    system = "\n\n".join(_text(each) for each in conversation if each["role"] in _SYSTEM_ROLES)
    turns = list(_turns([each for each in conversation if each["role"] not in _SYSTEM_ROLES]))
    last = conversation[-1]
    if continued and (last["role"] != "assistant" or "tool_calls" in last):
        raise RequestError("Only an assistant's message with no tool calls can be continued.")
    roles = [turn[0]["role"] for turn in turns]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    parts, lead = [_BOS, system, _declared(tools)], _ASSISTANT
    for index, (role, turn) in enumerate(zip(roles, turns, strict=True)):
        if role == "assistant":  # its reasoning is shown only until the user's next message
            parts += [lead, _answer(turn[0], thinks=thinking and index >= question), _EOS]
        elif role == "user":
            unanswered = index and roles[index - 1] != "assistant"
            parts += [lead + _THINK_END if unanswered else "", _USER, _text(turn[0])]
        else:
            parts.append(_results(turn, turns[index - 1][0] if index else {}))
        lead = "\n\n" if role == "tool" else _ASSISTANT
    if opened:
        parts += [lead, _THINK if thinking else _THINK_END]
    return "".join(parts[:-1] if continued else parts)


def _turns(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield each message alone, but adjacent tools' results together."""
    for role, run in groupby(messages, lambda message: message["role"]):
        if role not in ("user", "assistant", "tool"):
            raise RequestError(
                f"DeepSeek's format has no role {reprlib.repr(role)}. "
                "Use system, user, assistant or tool."
            )
        adjacent = list(run)
        yield from [adjacent] if role == "tool" else ([each] for each in adjacent)


def _text(message: Message) -> str:
    return "\n".join(part["text"] for part in message["content"])


def _declared(tools: list[Any]) -> str:
    if not tools:
        return ""
    functions = "\n".join(quoted(tool["function"]) for tool in tools)
    return "\n\n".join(("", *_ABOUT_TOOLS)) + f"\n<functions>\n{functions}\n</functions>\n"


def _answer(message: Message, *, thinks: bool) -> str:
    text = (_THINK + message.get("reasoning", "") if thinks else "") + _THINK_END + _text(message)
    calls = "\n".join(_call(**call["function"]) for call in message.get("tool_calls", ()))
    return text + (calls and "\n\n" + _element("function_calls", calls))


def _call(name: str, arguments: Any) -> str:
    try:
        parameters = [
            _parameter(key, "true", value)
            if isinstance(value, str)
            else _parameter(key, "false", quoted(value))
            for key, value in arguments.items()
        ]
    except (AttributeError, TypeError, ValueError):
        raise RequestError(
            f"A call's arguments must be a JSON object; got {reprlib.repr(arguments)}."
        ) from None
    return _element("invoke", "\n".join(parameters), name=name)


def _results(results: list[Message], answer: Message) -> str:
    """Write results in the order of their calls, as nothing else ties them to those."""
    ids = [call.get("id") for call in answer.get("tool_calls", ())]
    if len(results) != len(ids):
        raise RequestError(
            f"{len(results)} tool messages follow a message with {len(ids)} tool calls. "
            "Send one for each call, right after the assistant's message."
        )
    by_id = {result.get("tool_call_id"): result for result in results}
    if len(by_id) == len(ids) and by_id.keys() == set(ids):
        results = [by_id[each] for each in ids]
    lines = "".join(f"<result>{_text(result)}</result>\n" for result in results)
    return f"\n\n<function_results>\n{lines}</function_results>"
