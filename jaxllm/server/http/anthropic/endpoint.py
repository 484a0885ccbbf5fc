"""POST /v1/messages and /v1/messages/count_tokens."""

import json
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Literal

import msgspec

from jaxllm.frontend.tools import REASONING_PARSERS
from jaxllm.progress import log
from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http import translation
from jaxllm.server.http.anthropic import blocks
from jaxllm.server.http.anthropic.reply import MessageReply
from jaxllm.server.http.endpoint import Json, JsonRequest
from jaxllm.server.http.errors import Failure
from jaxllm.server.http.openai import conversations, fields, sampling
from jaxllm.server.http.openai.chat import start_chat
from jaxllm.server.http.translation import Translator, by_type, invalid
from jaxllm.server.service import Service
from jaxllm.types import checks

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HOSTED = "It runs no tool itself. Leave this one out, or give it an input_schema and no type."
_REFUSED = {
    "compaction": "Shorten the conversation in the client.",
    "container": "This server runs no code.",
    "mcp_servers": "Connect to them in the client, and send their tools.",
    "thread": "Send the whole conversation.",
    # A chat completion's.
    "max_completion_tokens": "Use max_tokens.",
    "reasoning_effort": "Use output_config.effort.",
    "response_format": "Use output_config.format.",
    "stop": "Use stop_sequences.",
}
_WITHOUT_EFFECT = ("cache_control", "diagnostics", "inference_geo", "speed")


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Edit(msgspec.Struct):
    type: str


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] = []


class _Request(msgspec.Struct, kw_only=True):
    messages: list[Any]
    system: blocks.Content = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Any] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # an earlier name of output_config.format
    context_management: _ContextManagement = msgspec.field(default_factory=_ContextManagement)


@dataclass(frozen=True)
class _Translated:
    request_id: str
    thinking: _Thinking | None
    chat: fields.Chat
    conversation: fields.Conversation


class MessagesEndpoint:
    COUNT_PATH: ClassVar[str] = "/count_tokens"

    def __init__(self, service: Service, checker: fields.FieldChecker) -> None:
        self._service, self._checker = service, checker
        self._translator = Translator(service)

    def parse(self, body: JsonRequest) -> ParsedRequest[Reply]:
        given = self._translated(body)
        if given.chat.max_tokens is None:
            raise invalid("max_tokens", "is required.")
        return ParsedRequest(
            partial(self._reply, given),
            image_urls=conversations.image_urls(given.conversation),
            has_grammar=sampling.may_be_constrained(given.chat) or bool(given.conversation.tools),
            cache_salt=given.chat.cache_salt,
        )

    def parse_count(self, body: JsonRequest) -> ParsedRequest[bytes]:
        given = self._translated(body)

        def count() -> bytes:
            tokens = self._translator.count_tokens(given.chat, given.conversation)
            return msgspec.json.encode({"input_tokens": tokens})

        return ParsedRequest(count, conversations.image_urls(given.conversation))

    def error(self, failure: Failure) -> bytes:
        message = failure.message
        if failure.param == "input_tokens":  # agents shorten their conversation on these words
            message = f"prompt is too long. {message}"
        kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
        return json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode()

    def stream_error(self, reply: Reply, failure: Failure) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.error(failure)

    def _translated(self, body: JsonRequest) -> _Translated:
        with self._checker.checking(body.document) as document:
            request_id = body.assign_id(document.pop("request_id", None))
            request = _taken(document)
            messages = blocks.messages_of(request.system, request.messages)
            last = messages[-1] if messages else {"role": None}
            chat = self._translator.chat(
                document,
                max_tokens=request.max_tokens,
                stop=request.stop_sequences,
                tool_choice=_chat_choice(request.tool_choice),
                parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
                response_format=_response_format(request),
            )
            conversation = self._translator.conversation(
                document,
                messages=messages,
                tools=[_function(*each) for each in enumerate(request.tools)] or None,
                continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
                enable_thinking=request.thinking and request.thinking.type != "disabled",
                reasoning_effort=request.output_config.effort,
            )
        return _Translated(request_id, request.thinking, chat, conversation)

    def _reply(self, given: _Translated) -> Reply:
        chat, thinking = given.chat, given.thinking or _Thinking("adaptive")
        self._translator.keep_in_order(given.conversation)
        self._apply_budget(chat, thinking.budget_tokens)
        return MessageReply(
            self._service,
            start_chat(self._service, chat, given.conversation, needs_room=False),
            given.request_id,
            streamed=chat.stream,
            shows_reasoning=chat.include_reasoning and thinking.type != "disabled",
            omits_thinking=thinking.display == "omitted",
        )

    def _apply_budget(self, chat: fields.Chat, budget: int | None) -> None:
        # Agents send max_tokens - 1 for no limit, and a budget would cost them their draft tokens.
        if budget is None or budget >= (chat.max_tokens or 0) - 1:
            return
        checks.integer("thinking.budget_tokens", budget, 0)
        has_parser = self._service.options.reasoning_parser in REASONING_PARSERS
        if has_parser or self._service.frontend.config.options.reasoning_config:
            chat.thinking_token_budget = budget
        else:
            _warn_of_budget()


def _taken(document: Json) -> _Request:
    translation.refuse_given(document, _REFUSED)
    for name in _WITHOUT_EFFECT:
        document.pop(name, None)
    request = fields.take(_Request, document)
    # The chat template decides which earlier reasoning the model sees.
    if not all(edit.type.startswith("clear_thinking") for edit in request.context_management.edits):
        raise invalid(
            "context_management", "is not supported. Edit the conversation in the client."
        )
    return request


def _function(index: int, given: Any) -> Json:
    tool = by_type(f"tools[{index}]", given, {"custom": _Tool}, default="custom", advice=_HOSTED)
    examples = [
        f"Example: {msgspec.json.encode(each).decode()}" for each in tool.input_examples or ()
    ]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    return translation.function_tool(tool.name, description, tool.input_schema, tool.strict)


def _chat_choice(choice: _ToolChoice) -> Any:
    if choice.type == "tool":
        return translation.named_function(choice.name)
    return "required" if choice.type == "any" else choice.type


def _response_format(request: _Request) -> Json | None:
    if (given := request.output_config.format or request.output_format) is None:
        return None
    return {"type": "json_schema", "json_schema": {"schema": given.schema, "strict": True}}


@cache
def _warn_of_budget() -> None:
    log.warning(
        "thinking.budget_tokens is not enforced, as no --reasoning-parser or --reasoning-config "
        "gives the markers of a thought. Only max_tokens limits the reasoning."
    )
