"""Converts gRPC requests to the frontend's prompts and sampling parameters."""

import json
from collections.abc import Callable, Sized
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxllm.frontend import Frontend, Generation, Overflow, Prompt
from jaxllm.frontend.chat.messages import MAX_MESSAGES
from jaxllm.frontend.tools import AnswerParser
from jaxllm.frontend.tools.definitions import MAX_TOOLS, MAX_TOOLS_CHARACTERS
from jaxllm.server import chats
from jaxllm.server.options import ServerOptions
from jaxllm.server.service import MAX_DETOKENIZED_IDS, Service
from jaxllm.server.truncation import overflow_for, truncate
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import AdapterRef
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import MAX_CONSTRAINT_CHARACTERS
from jaxllm.v1 import inference_pb2 as pb

MAX_PARTS = 65536  # in all of a chat's messages, with their tool calls

_TOOL_MODES = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}


class UnknownFieldError(RequestError):
    """The client was built from a later version of the .proto."""


class StartedRequest(NamedTuple):
    generation: Generation
    new_parser: Callable[[], AnswerParser] | None  # for a chat
    hides_reasoning: bool


def start(service: Service, request: pb.GenerateRequest) -> StartedRequest:
    frontend, options, chat = service.frontend, service.options, request.chat
    params = sampling_params(frontend, request.sampling)  # first, as these are quicker to refuse
    _adapter(service, request)
    keep_first = request.truncation_side == pb.TRUNCATION_SIDE_RIGHT
    overflow = overflow_for(_if_set(request, "truncate_prompt_tokens"), keep_first=keep_first)
    tokenized, new_parser = prompt(frontend, options, request, overflow), None
    if request.HasField("chat"):
        _, last_text = chats.final_turn([_chat_message(chat.messages[-1])])
        params, new_parser = chats.plan(
            options,
            params,
            tokenized,
            tools=_tools(chat),
            tool_choice=_tool_choice(chat),
            parallel_tool_calls=_if_set(chat, "parallel_tool_calls"),
            continued=last_text if chat.continue_final_message else None,
        )
    shows_reasoning = _if_set(chat, "include_reasoning") is not False
    hides = chats.splits_reasoning(options, tokenized) and not shows_reasoning
    tokenized = _truncate(frontend, request, tokenized, params.max_tokens)
    # Again, as the name may be given to another adapter while a long prompt is tokenized.
    generation = frontend.start(tokenized, params, _adapter(service, request))
    frontend.prioritize([generation], request.priority)
    return StartedRequest(generation, new_parser, hides)


def image_urls(request: pb.GenerateRequest | pb.TokenizeRequest) -> list[str]:
    """Return the URL of each image, which is empty for one that is sent as data."""
    messages = islice(request.chat.messages, MAX_MESSAGES)
    parts = islice(chain.from_iterable(message.parts.parts for message in messages), MAX_PARTS)
    images = chain(request.images, (part.image for part in parts if part.HasField("image")))
    return [image.url for image in islice(images, MAX_PARTS)]


def sampling_params(frontend: Frontend, message: pb.SamplingParams) -> SamplingParams:
    refuse_unknown_fields(message)
    given = {field.name: value for field, value in message.ListFields()}
    given["max_tokens"] = frontend.config.capped(given.get("max_tokens"))
    if "structured_outputs" in given:
        given["structured_outputs"] = _structured_outputs(message.structured_outputs)
    return frontend.default_sampling_params(**given)


def prompt(
    frontend: Frontend,
    options: ServerOptions,
    request: pb.GenerateRequest | pb.TokenizeRequest,
    overflow: Overflow = Overflow.REFUSE,
) -> Prompt:
    refuse_unknown_fields(request)
    kind = request.WhichOneof("prompt")
    if kind is None:
        names = [field.name for field in request.DESCRIPTOR.oneofs_by_name["prompt"].fields]
        raise RequestError(f"The request has no prompt. Set one of: {', '.join(names)}.")
    _refuse_more_than(MAX_PARTS, "images", request.images)
    images = [_image(image) for image in request.images]
    settings = _as_dict("mm_processor_kwargs", request.mm_processor_kwargs)
    if kind == "text":
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        return frontend.from_text(
            request.text, images, settings, add_special_tokens=special, overflow=overflow
        )
    if request.add_special_tokens:
        raise RequestError(f"add_special_tokens applies to a text prompt, not to {kind}.")
    if kind == "chat":
        if images:
            raise RequestError("images is not for a chat. Put them in its messages' parts.")
        return _chat_prompt(frontend, options, request.chat, settings, overflow)
    assert isinstance(request, pb.GenerateRequest)
    refuse_unknown_fields(request.token_ids)
    # Not copied: `start` does that once it has checked the length.
    return frontend.from_token_ids(Prompt(cast(list[int], request.token_ids.ids)), images, settings)


def decode(frontend: Frontend, request: pb.DetokenizeRequest) -> str:
    refuse_unknown_fields(request)
    _refuse_more_than(MAX_DETOKENIZED_IDS, "token_ids", request.token_ids)
    return frontend.decode(np.asarray(request.token_ids).tolist())  # far quicker than list()


