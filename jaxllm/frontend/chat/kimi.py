"""What Kimi's chat templates expect of their caller, and get from the checkpoint's own code."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.chat.template import tool_schema
from jaxllm.frontend.chat.typescript import declarations

MARKER = "<|tool_call_argument_begin|>"  # which only those templates hold
_DECLARATIONS = "tools_ts_str"


def use_kimi_ids(conversation: list[Message]) -> None:
    """Rewrite call ids as `functions.NAME:INDEX`: the model sees a call's name only there."""
    indices, waiting = count(), defaultdict[Any, deque[str]](deque)
    for message in conversation:
        if "tool_calls" in message:
            waiting.clear()
        for call, index in zip(message.get("tool_calls", ()), indices, strict=False):
            given, start = call.get("id"), f"functions.{call['function']['name']}:"
            if not re.fullmatch(f"{re.escape(start)}[0-9]+", given or ""):
                call["id"] = f"{start}{index}"
            waiting[given].append(call["id"])
        if message["role"] == "tool" and (ids := waiting[message.get("tool_call_id")]):
            message["tool_call_id"] = ids.popleft()


def tool_variables(source: str, tools: Any) -> dict[str, Any]:
    """Return the tools with sorted keys, and in TypeScript if the template shows that."""
    variables = {"tools": [_sorted(tool_schema(tool)) for tool in tools]}
    if _DECLARATIONS in source:
        # Where a schema has no such form, the template writes JSON, as with the model's code.
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return variables | {_DECLARATIONS: declarations(variables["tools"])}
    return variables


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
