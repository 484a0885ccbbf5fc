"""Splits an answer into consecutive parts, for protocols that stream one part at a time."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import msgspec

from jaxllm.frontend.tools import ToolCall
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.openai.chat import StartedChat
from jaxllm.server.service import Service
from jaxllm.types.outputs import Delta

type Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Part:
    """Reasoning, text, or one tool call, whose text is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartsReply(ABC):
    """The `Reply` for one answer. A whole response takes the same steps as a stream."""

    def __init__(
        self, service: Service, chat: StartedChat, *, streamed: bool, shows_reasoning: bool
    ) -> None:
        self.generations = [chat.generation]
        self.streamed = streamed
        adapter = chat.generation.requests[0].adapter
        self._generation = chat.generation
        self._model = adapter.name if adapter else service.model_names[0]
        self._parser = chat.new_parser()
        self._pieces = service.frontend.pieces
        self._shows_reasoning = shows_reasoning
        self._parts: list[Part] = []
        self._token_ids: list[int] = []
        self._reasoning: list[str] = []
        self._last: Delta | None = None

    def response(self) -> Iterator[bytes]:
        [delta] = self._generation.whole_deltas()
        for _ in self.stream(0, delta):
            yield b""  # which lets other streams have a turn
        yield msgspec.json.encode(self._whole())

    def stream(self, prompt_index: int, delta: Delta) -> Iterator[bytes]:
        if self._last is None:  # the events wait for the first token, as benchmarks time it
            yield self._opening()
        self._last = delta
        self._token_ids += delta.token_ids
        piece = self._parser.feed(delta.text, delta.finish_reason)
        calls = piece.tool_calls
        if calls and calls[0].id is None:  # the rest of the open call comes before all else
            yield from self._extend("call", calls.pop(0).arguments)
        if piece.reasoning:
            self._reasoning.append(piece.reasoning)
            if self._shows_reasoning:
                yield from self._extend("reasoning", piece.reasoning)
        if piece.content:
            yield from self._extend("text", piece.content)
        for call in calls:
            yield from self._extend("call", call.arguments, call)
        if delta.finish_reason and self._parts:
            last = self._parts[-1]
            last.is_cut_off = delta.finish_reason == "length" or (
                last.kind == "call" and self._parser.ended_in_arguments
            )
            yield self._ended(last)

    def _extend(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[bytes]:
        parts = self._parts
        if call is not None or not parts or parts[-1].kind != kind:
            if parts:
                yield self._ended(parts[-1])
            parts.append(part := Part(kind, len(parts)))
            if call is not None:
                part.call_id, part.name = call.id or "", call.name or ""
            yield self._begun(part)
        if text:
            parts[-1].pieces.append(text)
            yield self._added(parts[-1], text)

    def _num_reasoning_tokens(self) -> int:
        """Count the answer's tokens up to the end of its reasoning."""
        if not self._reasoning or self._pieces is None:
            return 0
        pieces = map(self._pieces.__getitem__, self._token_ids)
        written = [each.encode() if isinstance(each, str) else each for each in pieces]
        reasoning = "".join(self._reasoning).encode()
        # Markers stand before the reasoning and may stand between its lines.
        last_line = reasoning.rstrip().rpartition(b"\n")[2]
        start = b"".join(written).find(last_line, len(reasoning.rstrip()) - len(last_line))
        end = len(reasoning) if start < 0 else start + len(last_line)
        return min(len(written), bisect_left([*accumulate(map(len, written))], end) + 1)

    def _event(self, name: str, fields: Json) -> bytes:
        if not self.streamed:
            return b""
        return named_event(name, fields)

    @abstractmethod
    def _opening(self) -> bytes: ...

    @abstractmethod
    def _begun(self, part: Part) -> bytes: ...

    @abstractmethod
    def _added(self, part: Part, text: str) -> bytes: ...

    @abstractmethod
    def _ended(self, part: Part) -> bytes: ...

    @abstractmethod
    def _whole(self) -> Json | msgspec.Raw: ...


def named_event(name: str, fields: Json) -> bytes:
    """Encode a server-sent event whose data repeats its name as `type`."""
    data = msgspec.json.encode({"type": name, **fields})
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
