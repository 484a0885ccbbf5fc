"""The sequences that wait for admission."""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from operator import attrgetter

from jaxllm.engine.sequence import Sequence
from jaxllm.types.requests import AdapterRef


class WaitingQueue:
    """A FIFO line for each adapter and one for the base model, so that skipping a line is free."""

    def __init__(self) -> None:
        self.next_ticket = 0
        self._sequences: dict[int, Sequence] = {}  # by request id, as is each line
        self._lines: dict[AdapterRef | None, OrderedDict[int, Sequence]] = {}  # none is empty

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def lines(self) -> Collection[AdapterRef | None]:
        return self._lines.keys()

    def count(self, adapter: AdapterRef) -> int:
        return len(self._lines.get(adapter, ()))

    def first_ticket(self, adapter: AdapterRef) -> int:
        return next(iter(self._lines[adapter].values())).ticket

    def add(self, sequence: Sequence) -> None:
        sequence.ticket = self.next_ticket
        self.next_ticket += 1
        self._join(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """Return a preempted sequence to the head of its line."""
        self._join(sequence).move_to_end(sequence.request.id, last=False)

    def pop(self, request_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(request_id, None):
            line = self._lines[sequence.request.adapter]
            del line[request_id]
            if not line:
                del self._lines[sequence.request.adapter]
        return sequence

    def pop_all(self, adapter: AdapterRef) -> list[Sequence]:
        return [self._sequences.pop(request_id) for request_id in self._lines.pop(adapter, ())]

    def in_order(self, gates: Mapping[AdapterRef | None, float]) -> Iterator[Sequence]:
        """Yield, oldest first, the sequences whose tickets are below their line's gate."""

        def before(gate: float, line: OrderedDict[int, Sequence]) -> Iterator[Sequence]:
            return takewhile(lambda sequence: sequence.ticket < gate, line.values())

        lines = (before(gates[key], self._lines[key]) for key in gates if key in self._lines)
        return heapq.merge(*lines, key=attrgetter("ticket"))

    def _join(self, sequence: Sequence) -> OrderedDict[int, Sequence]:
        line = self._lines.setdefault(sequence.request.adapter, OrderedDict())
        line[sequence.request.id] = self._sequences[sequence.request.id] = sequence
        return line
