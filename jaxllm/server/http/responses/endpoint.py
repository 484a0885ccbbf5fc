"""POST /v1/responses and /v1/responses/input_tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http import translation
from jaxllm.server.http.endpoint import KEY_INDEX, Json, JsonRequest
from jaxllm.server.http.errors import Failure
from jaxllm.server.http.openai import conversations, fields, sampling
from jaxllm.server.http.openai.chat import start_chat
from jaxllm.server.http.openai.endpoint import encode_error
from jaxllm.server.http.responses import items
from jaxllm.server.http.responses.reply import ResponseReply, response_id_of
from jaxllm.server.http.responses.store import Owner, ResponseStore, Stored
from jaxllm.server.http.responses.tools import Tools, chat_choice
from jaxllm.server.http.translation import Translator, invalid
from jaxllm.server.service import Service
from jaxllm.types import checks

_LOGPROBS = "Use /v1/chat/completions for log probabilities."
_REFUSED = {
    "background": "Stream the response.",
    "context_management": "Shorten the conversation in the client.",
    "conversation": "Use previous_response_id.",
    "prompt": "Send its text as instructions or input.",
    "top_logprobs": _LOGPROBS,
    # vLLM's.
    "enable_response_messages": "Leave it out.",
    "previous_input_messages": "Send them as input.",
    # A chat completion's.
    "messages": "Use input.",
    "max_tokens": "Use max_output_tokens.",
    "max_completion_tokens": "Use max_output_tokens.",
    "reasoning_effort": "Use reasoning.effort.",
    "response_format": "Use text.format.",
}
_WITHOUT_EFFECT = (
    *("access_programs", "background_options", "client_metadata", "image", "storage_routing"),
    "max_tool_calls",  # it counts only hosted tools
    "stream_options",
)


class _Text(msgspec.Struct):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Request(msgspec.Struct, kw_only=True):
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[str] = []
    metadata: dict[str, str] = {}
    truncation: Literal["auto", "disabled"] = "disabled"


class _Response(msgspec.Struct):
    output: list[dict[str, Any]]


@dataclass(frozen=True)
class _Translated:
    request: _Request
    owner: Owner
    history: list[Json]
    tools: Tools
    chat: fields.Chat
    conversation: fields.Conversation


class ResponsesEndpoint:
    COUNT_PATH: ClassVar[str] = "/input_tokens"

    def __init__(
        self, service: Service, checker: fields.FieldChecker, store: ResponseStore
    ) -> None:
        self._service, self._checker, self._store = service, checker, store
        self._translator = Translator(service)

    def parse(self, body: JsonRequest) -> ParsedRequest[Reply]:
        given = self._translated(body)
        return ParsedRequest(
            partial(self._reply, given),
            image_urls=conversations.image_urls(given.conversation),
            has_grammar=sampling.may_be_constrained(given.chat) or bool(given.tools.functions),
            cache_salt=given.chat.cache_salt,
        )

    def parse_count(self, body: JsonRequest) -> ParsedRequest[bytes]:
        given = self._translated(body)

        def count() -> bytes:
            tokens = self._translator.count_tokens(given.chat, given.conversation)
            return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": tokens})

        return ParsedRequest(count, conversations.image_urls(given.conversation))

    def error(self, failure: Failure) -> bytes:
        return encode_error(failure)

    def stream_error(self, reply: Reply, failure: Failure) -> bytes:
        assert isinstance(reply, ResponseReply)
        return reply.failure(failure)

    def _translated(self, body: JsonRequest) -> _Translated:
        with self._checker.checking(body.document) as document:
            body.assign_id(document.pop("request_id", None))
            request = _taken(document)
            owner, tools = body.http[KEY_INDEX], Tools(request.tools)
            history = self._history(request, owner)
            messages = list(map(dict, history))  # copies, as their roles may be changed
            if request.instructions:
                messages.insert(0, {"role": "system", "content": request.instructions})
            if not messages:
                raise invalid("input", "is missing or empty. Send a text, or a list of items.")
            chat = self._translator.chat(
                document,
                max_tokens=request.max_output_tokens,
                tool_choice=chat_choice(request.tool_choice),
                parallel_tool_calls=request.parallel_tool_calls,
                response_format=_response_format(request.text.format),
            )
            conversation = self._translator.conversation(
                document,
                messages=messages,
                tools=tools.functions or None,
                reasoning_effort=request.reasoning.effort,
            )
        return _Translated(request, owner, history, tools, chat, conversation)

    def _history(self, request: _Request, owner: Owner) -> list[Json]:
        """Return the whole conversation as a chat's messages, without the instructions."""
        messages: list[Json] = []
        if (previous := request.previous_response_id) is not None:
            stored = self._store.get(owner, previous, "previous_response_id")
            messages = msgspec.json.decode(stored.messages)
            items.extend(messages, (("previous_response_id", each) for each in _output_of(stored)))
        items.extend(messages, self._input_items(request, owner))
        return messages

    def _input_items(self, request: _Request, owner: Owner) -> Iterator[tuple[str, Any]]:
        """Yield each item with its place, and a stored one in place of a reference."""
        given = request.input
        new = [{"role": "user", "content": given}] if isinstance(given, str) else given
        translation.check_length("input", new)
        referred: dict[str, Json] = {}  # the items of the responses that were read
        used: set[str] = set()
        for index, item in enumerate(new):
            place = f"input[{index}]"
            if (item_id := items.referred_id(item)) is not None:
                if item_id not in referred:
                    stored = self._store.get(owner, response_id_of(item_id), place)
                    referred |= {each["id"]: each for each in _output_of(stored)}
                # A small request must not grow without bound.
                if item_id not in referred or item_id in used:
                    raise invalid(place, "refers to no stored item, or to one for a second time.")
                used.add(item_id)
                item = referred[item_id]
            yield place, item

    def _reply(self, given: _Translated) -> Reply:
        request, chat = given.request, given.chat
        self._translator.keep_in_order(given.conversation)
        started = start_chat(self._service, chat, given.conversation, needs_room=False)
        is_stored = request.store and self._store.max_bytes > 0
        sampler = started.generation.requests[0].sampler
        settings = {
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls,
            "previous_response_id": request.previous_response_id,
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "store": is_stored,
            "temperature": sampler.temperature,
            "text": {"format": request.text.format or {"type": "text"}},
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "top_p": sampler.top_p,
            "truncation": "disabled",
        }
        keep = None
        if is_stored:
            keep = partial(self._keep, given.owner, msgspec.json.encode(given.history))
        return ResponseReply(
            self._service,
            started,
            given.tools,
            settings,
            streamed=chat.stream,
            shows_reasoning=chat.include_reasoning,
            packs_reasoning="reasoning.encrypted_content" in request.include,
            keep=keep,
        )

    def _keep(self, owner: Owner, conversation: bytes, response_id: str, response: bytes) -> None:
        self._store.put(owner, response_id, Stored(conversation, response))


def _taken(document: Json) -> _Request:
    translation.refuse_given(document, _REFUSED)
    for name in _WITHOUT_EFFECT:
        document.pop(name, None)
    request = fields.take(_Request, document)
    if request.max_output_tokens is not None:
        checks.integer("max_output_tokens", request.max_output_tokens, 1)
    if "message.output_text.logprobs" in request.include:
        raise invalid("include", f"cannot have message.output_text.logprobs. {_LOGPROBS}")
    if request.text.verbosity not in (None, "medium"):
        raise invalid("text.verbosity", "is not supported. Ask for that in the instructions.")
    return request


def _response_format(given: Json | None) -> Json | None:
    if given is None or given.get("type") in ("text", "json_object"):
        return given
    if given.get("type") != "json_schema" or not isinstance(given.get("schema"), dict):
        raise invalid(
            "text.format",
            'must be of the type "text" or "json_object", or {"type": "json_schema", "name": ..., '
            '"schema": {...}}.',
        )
    return {"type": "json_schema", "json_schema": given}


def _output_of(stored: Stored) -> list[Json]:
    return msgspec.json.decode(stored.response, type=_Response).output
