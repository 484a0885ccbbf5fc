"""Encodes a response: one JSON document, or the events that build it."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec

from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.errors import Failure
from jaxllm.server.http.openai.chat import StartedChat
from jaxllm.server.http.parts import Part, PartsReply
from jaxllm.server.http.responses.tools import Tools, custom_input
from jaxllm.server.http.translation import packed_reasoning
from jaxllm.server.service import Service

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def response_id_of(item_id: str) -> str:
    """Return the id of the response that an output item is from."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseReply(PartsReply):
    def __init__(
        self,
        service: Service,
        chat: StartedChat,
        tools: Tools,
        settings: Json,
        *,
        streamed: bool,
        shows_reasoning: bool,
        packs_reasoning: bool,
        keep: Callable[[str, bytes], None] | None,
    ) -> None:
        """A response repeats the `settings`. `keep` gets its id and JSON before the client does."""
        super().__init__(service, chat, streamed=streamed, shows_reasoning=shows_reasoning)
        self._tools, self._packs_reasoning, self._keep = tools, packs_reasoning, keep
        self._token = secrets.token_hex(16)  # never the request's id, which a client may choose
        self._head = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
        }
        self._head |= {name: _encoded(value) for name, value in settings.items()}
        self._output: list[Json] = []
        self._numbers = itertools.count()

    def end_stream(self) -> bytes:
        status = self._status()
        return self._event(f"response.{status}", {"response": self._whole()})

    def failure(self, failure: Failure) -> bytes:
        """Encode the events that end the stream with an error."""
        error = {"code": _ERROR_CODES.get(failure.status, "server_error")}
        error["message"] = failure.message.encode(errors="replace").decode()
        opening = self._opening() if self._last is None else b""
        # Some clients know only the first. The openai package raises on the second's `error`.
        failed = self._event("response.failed", {"response": self._response("failed", error=error)})
        return opening + failed + self._event("error", {**error, "param": None, "error": error})

    def _opening(self) -> bytes:
        begun = {"response": self._response("in_progress")}
        return self._event("response.created", begun) + self._event("response.in_progress", begun)

    def _begun(self, part: Part) -> bytes:
        added = {"output_index": part.index, "item": self._item(part, "in_progress")}
        events = self._event("response.output_item.added", added)
        if part.kind != "call":
            events += self._about(part, "response.content_part.added", part=_content(part))
        return events

    def _added(self, part: Part, text: str) -> bytes:
        if part.kind == "text":
            return self._about(part, "response.output_text.delta", delta=text, logprobs=())
        if part.kind == "reasoning":
            return self._about(part, "response.reasoning_text.delta", delta=text)
        if self._tools.callee(part.name).is_custom:
            return b""  # its text is known once its JSON is whole
        return self._about(part, "response.function_call_arguments.delta", delta=text)

    def _ended(self, part: Part) -> bytes:
        item = self._item(part, "incomplete" if part.is_cut_off else "completed")
        self._output.append(item)
        if part.kind != "call":
            done = f"{_TEXT_EVENTS[part.kind]}.done"
            scores: Json = {"logprobs": ()} if part.kind == "text" else {}
            events = self._about(part, done, text=part.text, **scores)
            events += self._about(part, "response.content_part.done", part=_content(part))
        elif "input" in item:
            events = self._about(part, "response.custom_tool_call_input.delta", delta=item["input"])
            events += self._about(part, "response.custom_tool_call_input.done", input=item["input"])
        else:
            done = "response.function_call_arguments.done"
            events = self._about(part, done, name=item["name"], arguments=item["arguments"])
        fields = {"output_index": part.index, "item": item}
        return events + self._event("response.output_item.done", fields)

    def _whole(self) -> msgspec.Raw:
        prompt_tokens = len(self._generation.prompt.token_ids)
        cached = {"cached_tokens": self._generation.num_cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": len(self._token_ids),
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": prompt_tokens + len(self._token_ids),
        }
        ending: Json = {"incomplete_details": {"reason": "max_output_tokens"}}
        if self._status() == "completed":
            ending = {"completed_at": int(time.time())}
        encoded = msgspec.json.encode(self._response(self._status(), usage=usage, **ending))
        if self._keep is not None:
            self._keep(f"resp_{self._token}", encoded)
        return msgspec.Raw(encoded)

    def _status(self) -> str:
        return "incomplete" if self._last and self._last.finish_reason == "length" else "completed"

    def _response(self, status: str, **known: Any) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return self._head | {"status": status, "output": self._output} | unknown | known

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        content = [_content(part)] if part.pieces else []
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        if part.kind == "reasoning":
            if self._packs_reasoning and part.pieces:
                item["encrypted_content"] = packed_reasoning(part.text)
            return item | {"type": "reasoning", "summary": [], "content": content}
        callee = self._tools.callee(part.name)
        item |= {"call_id": part.call_id, "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_input(part.text)}
        return item | {"type": "function_call", "arguments": part.text}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._token}_{part.index}"

    def _about(self, subject: Part, event: str, /, **fields: Any) -> bytes:
        fields["item_id"], fields["output_index"] = self._item_id(subject), subject.index
        if subject.kind != "call":
            fields["content_index"] = 0
        return self._event(event, fields)

    def _event(self, name: str, fields: Json) -> bytes:
        return super()._event(name, {"sequence_number": next(self._numbers), **fields})


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _encoded(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
