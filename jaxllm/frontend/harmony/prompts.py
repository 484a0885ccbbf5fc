"""Writes a conversation in Harmony, piece for piece as vLLM has OpenAI's library write it.

Each piece of text is tokenized alone and never yields a special token. So the tokens are vLLM's,
and no message can forge another.
"""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxllm.frontend.chat.messages import Message as ChatMessage
from jaxllm.frontend.harmony.signatures import tools_section
from jaxllm.frontend.harmony.tokens import CALL, CHANNEL, END, FUNCTIONS, MESSAGE, START
from jaxllm.types import checks
from jaxllm.types.errors import RequestError

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_INSTRUCTING_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Message:
    author: str  # a role, or a tool's name
    texts: Sequence[str]
    channel: str | None = None
    recipient: str | None = None

    def parts(self, ids: Mapping[str, int]) -> list[str | int]:
        is_call = self.author == "assistant" and self.recipient is not None
        header: list[str | int] = [ids[START], self.author]
        if self.recipient:
            header.append(f" to={self.recipient}")
        if self.channel:
            header += [ids[CHANNEL], self.channel]
        if is_call:
            header.append(" json")
        return [*header, ids[MESSAGE], *self.texts, ids[CALL if is_call else END]]


def system_message(*, identity: str, date: str, effort: str, has_tools: bool) -> Message:
    text = (
        f"{identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date}\n\nReasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    if has_tools:
        text += "\nCalls to these tools must go to the commentary channel: 'functions'."
    return Message("system", [text])


def messages_of(
    conversation: list[ChatMessage], functions: Sequence[Mapping[str, Any]], *, continued: bool
) -> list[Message]:
    """Return all that follows the system message. With `continued`, the last one is unfinished."""
    first = conversation[0]
    is_instructed = first["role"] in _INSTRUCTING_ROLES
    instructions = _texts(first) if is_instructed else []
    messages = []
    if any(instructions) or functions:
        messages.append(_developer_message(instructions, functions))
    names: dict[str | None, str] = {}  # of the calls so far, by id
    for index, each in enumerate(conversation):
        if index or not is_instructed:
            messages += _converted(each, index, names)
    if continued:
        messages += _opened(conversation[-1])
    # The model was trained to see its reasoning only until it has given a final answer.
    finished = messages[:-1] if continued else messages
    finals = [index for index, each in enumerate(finished) if each.channel == "final"]
    answered = max(finals, default=-1)
    return [each for at, each in enumerate(messages) if at > answered or each.channel != "analysis"]


def _converted(message: ChatMessage, index: int, names: dict[str | None, str]) -> Iterator[Message]:
    texts = _texts(message)
    match message["role"]:
        case "user":
            yield Message("user", texts)
        case "assistant":
            yield from _assistant_messages(message, names)
        case "tool":
            name = names.get(message.get("tool_call_id")) or _own_name(message, index)
            yield Message(FUNCTIONS + name, ["".join(texts)], "commentary", "assistant")
        case "system" | "developer":
            if texts:
                yield _developer_message(texts, ())
        case role:
            raise RequestError(
                f"messages[{index}] has the role {reprlib.repr(role)}, which this model does not "
                "know. Use system, developer, user, assistant or tool."
            )


def _own_name(result: ChatMessage, index: int) -> str:
    """Return the name in a result whose call is not in the chat, as when a client has cut that."""
    return checks.text(f"messages[{index}].name", result.get("name", ""))


def _assistant_messages(message: ChatMessage, names: dict[str | None, str]) -> Iterator[Message]:
    texts, calls = _texts(message), message.get("tool_calls", ())
    if calls and any(texts):  # a preamble, which vLLM puts before the reasoning
        yield Message("assistant", ["".join(texts)], "commentary")
    if message.get("reasoning"):
        yield Message("assistant", [message["reasoning"]], "analysis")
    if not calls and any(texts):
        yield Message("assistant", texts, "final")
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        names[call.get("id")] = name
        yield Message("assistant", [_as_text(arguments)], "commentary", FUNCTIONS + name)


def _opened(last: ChatMessage) -> list[Message]:
    """Return the message to go on from, if the chat's last one is empty and so has made none."""
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise RequestError(
            "With this model, continue_final_message needs the last message to be the "
            "assistant's, with no tool calls."
        )
    is_empty = not (any(_texts(last)) or last.get("reasoning"))
    return [Message("assistant", [], "final")] if is_empty else []


def _developer_message(instructions: list[str], functions: Sequence[Mapping[str, Any]]) -> Message:
    sections = [f"# Instructions\n\n{''.join(instructions)}"] if instructions else []
    if functions:
        sections.append(tools_section(functions))
    return Message("developer", ["\n\n".join(sections)])


def _texts(message: ChatMessage) -> list[str]:
    return [part["text"] for part in message["content"] if "text" in part]


def _as_text(arguments: Any) -> str:
    if isinstance(arguments, str | None):
        return arguments or ""
    try:
        return json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"A tool call's arguments are not valid JSON: {error}.") from None
