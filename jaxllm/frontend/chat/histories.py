"""Rewrites a conversation in fewer kinds of turns, for templates with rules on their order.

OpenAI's API has no such rules, so agents send what those templates refuse or pass over.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from jaxllm.frontend.chat.messages import Message

_INSTRUCTING_ROLES = ("system", "developer")


def arrangements(conversation: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation as it is, then in ever simpler forms. Contents are lists of parts."""
    yield conversation
    tried = [conversation]
    for steps in (
        (_one_call_a_turn,),
        (_one_system_message,),
        (_one_system_message, _alternating),
        (_one_system_message, _alternating, _one_call_a_turn),
        (_one_system_message, _system_as_user, _alternating),
    ):
        plainer = conversation
        for step in steps:
            plainer = step(plainer)
        if plainer not in tried:
            tried.append(plainer)
            yield plainer


def with_calls_as_text(message: Message) -> Message:
    """Append a message's tool calls to its text as JSON lines, for templates that omit them."""
    if "tool_calls" not in message:
        return message
    lines = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    calls = {"content": [{"type": "text", "text": "\n".join(lines)}]}
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _merged_parts([message, calls])}


def _one_system_message(conversation: list[Message]) -> list[Message]:
    moved = [each for each in conversation if each["role"] in _INSTRUCTING_ROLES]
    has_image = any("text" not in part for each in moved for part in each["content"])
    if not moved or has_image:  # images must stay in their order
        return conversation
    rest = [each for each in conversation if each["role"] not in _INSTRUCTING_ROLES]
    return [_merged(moved), *rest]


def _system_as_user(conversation: list[Message]) -> list[Message]:
    first, *rest = conversation
    return (
        [first | {"role": "user"}, *rest] if first["role"] in _INSTRUCTING_ROLES else conversation
    )


def _alternating(conversation: list[Message]) -> list[Message]:
    plainer = []
    for role, run in groupby(conversation, lambda message: message["role"]):
        messages = list(run)
        plainer += [_merged(messages)] if role in ("user", "assistant") else messages
    return plainer


def _one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """Split parallel calls, so that each result follows a turn with only its own call."""
    plainer: list[Message] = []
    index = 0
    while index < len(conversation):
        message = conversation[index]
        index += 1
        calls = message.get("tool_calls", [])
        results = conversation[index : index + len(calls)]
        if len(calls) < 2 or [each["role"] for each in results] != ["tool"] * len(calls):
            plainer.append(message)
            continue
        by_id = {call.get("id"): call for call in calls}
        answered = [result.get("tool_call_id") for result in results]
        if len(by_id) == len(calls) and by_id.keys() == set(answered):
            calls = [by_id[each] for each in answered]
        for call, result in zip(calls, results, strict=True):
            plainer += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": []}
        index += len(calls)
    return plainer


def _merged(messages: list[Message]) -> Message:
    """Merge messages into one, with a blank line between their texts."""
    if len(messages) == 1:
        return messages[0]
    merged = messages[0] | {"content": _merged_parts(messages)}
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if reasoning := "\n\n".join(each["reasoning"] for each in messages if each.get("reasoning")):
        merged |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return merged


def _merged_parts(messages: list[Message]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    all_parts = (part for message in messages for part in message["content"])
    for is_text, run in groupby(all_parts, lambda part: "text" in part):
        if is_text:
            texts = filter(None, (part["text"] for part in run))
            parts.append({"type": "text", "text": "\n\n".join(texts)})
        else:
            parts += run
    return parts
