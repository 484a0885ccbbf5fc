"""OpenAI's chat messages, checked and put in the shape that templates expect."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxllm.frontend.chat.call_ids import as_mistral_id
from jaxllm.frontend.media import Kind, Video
from jaxllm.types import checks
from jaxllm.types.errors import RequestError

MAX_MESSAGES = 65536

# The key that holds the text, for each type of content part that has some.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_KEYS = {"image_url": "image_url", "input_image": "image_url", "image_pil": "image_pil"}
_IMAGE_KEYS |= {"image": "image", "video": "video"}  # as transformers has them
_IMAGE_KEYS["video_url"] = "video_url"
_AUDIO_TYPES = ("audio", "audio_url", "input_audio")
_REASONING_KEYS = ("reasoning", "reasoning_content")  # clients and templates use either
_UNPARSED_KEY = "unparsed_arguments"

type Message = dict[str, Any]


def checked_messages(messages: Any) -> tuple[list[Message], list[Any]]:
    """Return checked copies of the messages, with lists of parts as content, and their media."""
    if not _list("messages", messages):
        raise RequestError("messages is empty: a conversation needs at least one message.")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"messages may have at most {MAX_MESSAGES} entries; got {len(messages)}."
        )
    copies = [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    # A template sees only that there is an image or a video.
    parts = (part for message in copies for part in message["content"])
    return copies, [part.pop("image") for part in parts if "image" in part]


def image_key(part: Any) -> str | None:
    """Return the key that holds a content part's image or video, or None for any other value."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type")
    if kind is None:  # vLLM lets an image's key stand for its type
        return next((key for key in _IMAGE_KEYS.values() if key in part), None)
    return _IMAGE_KEYS.get(kind) if isinstance(kind, str) else None


def joined(parts: list[dict[str, str]], placeholder: Callable[[Kind], str]) -> str:
    """Join parts into one string. As in vLLM, media that the text does not place go first."""
    texts = [part["text"] for part in parts if "text" in part]
    for kind in ("video", "image"):
        if count := sum(part["type"] == kind for part in parts):
            mark = placeholder(kind)
            texts[:0] = [mark] * (count - sum(text.count(mark) for text in texts))
    return "\n".join(texts)


def parse_arguments(conversation: list[Message]) -> None:
    """Replace the text of each call's arguments by the mapping that templates need."""
    for message in conversation:
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"] or {}
            call["function"]["arguments"] = _parsed(given) if isinstance(given, str) else given


def use_mistral_ids(conversation: list[Message]) -> None:
    """Rewrite tool call ids in Mistral's form, so that another model's conversation can go on."""
    for message in conversation:
        for holder in (message, *message.get("tool_calls", ())):
            key = "tool_call_id" if holder is message else "id"
            if holder.get(key) is not None:
                holder[key] = as_mistral_id(holder[key])


def _message(name: str, given: Any) -> Message:
    # Templates test `"tool_calls" in message`, so a null or empty one must not be there.
    message = {key: value for key, value in _dict(name, given).items() if value is not None}
    calls = _list(f"{name}.tool_calls", message.pop("tool_calls", []))
    if not (role := checks.text(f"{name}.role", message.get("role"))):
        raise RequestError(f"{name}.role is empty. Use system, user, assistant or tool.")
    # OpenAI's earlier names for a call and its result.
    if (function := message.pop("function_call", None)) and not calls:
        calls = [{"function": function}]
    if role == "function":
        message["role"] = "tool"
    if message.get("audio"):
        raise RequestError(f"{name}.audio is not supported. Send its transcript as the content.")
    if "tool_call_id" in message:
        checks.text(f"{name}.tool_call_id", message["tool_call_id"])

    content = message.get("content", [])
    if message.get("refusal") and not content:
        content = checks.text(f"{name}.refusal", message["refusal"])
    parts = _parts(f"{name}.content", content)
    message["content"] = [part for part in parts if "thought" not in part]
    thoughts = [part["thought"] for part in parts if "thought" in part]
    if (reasoning := _reasoning(name, message, thoughts)) is not None:
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    # A client that drops nulls sends an empty answer back as its role alone.
    is_empty_answer = role == "assistant" and not any(given[key] for key in given if key != "role")
    if "content" not in given and not (parts or calls or reasoning or is_empty_answer):
        raise RequestError(f"{name} has no content; its keys are {reprlib.repr(list(given))}.")
    if thoughts and role != "assistant":
        raise RequestError(f"{name} has a part with reasoning, which only an assistant's may have.")
    if calls:
        message["tool_calls"] = [
            _tool_call(f"{name}.tool_calls[{index}]", call) for index, call in enumerate(calls)
        ]
    return message


