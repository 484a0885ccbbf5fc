"""Translates the items of a Responses request to a chat's messages."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from jaxllm.server.http import translation
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.responses.tools import custom_arguments, function_name
from jaxllm.server.http.translation import by_type, image_part, invalid, text_part


class _Text(msgspec.Struct):
    text: str


class _Refusal(msgspec.Struct):
    refusal: str


class _Image(msgspec.Struct):
    image_url: str | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class _Reasoning(msgspec.Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(msgspec.Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    @property
    def arguments(self) -> str:
        return custom_arguments(self.input)


class _Output(msgspec.Struct):
    call_id: str
    output: str | list[Any]


_ITEMS: dict[str, type[Any]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
}
_PARTS: dict[str, type[Any]] = {
    "input_text": _Text,
    "output_text": _Text,
    "text": _Text,
    "refusal": _Refusal,
    "input_image": _Image,
}


def referred_id(item: Any) -> str | None:
    """Return the id of the stored item that this one stands for, if it is only a reference."""
    match item:
        case {"id": str(item_id), **rest} if rest in ({}, {"type": "item_reference"}):
            return item_id
    return None


def extend(messages: list[Json], items: Iterable[tuple[str, Any]]) -> None:
    """Add items, each with its place, to a chat. Those of the model's in a row are one message."""

    def answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for place, given in items:
        match item := by_type(place, given, _ITEMS, default="message"):
            case _Message(role="assistant"):
                answer()["content"] += _parts(f"{place}.content", item.content)
            case _Message():
                content = _parts(f"{place}.content", item.content)
                messages.append({"role": item.role, "content": content})
            case _Reasoning():
                if thought := _thought(item):
                    earlier = answer().get("reasoning")
                    answer()["reasoning"] = f"{earlier}\n{thought}" if earlier else thought
            case _FunctionCall() | _CustomCall():
                name = function_name(item.name, item.namespace)
                call = translation.function_call(item.call_id, name, item.arguments)
                answer()["tool_calls"].append(call)
            case _Output():
                content = _parts(f"{place}.output", item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})


def _thought(item: _Reasoning) -> str:
    return (
        "".join(part.text for part in item.content or ())
        or translation.unpacked_reasoning(item.encrypted_content)
        or "\n".join(part.text for part in item.summary or ())
    )


def _parts(place: str, content: str | list[Any]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(f"{place}[{index}]", part) for index, part in enumerate(content)]


def _part(place: str, given: Any) -> Json:
    part = by_type(place, given, _PARTS, advice="Send a file as its text, or as images.")
    if not isinstance(part, _Image):
        return text_part(part.text if isinstance(part, _Text) else part.refusal)
    if part.image_url is None:
        raise invalid(place, "needs an image_url, such as a data URL. This server keeps no files.")
    return image_part(part.image_url)
