"""Writes a conversation to the tokens that mistral-common gives, for each version of its format.

Each text is tokenized alone and never yields a special token, so no message can forge another.
"""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jaxllm.frontend.chat.messages import Message
from jaxllm.types.errors import RequestError

VERSIONS = (3, 7, 11, 13)

type Parts = list[str | int]  # texts, and the ids of special tokens

_INSTRUCTING_ROLES = ("system", "developer")


@dataclass(frozen=True)
class PromptWriter:
    version: int
    token: Callable[[str], int]  # a special token's id

    def write(
        self, conversation: list[Message], tools: Sequence[Mapping[str, Any]], *, continued: bool
    ) -> Parts:
        """With `continued`, the last message is left unfinished."""
        turns = [(role, list(each)) for role, each in groupby(conversation, lambda m: m["role"])]
        others = (part for m in conversation if m["role"] != "user" for part in m["content"])
        if any("text" not in part for part in others):
            raise RequestError("In this model's format, only a user's message may hold an image.")
        if continued and turns[-1][0] != "assistant":
            raise RequestError("continue_final_message needs the assistant's message last.")
        instructions = ""
        if self.version < 7:  # which has no system turn, and begins with the user's
            instructions = _text(m for m in conversation if m["role"] in _INSTRUCTING_ROLES)
            turns = [turn for turn in turns if turn[0] not in _INSTRUCTING_ROLES]
            if not turns or turns[0][0] != "user":
                turns.insert(0, ("user", []))
        users = [index for index, (role, _) in enumerate(turns) if role == "user"]
        if tools and not users:
            raise RequestError("This model's format puts tools before a user's message. Add one.")

        parts: Parts = [self.token("<s>")]
        calls: list[Any] = []  # of the assistant's latest turn
        for index, (role, messages) in enumerate(turns):
            if role == "user":
                if tools and index == users[0 if self.version >= 13 else -1]:
                    parts += self._between("AVAILABLE_TOOLS", _json(list(map(_tool, tools))))
                lead = f"{instructions}\n\n" if instructions and index == users[-1] else ""
                parts += self._between("INST", *self._content(messages, lead))
            elif role == "assistant":
                calls = [call for each in messages for call in each.get("tool_calls", ())]
                parts += [*self._said(messages), *self._calls(calls), self.token("</s>")]
            elif role == "tool":
                parts += self._results(messages, calls)
            elif role in _INSTRUCTING_ROLES:
                for message in messages:
                    parts += self._between("SYSTEM_PROMPT", _text([message]))
            else:
                raise RequestError(
                    f"A message has the role {reprlib.repr(role)}, which this model does not "
                    "know. Use system, developer, user, assistant or tool."
                )
        return parts[:-1] if continued else parts

    def _between(self, name: str, *inside: str | int) -> Parts:
        return [self.token(f"[{name}]"), *inside, self.token(f"[/{name}]")]

    def _content(self, messages: list[Message], lead: str) -> Parts:
        """Return a user's texts and images. A lone image after a text goes before it."""
        given = (part for message in messages for part in message["content"])
        parts: Parts = []
        for is_text, run in groupby(
            (p for p in given if p.get("text") != ""), lambda p: "text" in p
        ):
            if is_text:
                parts.append("\n\n".join(part["text"] for part in run))
            else:
                parts += [self.token("[IMG]") for _ in run]
        if all(isinstance(part, str) for part in parts):
            return [lead + _text(messages)]
        return [lead, *(parts[::-1] if len(parts) == 2 and isinstance(parts[0], str) else parts)]

    def _said(self, messages: list[Message]) -> Parts:
        if not any(message.get("reasoning") for message in messages):
            return [_text(messages).rstrip(" ")]
        parts: Parts = []
        run: list[Message] = []  # since the last thought
        for message in messages:
            if thought := message.get("reasoning"):
                parts += [_text(run), *self._between("THINK", thought)]
                run = []
            run.append(message)
        return [*parts, _text(run)]

    def _calls(self, calls: list[Any]) -> Iterator[str | int]:
        entries = [
            {"name": call["function"]["name"], "arguments": _parsed(call["function"]["arguments"])}
            | ({"id": call["id"]} if call.get("id") else {})
            for call in calls
        ]
        if self.version < 11:
            yield from (self.token("[TOOL_CALLS]"), _json(entries)) if entries else ()
            return
        for entry in entries:
            yield from (self.token("[TOOL_CALLS]"), entry["name"])
            if self.version < 13 and "id" in entry:
                yield from (self.token("[CALL_ID]"), entry["id"])
            yield from (self.token("[ARGS]"), _json(entry["arguments"]))

    def _results(self, messages: list[Message], calls: list[Any]) -> Iterator[str | int]:
        if self.version >= 11:  # from 13 on, only this order ties a result to its call
            places = {call.get("id"): index for index, call in enumerate(calls)}
            messages = sorted(messages, key=lambda m: places.get(m.get("tool_call_id"), len(calls)))
        for message in messages:
            text, call_id = _text([message]), message.get("tool_call_id", "")
            inside: Parts = [text]
            if self.version < 7:
                inside = [_json({"content": _parsed(text), "call_id": call_id})]
            elif self.version < 13:
                inside = [call_id, self.token("[TOOL_CONTENT]"), text]
            yield from self._between("TOOL_RESULTS", *inside)


def _text(messages: Iterable[Message]) -> str:
    texts = (part["text"] for message in messages for part in message["content"])
    return "\n\n".join(filter(None, texts))


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    given = tool["function"]
    function = {
        "name": given["name"],
        "description": given.get("description") or "",
        "parameters": given.get("parameters") or {},
    }
    return {"type": "function", "function": function}


def _parsed(given: Any) -> Any:
    """Return the value in a text of JSON. Any other text stands for itself."""
    try:
        value = json.loads(given) if given and isinstance(given, str) else given or {}
        _json(value).encode()  # half of an escaped pair is not text
    except (ValueError, RecursionError):
        return given
    return value


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"A tool call's arguments are not valid JSON: {error}.") from None
