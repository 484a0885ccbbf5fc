"""What the engine knows about one request."""

import time
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from hashlib import sha256

from jaxllm.engine.guide import Guide
from jaxllm.types.requests import EngineOutput, EngineRequest, FinishReason, Tile, TokenLogprobs


class Sequence:
    """A request and the tokens that the host has read for it. It outlives preemptions."""

    def __init__(self, request: EngineRequest, page_size: int) -> None:
        self.request = request
        self.ticket = 0  # its place in the order of arrival, given by the queue
        self.token_ids = list(request.prompt_token_ids)
        self.token_bytes = bytearray()  # as many of them as have been searched for guesses
        self.prompt_length = len(self.token_ids)
        # The last token is sampled but never fed back, so it needs neither a step nor a page.
        self.max_computed = self.prompt_length + request.max_tokens - 1
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens: int | None = None  # set by the first admission
        self.admitted_at = 0.0  # likewise
        self.guide: Guide | None = None  # likewise, if it has a constraint
        self._stop_token_ids = frozenset(request.stop_token_ids)
        self._page_size = page_size
        self._tile_starts = [tile.start for tile in request.tiles]
        # Each key is chained to the one before. Whatever else decides the contents of the pages
        # belongs in the first link.
        self._keys = [sha256(repr((request.adapter, request.cache_scope)).encode()).digest()]

    @property
    def lacks_prompt_logprobs(self) -> bool:
        wanted = self.request.sampler.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < self.prompt_length - 1

    def tiles_in(self, start: int, end: int, length: int = 1) -> list[Tile]:
        """Those with any of their first `length` tokens from `start` up to `end`."""
        first = bisect_left(self._tile_starts, start - length + 1)
        return self.request.tiles[first : bisect_left(self._tile_starts, end)]

    def page_key(self, index: int) -> bytes:
        """A name for the contents of a full page: a hash of the tokens and tiles up to its end."""
        keys = self._keys
        while len(keys) <= index + 1:
            end = len(keys) * self._page_size
            start = end - self._page_size
            contents = keys[-1] + array("i", self.token_ids[start:end]).tobytes()
            for tile in self.tiles_in(start, end) if self._tile_starts else ():
                contents += tile.start.to_bytes(4) + tile.key
            keys.append(sha256(contents).digest())
        return keys[index + 1]

    def append(self, token_id: int, logprobs: TokenLogprobs | None) -> EngineOutput:
        """Take a sampled token, and say what the client is to be told."""
        position = len(self.token_ids)
        self.token_ids.append(token_id)
        reason: FinishReason | None = None
        if token_id in self._stop_token_ids:
            reason = "stop"
        elif position == self.max_computed:
            reason = "length"
        output = EngineOutput(
            self.request.id, [token_id], reason, None if logprobs is None else [logprobs]
        )
        if position == self.prompt_length:
            output.num_cached_tokens = self.num_cached_tokens or 0
            output.prefill_seconds = time.monotonic() - self.admitted_at
            if self.request.sampler.prompt_logprobs is not None:
                output.prompt_logprobs = self.prompt_logprobs
        return output

    def error(self, message: str) -> EngineOutput:
        return EngineOutput(self.request.id, [], "error", error=message)


@dataclass(slots=True, eq=False)
class Run:
    """One stay of a sequence in a slot: from an admission to its end or its preemption."""

    sequence: Sequence
    slot: int
    pages: list[int]  # in rows, up to that of the last token scheduled
    last_row: list[int]  # shared by the chunks that decode into it
    first_rows: list[int]  # for each group: before this row, it has NO_PAGE
    num_published: int  # leading rows that the prefix cache has been offered
    num_scheduled: int  # leading tokens that are computed, or will be by a step in flight
    steps_in_flight: int = 0
    put_off: bool = False  # its body has run, and its sample waits for a late mask
    ended: bool = False  # if so, what its steps in flight return is dropped