def refuse_unknown_fields(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        raise UnknownFieldError(
            f"This server does not know field {unknown[0].field_number} of "
            f"{message.DESCRIPTOR.full_name}. Leave it unset, or upgrade the server."
        )


def _refuse_more_than(limit: int, name: str, entries: Sized) -> None:
    """Refuse too many entries before they are converted, which would hold up every stream."""
    if len(entries) > limit:
        raise RequestError(f"{name} may have at most {limit} entries; got {len(entries)}.")


def _if_set(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _truncate(
    frontend: Frontend, request: pb.GenerateRequest, whole: Prompt, max_tokens: int | None
) -> Prompt:
    side, context = request.truncation_side, frontend.config.max_model_len
    if side not in pb.TruncationSide.values():
        raise UnknownFieldError(f"This server does not know truncation_side {side}.")
    if not request.HasField("truncate_prompt_tokens"):
        return whole
    kept = checks.integer("truncate_prompt_tokens", request.truncate_prompt_tokens, -1, context - 1)
    if kept == -1:
        named = max_tokens if request.sampling.HasField("max_tokens") else None
        kept = context - (named if named and named < context else 1)
    return truncate(whole, kept, keep_first=side == pb.TRUNCATION_SIDE_RIGHT)


def _adapter(service: Service, request: pb.GenerateRequest) -> AdapterRef | None:
    if not request.adapter:
        return service.adapter_for(request.model)
    if request.model:
        raise RequestError("Set model or adapter, not both. Either can name an adapter.")
    return service.adapters.get(request.adapter)


def _structured_outputs(message: pb.StructuredOutputs) -> dict[str, Any]:
    refuse_unknown_fields(message)
    given = {field.name: value for field, value in message.ListFields()}
    if "choice" in given:
        refuse_unknown_fields(message.choice)
        _refuse_more_than(MAX_CONSTRAINT_CHARACTERS, "choice", message.choice.values)
        given["choice"] = list(message.choice.values)
    return given


def _chat_prompt(
    frontend: Frontend,
    options: ServerOptions,
    chat: pb.Chat,
    mm_processor_kwargs: dict[str, Any],
    overflow: Overflow,
) -> Prompt:
    refuse_unknown_fields(chat)
    _refuse_more_than(MAX_MESSAGES, "messages", chat.messages)
    parts = sum(len(message.parts.parts) + len(message.tool_calls) for message in chat.messages)
    if parts > MAX_PARTS:
        raise RequestError(f"A chat may have at most {MAX_PARTS} parts and calls; got {parts}.")
    return chats.render(
        frontend,
        options,
        [_chat_message(message) for message in chat.messages],
        add_generation_prompt=_if_set(chat, "add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
        tools=_tools(chat),
        variables=_as_dict("chat_template_kwargs", chat.chat_template_kwargs),
        mm_processor_kwargs=mm_processor_kwargs,
        overflow=overflow,
    )


def _tools(chat: pb.Chat) -> list[dict[str, Any]]:
    _refuse_more_than(MAX_TOOLS, "tools", chat.tools)
    if (size := sum(len(tool.parameters) for tool in chat.tools)) > MAX_TOOLS_CHARACTERS:
        raise RequestError(f"tools may have at most {MAX_TOOLS_CHARACTERS} characters; got {size}.")
    tools = []
    for index, tool in enumerate(chat.tools):
        refuse_unknown_fields(tool)
        function = {field.name: value for field, value in tool.ListFields()}
        if tool.parameters:
            try:
                function["parameters"] = json.loads(tool.parameters)
            except (ValueError, RecursionError) as error:
                raise RequestError(
                    f"tools[{index}].parameters is no valid JSON: {error}."
                ) from None
        tools.append({"type": "function", "function": function})
    return tools


def _tool_choice(chat: pb.Chat) -> str | dict[str, Any]:
    if chat.HasField("tool_name"):
        return {"type": "function", "function": {"name": chat.tool_name}}
    if chat.tool_mode not in _TOOL_MODES:
        raise UnknownFieldError(f"This server does not know tool_mode {chat.tool_mode}.")
    return _TOOL_MODES[chat.tool_mode]


def _chat_message(message: pb.ChatMessage) -> dict[str, Any]:
    refuse_unknown_fields(message)
    content: str | list[Any] = message.content
    if message.HasField("parts"):
        refuse_unknown_fields(message.parts)
        content = [_part(part) for part in message.parts.parts]
    extras = {
        "tool_calls": [_tool_call(call) for call in message.tool_calls],
        "reasoning": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {name: value for name, value in extras.items() if value}
    return {"role": message.role, "content": content, **given}


def _tool_call(call: pb.ToolCall) -> dict[str, Any]:
    refuse_unknown_fields(call)
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _part(part: pb.ContentPart) -> str | dict[str, Any]:
    refuse_unknown_fields(part)
    if part.WhichOneof("kind") is None:
        raise RequestError("A part of a message is empty. Set its text or its image.")
    return part.text if part.HasField("text") else {"image_pil": _image(part.image)}


def _image(image: pb.Image) -> bytes | str:
    refuse_unknown_fields(image)
    if image.WhichOneof("source") is None:
        raise RequestError("An image is empty. Set its data or its url.")
    return image.url if image.HasField("url") else image.data


def _as_dict(name: str, struct: Struct) -> dict[str, Any]:
    if not struct.fields:
        return {}
    try:
        return json.loads(json_format.MessageToJson(struct), parse_float=_number)
    except (ValueError, json_format.Error) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None


def _number(text: str) -> int | float:
    """Parse a Struct's number. It has only floats, but a template needs 3 and not 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