def _reasoning(name: str, message: Message, thoughts: list[str]) -> str | None:
    """Return a message's reasoning: the first of the fields for it that is not empty."""
    keys = [key for key in _REASONING_KEYS if key in message]
    texts = [checks.text(f"{name}.{key}", message[key]) for key in keys]
    return next(filter(None, texts), "\n".join(thoughts)) if keys or thoughts else None


def _parts(name: str, content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [_part(name, content)]
    parts = _list(name, content, "a string or a list of parts")
    return [_part(f"{name}[{index}]", part) for index, part in enumerate(parts)]


def _part(name: str, part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": checks.text(name, part)}
    kind = _dict(name, part).get("type")
    if isinstance(kind, str) and (key := _TEXT_KEYS.get(kind)):
        return {"type": "text", "text": checks.text(f"{name}.{key}", part.get(key))}
    if kind in ("thinking", "reasoning"):
        return {"thought": _thought(f"{name}.{kind}", part.get(kind, part.get("text")))}
    if key := image_key(part):
        given = _image(name, key, part.get(key))
        if key.startswith("video"):
            return {"type": "video", "image": Video(given)}
        return {"type": "image", "image": given}
    if kind in _AUDIO_TYPES:
        raise RequestError(f"{name} is audio, which jaxllm runs on no model. Send its transcript.")
    raise RequestError(
        f"{name} has type {reprlib.repr(kind)}, but jaxllm takes only text, images and videos. "
        'Send parts like {"type": "text", "text": ...} and '
        '{"type": "image_url", "image_url": {"url": ...}}.'
    )


def _thought(name: str, given: Any) -> str:
    if isinstance(given, list):  # as Mistral's API has it
        return "".join(checks.text(name, _dict(name, part).get("text")) for part in given)
    return checks.text(name, given)


def _image(name: str, key: str, given: Any) -> Any:
    if key in ("image_pil", "image", "video"):
        if given is None:
            raise RequestError(
                f"{name} holds no image. Put one in {key}, or send an image_url part."
            )
        return given
    url = given.get("url") if isinstance(given, Mapping) else given
    if not isinstance(url, str):
        raise RequestError(f'{name}.{key} must be {{"url": text}}; got {reprlib.repr(given)}.')
    return url


def _tool_call(name: str, call: Any) -> dict[str, Any]:
    function = _dict(f"{name}.function", _dict(name, call).get("function"))
    if isinstance(arguments := function.get("arguments"), str):
        checks.text(f"{name}.function.arguments", arguments)
    checks.text(f"{name}.function.name", function.get("name"))
    if call.get("id") is not None:
        checks.text(f"{name}.id", call["id"])
    # Templates print this whole, so it gets the order that models know, and no key of a client's.
    function = {"name": function["name"], "arguments": arguments}
    return {**call, "type": call.get("type") or "function", "function": function}


def _parsed(arguments: str) -> dict[str, Any]:
    """Parse a call's arguments to a mapping, even if they are malformed."""
    with suppress(ValueError, RecursionError):
        parsed = json.loads(arguments.strip() or "{}", strict=False)
        json.dumps(parsed, ensure_ascii=False).encode()  # half of an escaped pair is not text
        if isinstance(parsed, dict | None):
            return parsed or {}
    return {_UNPARSED_KEY: arguments}


def _list(name: str, value: Any, expected: str = "a list") -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise RequestError(f"{name} must be {expected}; got {reprlib.repr(value)}.")
    return value


def _dict(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must be a dict; got {reprlib.repr(value)}.")
    return value
