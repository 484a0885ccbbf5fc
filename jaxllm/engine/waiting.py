"""The sequences that wait for admission."""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, takewhile
from operator import attrgetter

from jaxllm.engine.sequence import Sequence
from jaxllm.types.requests import AdapterRef

type _Fifo = OrderedDict[int, Sequence]  # by request id


class WaitingQueue:
    """A line for each adapter and one for the base model, so that skipping a line is free.

    A line is a FIFO for each priority.
    """

    def __init__(self) -> None:
        self.next_ticket = 0
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._lines: dict[AdapterRef | None, dict[int, _Fifo]] = {}  # nothing in it is empty

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def lines(self) -> Collection[AdapterRef | None]:
        return self._lines.keys()

    def count(self, adapter: AdapterRef) -> int:
        return sum(map(len, self._lines.get(adapter, {}).values()))

    def first_ticket(self, adapter: AdapterRef) -> int:
        return min(next(iter(fifo.values())).ticket for fifo in self._lines[adapter].values())

    def add(self, sequence: Sequence) -> None:
        sequence.ticket = self.next_ticket
        self.next_ticket += 1
        self._join(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """Return a preempted sequence to its line, ahead of all others of its priority."""
        self._join(sequence).move_to_end(sequence.request.id, last=False)

    def pop(self, request_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(request_id, None):
            line, priority = self._lines[sequence.request.adapter], sequence.request.priority
            del line[priority][request_id]
            if not line[priority]:
                del line[priority]
            if not line:
                del self._lines[sequence.request.adapter]
        return sequence

    def pop_all(self, adapter: AdapterRef) -> list[Sequence]:
        request_ids = chain.from_iterable(self._lines.pop(adapter, {}).values())
        return list(map(self._sequences.pop, request_ids))

    def in_order(self, gates: Mapping[AdapterRef | None, float]) -> Iterator[Sequence]:
        """Yield, by priority and then arrival, those whose tickets are below their line's gate."""

        def before(gate: float, line: dict[int, _Fifo]) -> Iterator[Sequence]:
            for priority in sorted(line):
                yield from takewhile(lambda each: each.ticket < gate, line[priority].values())

        lines = [before(gates[key], self._lines[key]) for key in gates if key in self._lines]
        if len(lines) == 1:
            return lines[0]
        return heapq.merge(*lines, key=attrgetter("request.priority", "ticket"))

    def _join(self, sequence: Sequence) -> _Fifo:
        request = sequence.request
        line = self._lines.setdefault(request.adapter, {})
        fifo = line.setdefault(request.priority, OrderedDict())
        fifo[request.id] = self._sequences[request.id] = sequence
        return fifo
