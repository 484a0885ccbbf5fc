"""Decides which waiting sequences start in a step, and after which cached prefix."""

from collections.abc import Iterable, Iterator, Sized
from enum import Enum, auto
from typing import NamedTuple

from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.engine.kv_transfer.fetcher import Fetcher
from jaxllm.engine.offload import Hit, Offloader
from jaxllm.engine.open_step import OpenStep
from jaxllm.engine.prefill import PrefillChunker
from jaxllm.engine.recurrent import RecurrentStates
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.tail import TailPolicy
from jaxllm.types.step import Capacity

# A cached prompt takes none of a step's tokens, but the host's work on it grows with its pages. So
# a step admits no more once it has looked up this many, and running sequences are not kept waiting.
MAX_PAGE_LOOKUPS = 16384


class Start(NamedTuple):
    """A sequence to admit."""

    sequence: Sequence
    cached: list[int]  # the pages of its hit, in rows
    shared_rows: int  # those in the prefix cache, which may go past its last recurrent snapshot


class _Wait(Enum):
    ALONE = auto()  # later sequences may pass it, and it keeps its claim to a slot
    WITH_THE_REST = auto()


class AdmissionPolicy:
    """Admits waiting sequences in order, while tokens, slots and pages last.

    Running prompts must be fully scheduled first, so that none still needs pages.
    """

    def __init__(
        self,
        capacity: Capacity,
        kv_cache: KVCacheManager,
        prefill: PrefillChunker,
        tail: TailPolicy,
        states: RecurrentStates | None,
        offload: Offloader | None,
        fetcher: Fetcher | None,
        *,
        prefix_caching: bool,
    ) -> None:
        self._page_size, self._num_groups = capacity.page_size, len(capacity.windows)
        self._kv_cache, self._prefill, self._tail = kv_cache, prefill, tail
        self._states, self._offload, self._fetcher = states, offload, fetcher
        self._prefix_caching = prefix_caching

    def choose(
        self, waiting: Iterable[Sequence], step: OpenStep, free_slots: Sized, running: Sized
    ) -> Iterator[Start]:
        """Yield the sequences to admit. The caller starts each before it takes the next."""
        num_passed_over = lookups = 0
        claimed = 0  # the pages that those which are fetching or loading will need
        for sequence in waiting:
            if not step.budget or step.short_of_pages or num_passed_over == len(free_slots):
                return
            if lookups >= MAX_PAGE_LOOKUPS:
                return
            verdict: Start | _Wait = _Wait.ALONE
            if not sequence.claimed_pages:
                lookups += self._reusable_rows(sequence) * self._num_groups
                # With no row left for each running sequence, this one would soon be preempted.
                verdict = self._decide(sequence, step, claimed + self._num_groups * len(running))
            if isinstance(verdict, Start):
                yield verdict
                continue
            # One that loads again has lost what it loaded, perhaps to those that passed it.
            if verdict is _Wait.WITH_THE_REST or (
                sequence.claimed_pages and sequence.num_loads > 1
            ):
                return
            num_passed_over += 1
            claimed += sequence.claimed_pages

    def _decide(self, sequence: Sequence, step: OpenStep, spare_pages: int) -> Start | _Wait:
        """Decide for one sequence. If it has room, begin to fetch or load what is elsewhere."""
        if self._fetcher and self._fetcher.is_fetching(sequence):  # for another sample
            return _Wait.ALONE
        start = self._longest_hit(sequence, step)
        if start is None:
            return _Wait.ALONE
        rows = len(start.cached) // self._num_groups
        if self._states and not self._states.has_room(sequence, rows):
            return _Wait.WITH_THE_REST
        on_host = self._hit_on_host(sequence, start.cached, rows)
        if self._offload and on_host and self._offload.is_in_transfer(on_host):
            return _Wait.ALONE
        if self._prefill.chunk_end(sequence, position := rows * self._page_size, step) == position:
            return _Wait.WITH_THE_REST
        cost = self._kv_cache.cost(sequence.length, start.cached)
        if not self._tail.find_room(cost + spare_pages):
            return _Wait.WITH_THE_REST
        if self._fetcher and not self._fetcher.begin(sequence, cost):
            return _Wait.WITH_THE_REST
        if sequence.claimed_pages:  # by that fetch
            return _Wait.ALONE
        if self._offload and on_host:
            self._offload.load(sequence, on_host)
            return _Wait.ALONE
        return start

    def _longest_hit(self, sequence: Sequence, step: OpenStep) -> Start | None:
        """Return the sequence's hit, or None if this step computes a longer one."""

        def is_being_filled(row: int) -> bool:
            return sequence.page_keys(row, row + 1)[0] in step.filled_keys

        if not (reusable := self._reusable_rows(sequence)):
            return Start(sequence, [], 0)
        cached = self._prefill.cached_prefix(sequence, reusable)
        shared = len(cached) // self._num_groups
        if shared < reusable and is_being_filled(shared):
            return None
        # With recurrent state, a hit also needs a snapshot at its end.
        rows = self._states.longest_hit(sequence, shared) if self._states else shared
        if rows < shared and is_being_filled(shared - 1):  # by another, for that snapshot
            return None
        return Start(sequence, cached[: rows * self._num_groups], shared)

    def _reusable_rows(self, sequence: Sequence) -> int:
        """Return the longest hit that it could use. Its last token is computed, for its logits."""
        reads_cache = self._prefix_caching and not sequence.lacks_prompt_logprobs
        return (sequence.length - 1) // self._page_size if reads_cache else 0

    def _hit_on_host(self, sequence: Sequence, cached: list[int], rows: int) -> Hit | None:
        """Return the sequence's hit if any of it is in host memory."""
        if self._offload is None:
            return None
        hit = Hit(cached, self._states.find_snapshot(sequence, rows) if self._states else [])
        return hit if self._offload.is_on_host(hit) else None
