"""Decides which LoRA adapters are on the devices, and whose turn is next."""

import heapq
import math
from collections import OrderedDict, deque
from dataclasses import dataclass

from jaxllm.engine.waiting import WaitingQueue
from jaxllm.types.requests import AdapterRef
from jaxllm.types.step import NO_ADAPTER

OPEN = math.inf
# A request can be overtaken by the unloading of its adapter, but not by this many others.
REMEMBERED_UNLOADS = 1024


@dataclass(slots=True)
class _Slot:
    index: int
    loading: bool = True
    ref_count: int = 0  # running sequences
    gate: float = OPEN  # only sequences with a lower ticket may be admitted


class AdapterSlots:
    """Gives adapters turns in the slots. The caller carries out the loads and says how they end.

    For each adapter that waits for a slot, one slot is gated: it serves the requests that have
    already arrived, and no later ones. So every turn ends, yet serves a whole batch. Strict order
    of arrival would instead swap adapters for nearly every request.
    """

    def __init__(self, num_slots: int, waiting: WaitingQueue) -> None:
        self._waiting = waiting
        self._free = list(reversed(range(num_slots)))
        self._slots: OrderedDict[AdapterRef, _Slot] = OrderedDict()  # least recently used first
        self._unloaded: deque[AdapterRef] = deque(maxlen=REMEMBERED_UNLOADS)
        self._leaving: set[AdapterRef] = set()  # unloaded, but still in use
        self._dropped: list[AdapterRef] = []

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(adapter.name for adapter in self._slots))

    def gates(self) -> dict[AdapterRef | None, float]:
        """What can run now, each with the ticket from which its sequences must go on waiting."""
        ready = [(adapter, slot.gate) for adapter, slot in self._slots.items() if not slot.loading]
        return dict([(None, OPEN), *ready])

    def awaited(self) -> set[AdapterRef]:
        """The adapters whose requests cannot start until they reach a slot."""
        ready = self.gates()
        return {adapter for adapter in self._waiting.lines if adapter and adapter not in ready}

    def hold(self, adapter: AdapterRef | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        slot = self._slots[adapter]
        slot.ref_count += 1
        return slot.index

    def release(self, adapter: AdapterRef | None) -> None:
        """Steps in flight need no hold: a load leaves alone what was dispatched before it."""
        if adapter is not None:
            self._slots[adapter].ref_count -= 1
            self._slots.move_to_end(adapter)
            self.drop_if_unloaded(adapter)

    def assign(self) -> list[tuple[AdapterRef, int]]:
        """The loads to start now, for the adapters whose requests have waited longest."""
        if not self._waiting:
            self._set_gates(0)
            return []
        loads = []
        if self._count_unplaced():
            spare = [adapter for adapter in self._slots if self._is_spare(adapter)]
            spare.sort(key=lambda adapter: adapter in self._waiting.lines)
            unplaced = (each for each in self._waiting.lines if each and each not in self._slots)
            room = len(self._free) + len(spare)
            for adapter in heapq.nsmallest(room, unplaced, key=self._waiting.first_ticket):
                index = self._free.pop() if self._free else self._slots.pop(spare.pop(0)).index
                self._slots[adapter] = _Slot(index)
                loads.append((adapter, index))
                if adapter in self._unloaded:
                    self._leaving.add(adapter)
        self._set_gates(self._count_unplaced())
        return loads

    def installed(self, adapter: AdapterRef) -> None:
        slot = self._slots[adapter]
        slot.loading = False
        slot.gate = max(slot.gate, self._waiting.next_ticket)  # its turn starts only now
        self.drop_if_unloaded(adapter)

    def failed(self, adapter: AdapterRef) -> None:
        self._free.append(self._slots.pop(adapter).index)
        self.drop_if_unloaded(adapter)

    def unload(self, adapter: AdapterRef) -> None:
        self._unloaded.append(adapter)
        self._leaving.add(adapter)
        self.drop_if_unloaded(adapter)

    def drop_if_unloaded(self, adapter: AdapterRef | None) -> None:
        """Let go of an unloaded adapter, unless a sequence or a load still needs it."""
        if adapter is None or adapter not in self._leaving or adapter in self._waiting.lines:
            return
        if slot := self._slots.get(adapter):
            if slot.loading or slot.ref_count:
                return
            self._free.append(self._slots.pop(adapter).index)
        self._leaving.remove(adapter)
        self._dropped.append(adapter)

    def take_dropped(self) -> list[AdapterRef]:
        """The adapters whose host copies can go."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _count_unplaced(self) -> int:
        """How many adapters have waiting sequences but no slot."""
        lines = self._waiting.lines
        return len(lines) - (None in lines) - sum(adapter in lines for adapter in self._slots)

    def _is_spare(self, adapter: AdapterRef) -> bool:
        slot, waiting = self._slots[adapter], self._waiting
        if slot.loading or slot.ref_count:
            return False
        return adapter not in waiting.lines or waiting.first_ticket(adapter) >= slot.gate

    def _set_gates(self, count: int) -> None:
        """Have this many slots gated: those that have been for longest, then the least busy."""
        slots = self._slots
        if min(count, len(slots)) == sum(slot.gate != OPEN for slot in slots.values()):
            return

        def precedence(adapter: AdapterRef) -> tuple[float, int]:
            return slots[adapter].gate, slots[adapter].ref_count + self._waiting.count(adapter)

        for place, adapter in enumerate(sorted(slots, key=precedence)):
            slot = slots[adapter]
            slot.gate = min(slot.gate, self._waiting.next_ticket) if place < count else OPEN
