"""Encodes a message: one JSON document, or the events that build it."""

from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.openai.chat import StartedChat
from jaxllm.server.http.parts import Part, PartsReply
from jaxllm.server.http.translation import packed_reasoning, parsed_arguments
from jaxllm.server.service import Service

# The type of each kind of part's deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = packed_reasoning("")  # of reasoning that is shown. Clients drop a block with none.


class MessageReply(PartsReply):
    def __init__(
        self,
        service: Service,
        chat: StartedChat,
        request_id: str,
        *,
        streamed: bool,
        shows_reasoning: bool,
        omits_thinking: bool,
    ) -> None:
        """With `omits_thinking`, a block has its reasoning only in its signature."""
        super().__init__(service, chat, streamed=streamed, shows_reasoning=shows_reasoning)
        self._id, self._omits_thinking = f"msg_{request_id}", omits_thinking
        self._max_model_len = service.frontend.config.max_model_len

    def end_stream(self) -> bytes:
        end = self._event("message_delta", {"delta": self._stop(), "usage": self._usage()})
        return end + self._event("message_stop", {})

    def _opening(self) -> bytes:
        return self._event("message_start", {"message": self._message([])})

    def _begun(self, part: Part) -> bytes:
        block = self._block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
        return self._event("content_block_start", {"index": part.index, "content_block": block})

    def _added(self, part: Part, text: str) -> bytes:
        if part.kind == "reasoning" and self._omits_thinking:
            return b""
        kind, field = _DELTAS[part.kind]
        return self._delta(part, {"type": kind, field: text})

    def _ended(self, part: Part) -> bytes:
        signed = b""
        if part.kind == "reasoning":
            signature = self._block(part)["signature"]
            signed = self._delta(part, {"type": "signature_delta", "signature": signature})
        return signed + self._event("content_block_stop", {"index": part.index})

    def _whole(self) -> Json:
        return self._message(list(map(self._block, self._parts))) | self._stop()

    def _delta(self, part: Part, delta: Json) -> bytes:
        return self._event("content_block_delta", {"index": part.index, "delta": delta})

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _block(self, part: Part) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "call":
            arguments = {} if part.is_cut_off else parsed_arguments(part.text)
            return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
        if self._omits_thinking:
            return {"type": "thinking", "thinking": "", "signature": packed_reasoning(part.text)}
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}

    def _stop(self) -> Json:
        assert self._last is not None
        sequence = None
        if self._last.finish_reason == "length":
            length = len(self._generation.prompt.token_ids) + len(self._token_ids)
            is_full = length >= self._max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif any(part.kind == "call" and not part.is_cut_off for part in self._parts):
            reason = "tool_use"
        elif isinstance(self._last.stop_reason, str):
            reason, sequence = "stop_sequence", self._last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        cached = self._generation.num_cached_tokens
        return {
            "input_tokens": len(self._generation.prompt.token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._token_ids),
            "output_tokens_details": {"thinking_tokens": self._num_reasoning_tokens()},
        }
