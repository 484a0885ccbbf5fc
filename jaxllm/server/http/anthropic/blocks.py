"""Translates the messages of a request, and their content blocks, to a chat's."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from jaxllm.server.http import translation
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.translation import by_type, converted, image_part, invalid, text_part

# Claude Code begins its system prompt with this line. It varies, so the cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"
_NO_FILES = "This server keeps no files and reads no PDFs. Send the text, or images."

type Content = str | list[Any]


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = ""


class _Text(msgspec.Struct):
    text: str


class _Image(msgspec.Struct):
    source: dict[str, Any]


class _Base64(msgspec.Struct):
    media_type: str
    data: str


class _Url(msgspec.Struct):
    url: str


class _Citations(msgspec.Struct):
    enabled: bool = False


class _Document(msgspec.Struct):
    source: dict[str, Any]
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class _PlainText(msgspec.Struct):
    data: str


class _Blocks(msgspec.Struct):
    content: Content


class _SearchResult(msgspec.Struct):
    source: str
    title: str
    content: list[_Text]
    citations: _Citations | None = None


class _ToolReference(msgspec.Struct):
    tool_name: str


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: dict[str, Any]


class _Thinking(msgspec.Struct):
    thinking: str
    signature: str | None = None


class _Redacted(msgspec.Struct):
    """Reasoning that only Anthropic can read."""


type _Kinds = dict[str, type[Any]]

_PLAIN: _Kinds = {"text": _Text, "image": _Image}
_SHOWN: _Kinds = _PLAIN | {"document": _Document, "search_result": _SearchResult}
_IN_RESULT: _Kinds = _SHOWN | {"tool_reference": _ToolReference}
_USERS: _Kinds = _SHOWN | {"tool_result": _ToolResult}
_ASSISTANTS: _Kinds = {
    "text": _Text,
    "thinking": _Thinking,
    "redacted_thinking": _Redacted,
    "tool_use": _ToolUse,
}
_IMAGE_SOURCES: _Kinds = {"base64": _Base64, "url": _Url}
_DOCUMENT_SOURCES: _Kinds = {"text": _PlainText, "content": _Blocks}


def messages_of(system: Content, given: list[Any]) -> list[Json]:
    if not given:
        raise invalid("messages", "is empty: a conversation needs at least one message.")
    translation.check_length("messages", given)
    messages = list(_system_messages("system", system))
    for index, each in enumerate(given):
        message = converted(f"messages[{index}]", each, _Message)
        translate = {"system": _system_messages, "user": _user_messages, "assistant": _answers}
        messages += translate[message.role](f"messages[{index}].content", message.content)
    return messages


def _blocks(place: str, content: Content, kinds: _Kinds) -> Iterator[tuple[str, Any]]:
    if isinstance(content, str):
        yield place, _Text(content)
        return
    for index, block in enumerate(content):
        yield f"{place}[{index}]", by_type(f"{place}[{index}]", block, kinds)


def _system_messages(place: str, content: Content) -> Iterator[Json]:
    texts = [block.text for _, block in _blocks(place, content, {"text": _Text})]
    texts = [
        each.partition("\n")[2] if each.startswith(_BILLING_HEADER) else each for each in texts
    ]
    if any(texts):
        yield {"role": "system", "content": [text_part(text) for text in texts if text]}


def _user_messages(place: str, content: Content) -> Iterator[Json]:
    """Yield a message for each tool's result, and then one with all else."""
    parts, has_results = [], False
    for at, block in _blocks(place, content, _USERS):
        if not isinstance(block, _ToolResult):
            parts += _parts(at, block)
            continue
        result = _all_parts(f"{at}.content", block.content or "", _IN_RESULT)
        if block.is_error:  # templates have no field for it
            result.insert(0, text_part("Error:"))
        has_results = True
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
    if parts or not has_results:
        yield {"role": "user", "content": parts}


def _answers(place: str, content: Content) -> Iterator[Json]:
    parts, calls, thoughts = [], [], []
    for _, block in _blocks(place, content, _ASSISTANTS):
        match block:
            case _Text():
                parts.append(text_part(block.text))
            case _Thinking():
                thoughts.append(block.thinking or translation.unpacked_reasoning(block.signature))
            case _ToolUse():
                arguments = msgspec.json.encode(block.input).decode()
                calls.append(translation.function_call(block.id, block.name, arguments))
    reasoning = "\n".join(filter(None, thoughts)) or None
    yield {"role": "assistant", "content": parts, "tool_calls": calls, "reasoning": reasoning}


def _all_parts(place: str, content: Content, kinds: _Kinds) -> list[Json]:
    return [part for each in _blocks(place, content, kinds) for part in _parts(*each)]


def _parts(place: str, block: Any) -> list[Json]:
    match block:
        case _Document(citations=_Citations(True)) | _SearchResult(citations=_Citations(True)):
            raise invalid(f"{place}.citations", "is not supported. Ask for quotes in the prompt.")
        case _Document():
            source = by_type(f"{place}.source", block.source, _DOCUMENT_SOURCES, advice=_NO_FILES)
            content = source.data if isinstance(source, _PlainText) else source.content
            head = [text_part(each) for each in (block.title, block.context) if each]
            return head + _all_parts(f"{place}.source.content", content, _PLAIN)
        case _SearchResult():
            texts = (block.title, block.source, *(each.text for each in block.content))
            return list(map(text_part, texts))
        case _Image():
            source = by_type(f"{place}.source", block.source, _IMAGE_SOURCES, advice=_NO_FILES)
            if isinstance(source, _Url):
                return [image_part(source.url)]
            return [image_part(f"data:{source.media_type};base64,{source.data}")]
        case _ToolReference():  # the model is shown all tools from the start
            return [text_part(block.tool_name)]
    return [text_part(block.text)]
