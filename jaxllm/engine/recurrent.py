"""Gives sequences their rows of recurrent state, and keeps snapshots of it for the prefix cache."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from jaxllm.engine.open_step import OpenStep
from jaxllm.engine.pages import PagePool
from jaxllm.engine.sequence import Run, Sequence
from jaxllm.types.step import NO_STATE, Capacity, Chunk, StateRows

# A chat template may end a prompt with up to so many tokens that the next turn's prompt lacks, such
# as the opening of a reasoning block.
DROPPED_TOKENS = 4
# So many running sequences that began with a hit leave one row to snapshots. A full batch would
# otherwise evict those that its next requests need.
HITS_PER_SPARE_ROW = 2


@dataclass(slots=True)
class _Held:
    """What a running sequence has."""

    # For its next chunk, if that takes no snapshot. None until the verdict on its draft tokens.
    rows: StateRows | None
    marks: list[int]  # the lengths, in order, at which its known tokens still get a snapshot
    newest: tuple[bytes, int] | None = None  # the key and the row of its answer's last snapshot
    fresh: list[int] = field(default_factory=list)  # for this step's chunk, with drafts or slack
    # For each chunk in flight that has draft tokens: the row after each of its tokens.
    unverified: deque[list[int]] = field(default_factory=deque)


class _Snapshot(NamedTuple):
    run: Run
    length: int
    row: int
    lasts: bool  # or else the run's next one replaces it


class RecurrentStates:
    """One pool of rows. A running sequence holds one, and the others are snapshots, evicted by LRU.

    A snapshot is the state at the end of a page, under that page's key. A step writes it on its
    way, so it cuts no chunk. One is taken:

    - at the end of a prompt, for its other samples and for the conversation's next turn;
    - where a sequence's cached pages go past its last snapshot, as after a shared system prompt;
    - at each page of an answer, replacing the one before, for the next turn or after a preemption.

    A chunk with draft tokens writes the state after each of its tokens to a row of its own. Rolling
    back is going on from the right one.
    """

    def __init__(self, capacity: Capacity, pool: PagePool, *, prefix_caching: bool) -> None:
        assert not any(capacity.windows), "A shorter hit would need pages that have left a window."
        assert capacity.state_rows >= capacity.max_num_seqs + prefix_caching
        self.pool = pool
        self._page_size, self._prefix_caching = capacity.page_size, prefix_caching
        self._held: dict[Run, _Held] = {}
        self._num_rows = capacity.state_rows
        self._resumed: set[Run] = set()  # those that began with a hit
        # For each step in flight, its snapshots after a token that the host had not read.
        self._unnamed: deque[list[_Snapshot]] = deque()

    def longest_hit(self, sequence: Sequence, pages: int) -> int:
        """Return the most pages, up to `pages`, after which the sequence has a snapshot."""
        keys = sequence.page_keys(0, pages)
        return next((n for n in range(pages, 0, -1) if self.pool.find(keys[n - 1 : n])), 0)

    def has_room(self, sequence: Sequence, pages: int) -> bool:
        """Whether a row is free beside that hit and the spare ones. If not, one will be later."""
        if len(self._held) + len(self._resumed) // HITS_PER_SPARE_ROW >= self._num_rows:
            return False
        return self.pool.num_free > self.pool.count_free(self.find_snapshot(sequence, pages))

    def start(self, run: Run, shared_pages: int) -> None:
        """Give a new run its row. Other sequences have had its first `shared_pages` too."""
        size, length = self._page_size, run.sequence.prompt_length
        hit = self.find_snapshot(run.sequence, run.num_scheduled // size)
        self.pool.acquire(hit)
        # The last token of a prompt is always computed, so a hit ends before it.
        pages = {shared_pages, (length - DROPPED_TOKENS) // size, (length - 1) // size}
        marks = sorted(count * size for count in pages if count * size > run.num_scheduled)
        rows = StateRows(hit[0] if run.num_scheduled else NO_STATE, self.pool.allocate())
        self._held[run] = _Held(rows, marks)
        if hit:
            self._resumed.add(run)

    def reserve_for_slack(self, run: Run) -> bool:
        """Allocate a row for a decode whose source is not known yet, if one is free."""
        if self.pool.num_free:
            self._held[run].fresh.append(self.pool.allocate())
        return bool(self._held[run].fresh)

    def room_for_drafts(self, run: Run) -> int:
        return len(self._held[run].fresh) + self.pool.num_free - 1

    def reserve_for_drafts(self, run: Run, count: int) -> None:
        fresh = self._held[run].fresh
        fresh += [self.pool.allocate() for _ in range(1 + count - len(fresh))]

    def verified(self, run: Run, index: int) -> None:
        """Take note that a token of a chunk with drafts stands, before the next is appended."""
        length, row = run.sequence.length, self._held[run].unverified[0][index]
        if self._prefix_caching and length % self._page_size == 0:
            self.pool.acquire([row])
            self._cache(_Snapshot(run, length, row, lasts=False))

    def roll_back(self, run: Run, accepted: int) -> None:
        """Free the rows of the oldest chunk with draft tokens, but for the one to go on from."""
        held = self._held[run]
        rows = held.unverified.popleft()
        if held.rows or held.unverified:  # a later chunk reads it, before any step can write it
            self.pool.release(rows)
            return
        source = rows.pop(accepted)
        self.pool.release(rows)
        is_snapshot = held.newest is not None and held.newest[1] == source
        held.rows = StateRows(source, self.pool.allocate() if is_snapshot else source)

    def assign(self, step: OpenStep) -> None:
        """Name the rows of each chunk of a step that is complete."""
        states, size = {}, self._page_size
        taken: list[_Snapshot] = []
        hits: list[int] = []
        for run, chunk in zip(step.runs, step.plan.chunks, strict=True):
            held = self._held[run]
            if held.fresh:
                hits += _own_rows(held)
                states[run.slot] = _take_fresh_rows(held)
                continue
            rows = held.rows
            assert rows is not None
            if rows.source != rows.target:  # it starts from a snapshot, or from nothing
                hits += [rows.source] * (rows.source != NO_STATE)
                held.rows = StateRows(rows.target, rows.target)
            if self._prefix_caching and chunk.start // size < run.num_scheduled // size:
                own = self._take_snapshots(run, chunk)
                rows = rows._replace(snapshots=tuple((s.length - chunk.start, s.row) for s in own))
                taken += own
            states[run.slot] = rows
        step.plan.states = states
        # Only now, so that no row is read by one sequence in the step where another writes it.
        for row in hits:
            self.pool.release([row])
        self._unnamed.append([each for each in taken if each.length > each.run.sequence.length])
        for each in taken:
            if each.length <= each.run.sequence.length:
                self._cache(each)

    def step_returned(self) -> None:
        """Cache the oldest step's snapshots whose last token has been read since it was planned."""
        for each in self._unnamed.popleft():
            if each.run.ended:
                self.pool.release([each.row])
            else:
                self._cache(each)

    def release(self, run: Run) -> None:
        held = self._held.pop(run)
        self._resumed.discard(run)
        self.pool.release([*_own_rows(held), *chain.from_iterable(held.unverified)])

    def find_snapshot(self, sequence: Sequence, pages: int) -> list[int]:
        """Return the row of the snapshot after so many pages, if there is one."""
        return self.pool.find(sequence.page_keys(pages - 1, pages)) if pages else []

    def lasts(self, key: bytes) -> bool:
        """Return False for a snapshot that a running sequence is about to replace."""
        return not any(held.newest and held.newest[0] == key for held in self._held.values())

    def _take_snapshots(self, run: Run, chunk: Chunk) -> list[_Snapshot]:
        """Allocate rows for the snapshots within a chunk, as far as there are any."""
        held, sequence, size = self._held[run], run.sequence, self._page_size
        last = run.num_scheduled // size * size
        lasting = [mark for mark in held.marks if mark <= last]
        del held.marks[: len(lasting)]
        passing = [last] if last >= sequence.prompt_length and last not in lasting else []
        snapshots = []
        for length in lasting + passing:
            exists = length <= sequence.length and self.find_snapshot(sequence, length // size)
            if self.pool.num_free and not exists:
                snapshots.append(_Snapshot(run, length, self.pool.allocate(), length in lasting))
        return snapshots

    def _cache(self, snapshot: _Snapshot) -> None:
        run, length, row, lasts = snapshot
        [key] = run.sequence.page_keys(length // self._page_size - 1, length // self._page_size)
        self.pool.cache(row, key)
        self.pool.release([row])
        if not lasts:
            held = self._held[run]
            if held.newest and self.pool.find(held.newest[:1]) == [held.newest[1]]:
                self.pool.uncache(held.newest[1:])
            held.newest = key, row


def _own_rows(held: _Held) -> list[int]:
    return list({held.rows.source, held.rows.target} - {NO_STATE}) if held.rows else []


def _take_fresh_rows(held: _Held) -> StateRows:
    """Return the rows of a chunk with drafts or slack. With slack, devices choose the source."""
    source = held.rows.source if held.rows else held.unverified[-1][0]
    (*each, target), held.fresh = held.fresh, []
    held.rows = None if each else StateRows(target, target)
    if each:
        held.unverified.append([*each, target])
    return StateRows(source, target, tuple(enumerate(each, 1)))
