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
    ref_count: int = 0  # the running sequences that use it
    gate: float = OPEN  # only sequences with a lower ticket may be admitted


class AdapterSlots:
    """Assigns LoRA adapters to device slots. The caller runs the loads and reports how they end.

    A ticket is a sequence's number in order of arrival. For each adapter that waits for a slot, one
    slot is gated: it serves the tickets already issued, and no later ones. So every turn ends, yet
    serves a whole batch. Strict order of arrival would swap adapters for nearly every request.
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
        """Return the adapters that can run now, each with the first ticket that must still wait."""
        ready = [(adapter, slot.gate) for adapter, slot in self._slots.items() if not slot.loading]
        return dict([(None, OPEN), *ready])

    def awaited(self) -> set[AdapterRef]:
        """Return the adapters whose requests are waiting for them to reach a slot."""
        ready = self.gates()
        return {adapter for adapter in self._waiting.lines if adapter and adapter not in ready}

    def hold(self, adapter: AdapterRef | None) -> int:
        """Take a reference to the adapter's slot, and return the slot's index."""
        if adapter is None:
            return NO_ADAPTER
        slot = self._slots[adapter]
        slot.ref_count += 1
        return slot.index

    def release(self, adapter: AdapterRef | None) -> None:
        """Drop a reference. Steps in flight need none: a load never affects an earlier step."""
        if adapter is not None:
            self._slots[adapter].ref_count -= 1
            self._slots.move_to_end(adapter)
            self.drop_if_unloaded(adapter)

    def assign(self) -> list[tuple[AdapterRef, int]]:
        """Give slots to the adapters that have waited longest, and return the loads to start."""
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
        """Mark an adapter's load into its slot as complete."""
        slot = self._slots[adapter]
        slot.loading = False
        slot.gate = max(slot.gate, self._waiting.next_ticket)  # its turn starts only now
        self.drop_if_unloaded(adapter)

    def failed(self, adapter: AdapterRef) -> None:
        """Free the slot of an adapter whose load failed."""
        self._free.append(self._slots.pop(adapter).index)
        self.drop_if_unloaded(adapter)

    def unload(self, adapter: AdapterRef) -> None:
        self._unloaded.append(adapter)
        self._leaving.add(adapter)
        self.drop_if_unloaded(adapter)

    def drop_if_unloaded(self, adapter: AdapterRef | None) -> None:
        """Free an unloaded adapter's slot, unless a sequence or a load still needs it."""
        if adapter is None or adapter not in self._leaving or adapter in self._waiting.lines:
            return
        if slot := self._slots.get(adapter):
            if slot.loading or slot.ref_count:
                return
            self._free.append(self._slots.pop(adapter).index)
        self._leaving.remove(adapter)
        self._dropped.append(adapter)

    def take_dropped(self) -> list[AdapterRef]:
        """Return the adapters dropped since the last call, whose host copies can be freed."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _count_unplaced(self) -> int:
        """Count the adapters that have waiting sequences but no slot."""
        lines = self._waiting.lines
        return len(lines) - (None in lines) - sum(adapter in lines for adapter in self._slots)

    def _is_spare(self, adapter: AdapterRef) -> bool:
        """Return whether this adapter's slot can be given to another now."""
        slot, waiting = self._slots[adapter], self._waiting
        if slot.loading or slot.ref_count:
            return False
        return adapter not in waiting.lines or waiting.first_ticket(adapter) >= slot.gate

    def _set_gates(self, count: int) -> None:
        """Gate `count` slots, preferring those already gated and then the least busy."""
        slots = self._slots
        if min(count, len(slots)) == sum(slot.gate != OPEN for slot in slots.values()):
            return

        def precedence(adapter: AdapterRef) -> tuple[float, int]:
            return slots[adapter].gate, slots[adapter].ref_count + self._waiting.count(adapter)

        for place, adapter in enumerate(sorted(slots, key=precedence)):
            slot = slots[adapter]
            slot.gate = min(slot.gate, self._waiting.next_ticket) if place < count else OPEN
