"""The encoder cache: which image tiles have their features on the devices."""

from collections import OrderedDict

from jaxllm.engine.sequence import Sequence
from jaxllm.types.requests import Tile
from jaxllm.types.step import FIRST_FEATURE, Chunk, Encoding, TileCapacity

NO_TILES = TileCapacity(slots=0, tokens=1, per_step=0)

type _Key = tuple[bytes, bytes]  # a request's cache scope, and the hash of a tile's pixels


class StepTiles:
    """The tiles that one step reads, and those that it must encode first."""

    def __init__(self) -> None:
        self.used: dict[_Key, int] = {}  # with the count of each one's slots
        self.to_encode: list[Encoding] = []


class TileCache:
    """An LRU cache of tiles' features. Steps run in order, so only the open step pins a slot."""

    def __init__(self, capacity: TileCapacity) -> None:
        self._capacity = capacity
        self._slots: OrderedDict[_Key, list[int]] = OrderedDict()  # least recently used first
        self.clear()

    def clear(self) -> None:
        self._slots.clear()
        self._free = list(reversed(range(self._capacity.slots)))

    def whole_around(self, sequence: Sequence, position: int) -> range:
        """Return the positions that must be computed in the same step as `position`."""
        if self._capacity.whole:
            for tile in sequence.tiles_in(position, position + 1):
                return range(tile.start, tile.end)
        return range(position, position + 1)

    def reach(self, sequence: Sequence, start: int, end: int, step: StepTiles) -> int:
        """Return the furthest end, up to `end`, at which a chunk's tiles still fit the step."""
        if not sequence.request.tiles:
            return end
        end = self.whole_around(sequence, end).start
        if not (tiles := self._tiles_in(sequence, start, end)):
            return end
        used, pinned = set(step.used), sum(step.used.values())
        encoded = sum(tile.num_features for tile, _ in step.to_encode)
        for key, tile in tiles:
            if key in used:
                continue
            used.add(key)
            pinned += self._count_slots(tile)
            new = tile.num_features * (key not in self._slots)
            is_too_slow = new and encoded and encoded + new > self._capacity.per_step
            if is_too_slow or pinned > self._capacity.slots:
                return max(start, tile.start)
            encoded += new
        return end

    def feed(self, sequence: Sequence, chunk: Chunk, step: StepTiles) -> None:
        """Give a chunk's tiles slots, and replace their token ids with references to features."""
        if not sequence.request.tiles:
            return
        start, end, size = chunk.start, chunk.start + len(chunk.token_ids), self._capacity.tokens
        tiles = self._tiles_in(sequence, start, end)
        for key, tile in tiles:  # first, so that none of them makes way for another
            step.used[key] = self._count_slots(tile)
            if key in self._slots:
                self._slots.move_to_end(key)
        for key, tile in tiles:
            if (slots := self._slots.get(key)) is None:
                self._slots[key] = slots = self._allocate(step.used[key])
                step.to_encode.append(Encoding(tile, slots))
            for position, index in tile.features_in(start, end):
                row = slots[index // size] * size + index % size
                chunk.token_ids[position - start] = FIRST_FEATURE - row

    def _allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._free += self._slots.popitem(last=False)[1]
        return [self._free.pop() for _ in range(count)]

    def _count_slots(self, tile: Tile) -> int:
        return -(-tile.num_features // self._capacity.tokens)

    def _tiles_in(self, sequence: Sequence, start: int, end: int) -> list[tuple[_Key, Tile]]:
        scope = sequence.request.cache_scope
        return [((scope, tile.key), tile) for tile in sequence.tiles_in(start, end)]
