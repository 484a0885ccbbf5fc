"""Plans the copies that take evicted pages to host memory, and bring a request's hit back."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.engine.offloaded_pool import OffloadedPool
from jaxllm.engine.sequence import Sequence
from jaxllm.types.offload import (
    SIZE_BUCKETS,
    HostCopy,
    Moves,
    OffloadCapacity,
    OffloadStats,
    TransferTotals,
)
from jaxllm.types.step import NO_PAGE, Capacity


class Hit(NamedTuple):
    """A cached prefix, as the pools found it."""

    pages: list[int]  # in rows
    snapshot: list[int]  # the row of recurrent state at its end, if the model has any


@dataclass(slots=True)
class _Load:
    sequence: Sequence
    held: Hit  # all on the devices, with a reference to each
    keys: list[list[bytes]]  # of the pages, and of the snapshot, that it loads


class Offloader:
    """Moves entries of the prefix cache between the devices and host memory.

    A load only puts a waiting sequence's hit back in the devices' prefix cache, where its admission
    then finds it. So it needs no slot, outlives an abort, and serves others with the same prefix.
    """

    def __init__(self, capacity: Capacity, offload: OffloadCapacity) -> None:
        self._capacity, self._offload = capacity, offload
        self.pages = OffloadedPool(capacity.num_pages, offload.pages.slots)
        self.states = OffloadedPool(
            capacity.state_rows, offload.states.slots if offload.states else 0
        )
        self._pools = self.pages, self.states
        self._slot_bytes = (
            offload.pages.slot_bytes,
            offload.states.slot_bytes if offload.states else 0,
        )
        self._planned: list[HostCopy] = []
        self._started_at: dict[HostCopy, float] = {}
        self._loads: dict[HostCopy, _Load] = {}
        self._loaded = self._stored = TransferTotals()

    @property
    def idle(self) -> bool:
        return not (self.pages.in_transfer or self.states.in_transfer)

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def stats(self) -> OffloadStats:
        cached = (pool.host.num_cached for pool in self._pools)
        return OffloadStats(
            loads=self._loaded,
            stores=self._stored,
            num_bytes=self._offload.num_bytes,
            cached_bytes=self._bytes(*cached),
        )

    def is_on_host(self, hit: Hit) -> bool:
        """Whether any of the hit must be loaded."""
        each = zip(self._pools, hit, strict=True)
        return any(max(found, default=NO_PAGE) >= pool.first_on_host for pool, found in each)

    def is_in_transfer(self, hit: Hit) -> bool:
        each = zip(self._pools, hit, strict=True)
        return any(not pool.in_transfer.isdisjoint(pool.slots_in(found)) for pool, found in each)

    def load(self, sequence: Sequence, hit: Hit) -> None:
        """Plan the load of a hit that has room. The sequence must wait until it ends."""
        self._plan_stores()  # of pages that the step writes, which are not this copy's to keep
        held, moves, keys = [], [], []
        for pool, found in zip(self._pools, hit, strict=True):
            pages, slots = pool.start_loads(found), pool.slots_in(found)
            new = [page for page, was in zip(pages, found, strict=True) if page != was]
            held.append([page for page in pages if page != NO_PAGE])
            moves.append(Moves(pool.take_stores(), list(zip(new, slots, strict=True))))
            keys.append(pool.host.keys_of(slots))
        self._planned.append(copy := HostCopy(moves[0], moves[1]))
        self._loads[copy] = _Load(sequence, Hit(*held), keys)
        groups, size = len(self._capacity.windows), self._capacity.page_size
        rest = sequence.length - len(hit.pages) // groups * size
        sequence.claimed_pages = self._capacity.pages_for(rest) + groups
        sequence.num_loads += 1
        if sequence.num_local_tokens is None and sequence.num_cached_tokens is None:
            first = self.pages.first_on_host
            index = next((index for index, page in enumerate(hit.pages) if page >= first), 0)
            sequence.num_local_tokens = index // groups * size

    def take_copies(self, copy_is_gone: bool) -> list[HostCopy]:
        """Return the copies to start, in order, before the step that was last planned."""
        self._plan_stores()
        copies, self._planned = sorted(self._planned, key=lambda copy: copy.has_loads), []
        for copy in copies:
            copy.copy_is_gone = copy_is_gone
            self._started_at[copy] = time.monotonic()
        return copies

    def copy_ended(self, copy: HostCopy) -> None:
        seconds, load = time.monotonic() - self._started_at.pop(copy), self._loads.pop(copy, None)
        for kind, (pool, moves) in enumerate(
            zip(self._pools, (copy.pages, copy.states), strict=True)
        ):
            pool.end_transfer([slot for _, slot in reversed(moves.stores)])
            pool.end_transfer([slot for _, slot in moves.loads])
            if load:
                for (page, _), key in zip(moves.loads, load.keys[kind], strict=False):
                    pool.cache(page, key)
                pool.release(load.held[kind])
        if load:
            load.sequence.claimed_pages = 0
        loaded = self._bytes(len(copy.pages.loads), len(copy.states.loads))
        stored = self._bytes(len(copy.pages.stores), len(copy.states.stores))
        self._loaded = _with_transfer(self._loaded, loaded, seconds)
        self._stored = _with_transfer(self._stored, stored, seconds)

    def void_loads(self) -> None:
        """Keep the loads that are under way out of the prefix cache, which has been reset."""
        for load in self._loads.values():
            load.keys = [[], []]

    def _plan_stores(self) -> None:
        pages, states = (pool.take_stores() for pool in self._pools)
        if pages or states:
            self._planned.append(HostCopy(Moves(pages), Moves(states)))

    def _bytes(self, pages: int, states: int) -> int:
        return pages * self._slot_bytes[0] + states * self._slot_bytes[1]


def _with_transfer(totals: TransferTotals, size: int, seconds: float) -> TransferTotals:
    if not size:
        return totals
    bucket = next(most for most in SIZE_BUCKETS if size <= most)
    by_size = totals.by_size | {bucket: totals.by_size.get(bucket, 0) + 1}
    return TransferTotals(totals.num_bytes + size, totals.seconds + seconds, by_size)
