"""The encoder cache: which image tiles have their features on the devices."""

from collections import OrderedDict

from jaxllm.engine.sequence import Sequence
from jaxllm.types.requests import Tile
from jaxllm.types.step import FIRST_FEATURE, Chunk, TileCapacity

# With these, a sequence without tiles needs no other path.
NO_TILES = TileCapacity(slots=0, tokens=1, per_step=0, whole=False)

type _Key = tuple[bytes, bytes]  # a request's cache scope, and the hash of a tile's pixels


class StepTiles:
    """The tiles that one step reads, and those that it must encode first."""

    def __init__(self) -> None:
        self.used: set[_Key] = set()
        self.to_encode: dict[int, Tile] = {}  # by slot


class TileCache:
    """An LRU cache of tiles' features. Steps run in order, so only the open step pins a slot."""

    def __init__(self, capacity: TileCapacity) -> None:
        self._capacity, self._length = capacity, capacity.tokens
        self._slots: OrderedDict[_Key, int] = OrderedDict()  # least recently used first

    def clear(self) -> None:
        self._slots.clear()

    def whole_around(self, sequence: Sequence, position: int) -> range:
        """Return the positions that must be computed in the same step as `position`."""
        if self._capacity.whole:
            for tile in sequence.tiles_in(position, position + 1, self._length):
                return range(tile.start, tile.start + self._length)
        return range(position, position + 1)

    def reach(self, sequence: Sequence, start: int, end: int, step: StepTiles) -> int:
        """Return the furthest end, up to `end`, at which a chunk's tiles still fit the step."""
        end = self.whole_around(sequence, end).start
        used, new = set(step.used), len(step.to_encode)
        for key, tile in self._tiles_in(sequence, start, end):
            new += key not in self._slots and key not in used
            used.add(key)
            if new > self._capacity.per_step or len(used) > self._capacity.slots:
                return max(start, tile.start)
        return end

    def feed(self, sequence: Sequence, chunk: Chunk, step: StepTiles) -> None:
        """Give a chunk's tiles slots, and replace their token ids with references to features."""
        start, end = chunk.start, chunk.start + len(chunk.token_ids)
        tiles = self._tiles_in(sequence, start, end)
        for key, _ in tiles:  # first, so that none of them makes way for another
            step.used.add(key)
            if key in self._slots:
                self._slots.move_to_end(key)
        for key, tile in tiles:
            if (slot := self._slots.get(key)) is None:
                if (slot := len(self._slots)) == self._capacity.slots:
                    _, slot = self._slots.popitem(last=False)
                self._slots[key], step.to_encode[slot] = slot, tile
            for position in range(max(start, tile.start), min(end, tile.start + self._length)):
                row = slot * self._length + position - tile.start
                chunk.token_ids[position - start] = FIRST_FEATURE - row

    def _tiles_in(self, sequence: Sequence, start: int, end: int) -> list[tuple[_Key, Tile]]:
        scope = sequence.request.cache_scope
        return [((scope, tile.key), tile) for tile in sequence.tiles_in(start, end, self._length)]
