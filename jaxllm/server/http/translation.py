"""What the protocols that are translated to a chat completion share: Responses and Messages."""

import base64
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from jaxllm.frontend import Overflow
from jaxllm.frontend.chat.messages import MAX_MESSAGES, parse_arguments
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.openai import conversations, fields
from jaxllm.server.service import Service
from jaxllm.types.errors import RequestError

# These mean what they do in a chat completion.
_CHAT_FIELDS = (
    *("model", "stream", "priority", "cache_salt", "structured_outputs", "include_reasoning"),
    *(name for name in fields.Sampling.__struct_fields__ if name not in ("n", "prompt_logprobs")),
)
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "mm_processor_kwargs")
_INSTRUCTING_ROLES = ("system", "developer")
_PACKED = "jaxllm."


class Translator:
    """Builds the fields of a chat completion from another protocol's. It is thread-safe."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def chat(self, document: Json, **translated: Any) -> fields.Chat:
        """Move the fields that a chat has too out of the document, and add the translated ones."""
        return fields.take(fields.Chat, _moved(document, _CHAT_FIELDS, translated))

    def conversation(self, document: Json, **translated: Any) -> fields.Conversation:
        return fields.take(fields.Conversation, _moved(document, _TEMPLATE_FIELDS, translated))

    def keep_in_order(self, conversation: fields.Conversation) -> None:
        """Make later instructions the user's, if the template would take them only at the start.

        Agents add some in each turn. Moved to the start, they would make the cache miss every time.
        """
        has_begun = False
        for message in conversation.messages:
            if message["role"] not in _INSTRUCTING_ROLES:
                has_begun = True
            elif has_begun and not self._takes_late_instructions:
                message["role"] = "user"

    def count_tokens(self, request: fields.Chat, conversation: fields.Conversation) -> int:
        self._service.adapter_for(request.model)
        self.keep_in_order(conversation)
        return len(conversations.prompt(self._service, conversation, Overflow.KEEP_ALL).token_ids)

    @cached_property
    def _takes_late_instructions(self) -> bool:
        turns = [("user", "Hi"), ("assistant", "EARLIER"), ("system", "LATER"), ("user", "Hi")]
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            prompt = conversations.prompt(self._service, fields.Conversation(messages=messages))
        except RequestError:
            return False
        return "LATER" in (prompt.text or "").partition("EARLIER")[2]


def _moved(document: Json, names: tuple[str, ...], translated: Json) -> Json:
    given = {name: document.pop(name, None) for name in names}
    return given | {name: value for name, value in translated.items() if value is not None}


def invalid(place: str, problem: str) -> HttpError:
    """Return the error for a value at a place in the request, such as `input[2].content`."""
    return HttpError(400, f"{place} {problem}", param=place)


def converted[T](place: str, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise invalid(place, f"is invalid: {str(error).replace('`$', f'`{place}')}.") from None


def by_type[T](
    place: str, value: Any, kinds: Mapping[str, type[T]], *, default: str = "", advice: str = ""
) -> T:
    """Convert an object to the struct that its `type` names."""
    if not isinstance(value, dict):
        raise invalid(place, f"must be an object; got {reprlib.repr(value)}.")
    name = value.get("type") or default
    if not isinstance(name, str) or name not in kinds:
        problem = f"has the type {reprlib.repr(name)}, but this server takes {', '.join(kinds)}."
        raise invalid(place, f"{problem} {advice}".rstrip())
    return converted(place, value, kinds[name])


def check_length(place: str, entries: list[Any]) -> None:
    if len(entries) > MAX_MESSAGES:
        raise invalid(place, f"may have at most {MAX_MESSAGES} entries; got {len(entries)}.")


def refuse_given(document: Json, advice: Mapping[str, str]) -> None:
    """Refuse each of these fields that asks for something, and drop those that are empty."""
    for name, way_out in advice.items():
        if document.pop(name, None):
            raise invalid(name, f"is not supported here. {way_out}")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    function = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parsed_arguments(text: str) -> Json:
    """Parse a call's arguments as a template is given them: to an object, even if malformed."""
    call = function_call("", "", text)
    parse_arguments([{"tool_calls": [call]}])
    return call["function"]["arguments"]


def packed_reasoning(text: str) -> str:
    """Encode reasoning for an opaque field that clients send back. It is not a secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpacked_reasoning(packed: str | None) -> str:
    """Return the reasoning in such a field, or nothing if another server filled it."""
    if packed and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""
