"""Finds out what a chat template can take, by having it render marked text.

Its source would not tell: content reaches a loop through variables, macros and filters, and many
templates take parts from a user but only a string, or only the first part, from the system.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import product
from typing import Any

from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.chat.template_budget import OverBudget

type Render = Callable[..., str]  # of a conversation, and any variables that replace its own

BARE_TOOL = {"type": "function", "function": {"name": "f"}}
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
# Digits, which no filter for case, escaping or JSON changes.
_MARKED = re.compile(r"73190(\d{6})40271")
_CALL_ID = "a1b2c3d4e"


class Content(Enum):
    STRING = auto()
    PARTS = auto()
    ONE_PART = auto()  # a list, of which the template reads only one text


@dataclass(frozen=True)
class Shapes:
    """The forms in which a template takes content, tool calls and tools."""

    content: Mapping[str, Content] = field(default_factory=dict)  # by role
    shows_calls: bool = True
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # it shows calls only where the content is null
    whole_tools: bool = False  # it fails on a tool with no description or parameters

    def content_of(self, role: str) -> Content:
        like = {"developer": "system"}.get(role, role)
        default = Content.STRING if role == "tool" else self.content.get("user", Content.STRING)
        return self.content.get(like, default)


def probed_shapes(render: Render) -> Shapes | None:
    """Find the forms that a template takes. Returns None if it shows no user message."""

    def form_of(role: str, before: list[Message], after: list[Message]) -> dict[str, Content]:
        # Templates that loop over a user's parts still print a tool's result as it is.
        first = Content.STRING if role == "tool" else Content.PARTS
        for form in dict.fromkeys([first, *Content]):
            message = {"role": role, "content": _content(form, 1, 2)}
            if role == "tool":
                message["tool_call_id"] = _CALL_ID
            if _shown(render, [*before, message, *after]) - {0} == {1, 2}:
                return {role: form}
        return {}

    content = form_of("user", [], [])
    if not content:
        return None
    asking = [{"role": "user", "content": _content(content["user"], 0)}]
    content |= form_of("system", [], asking) | form_of("assistant", asking, asking)
    blank = _content(Shapes(content).content_of("assistant"), 0)

    def calling(number: int, as_text: bool, null: bool) -> list[Message]:
        arguments = {"a": _mark(number)}
        function = {"name": "f", "arguments": json.dumps(arguments) if as_text else arguments}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        message = {"role": "assistant", "content": None if null else blank, "tool_calls": [call]}
        return [*asking, message]

    ways = product([False, True], repeat=2)
    found = next((way for way in ways if 1 in _shown(render, calling(1, *way))), None)
    as_text, null = found or (False, False)
    content |= form_of("tool", calling(0, as_text, null), [])
    whole_tools = not _shown(partial(render, tools=[BARE_TOOL]), asking)
    return Shapes(content, found is not None, as_text, null, whole_tools)


def whole_tool(tool: Any) -> Any:
    match tool:
        case {"function": {**function}}:
            missing = {
                key: each for key, each in _BLANK_FUNCTION.items() if function.get(key) is None
            }
            return tool | {"function": function | missing}
    return tool


def left_out(render: Render, conversation: list[Message]) -> Message | None:
    """Return a message that the template drops because of its role or position, if any.

    A template that leaves out a user's message means to, so nothing else is held against it.
    """
    others = [
        index
        for index, message in enumerate(conversation)
        if message["role"] not in ("user", "assistant") and message["content"]
    ]
    users = {index for index, message in enumerate(conversation) if message["role"] == "user"}
    if not others:
        return None
    marked = [
        message | {"content": _in_form_of(message["content"], _mark(index))}
        for index, message in enumerate(conversation)
    ]
    shown = _shown(render, marked)
    lost = next((conversation[index] for index in others if index not in shown), None)
    if lost and not users:  # as when the user has another name, such as "human"
        as_user = marked[others[0]] | {"role": "user"}
        return lost if _shown(render, [as_user]) else None
    return lost if users <= shown else None


def _mark(number: int) -> str:
    return f"73190{number:06}40271"


def _shown(render: Render, conversation: list[Message]) -> set[int]:
    try:
        return set(map(int, _MARKED.findall(render(conversation, continue_final_message=False))))
    except OverBudget:
        raise
    except Exception:  # a template is a program, and can raise anything
        return set()


def _content(form: Content, *numbers: int) -> Any:
    texts = list(map(_mark, numbers))
    if form is Content.STRING:
        return " ".join(texts)
    if form is Content.ONE_PART:
        texts = [" ".join(texts)]
    # The decoy shows only where a part is printed as it is.
    decoy = {"decoy": _mark(9)} if any(numbers) else {}
    return [{"type": "text", "text": text, **decoy} for text in texts]


def _in_form_of(content: Any, text: str) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": text}]
    return None if content is None else text
