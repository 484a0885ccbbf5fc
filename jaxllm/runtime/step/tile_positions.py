"""What tiles change about the tokens in and after them: RoPE positions, and how far they see.

Under M-RoPE a token has a time, a row and a column, which are equal for text. A tile's tokens count
rows and columns from its corner, and the next text goes on from the largest of them. So these
positions fall behind those in the cache. They follow from a request's tiles alone, and so do not
depend on how its prompt was cut, cached or preempted.
"""

from collections.abc import Sequence

import numpy as np

from jaxllm.runtime.step.batching import Placed
from jaxllm.types.requests import Tile

# For each tile: its range of cache positions, its width, its first token's time and corner, and the
# shift of the text after it. The first entry is for the text before all tiles.
_ENTRY = np.dtype(
    [(name, np.int32) for name in ("start", "end", "columns", "time", "corner", "shift")]
)


class TilePositions:
    """Fills in the `rope` and `horizon` fields of a step's tokens, if the model has them."""

    def __init__(self, slots: int) -> None:
        self._tables = [_table([])] * slots
        # One more, which padding's slot of -1 reads.
        self._last = np.zeros(slots + 1, _ENTRY)
        self._last["end"][-1] = -1

    def admit(self, slot: int, tiles: Sequence[Tile]) -> None:
        self._tables[slot] = table = _table(tiles)
        self._last[slot] = table[-1]

    def fill(self, placed: Placed, tokens: np.ndarray) -> None:
        if {"rope", "horizon"}.isdisjoint(fields := tokens.dtype.names or ()):
            return
        positions, entries = tokens["position"], self._last[tokens["slot"]]
        if (positions < entries["end"]).any():  # not in a step of decodes
            for chunk, end in zip(placed.chunks, placed.ends, strict=True):
                if len(table := self._tables[chunk.slot]) > 1:
                    own = slice(end - len(chunk.token_ids), end)
                    entries[own] = table[table["start"].searchsorted(positions[own], "right") - 1]
        if "horizon" in fields:
            tokens["horizon"] = np.maximum(positions, entries["end"] - 1)
        if "rope" in fields:
            tokens["rope"] = (positions + entries["shift"])[:, None]
            if (inside := positions < entries["end"]).any():
                tiles = entries[inside]
                places = np.divmod(positions[inside] - tiles["start"], tiles["columns"])
                tokens["rope"][inside] = np.stack([tiles["time"], *(places + tiles["corner"])], 1)


def _table(tiles: Sequence[Tile]) -> np.ndarray:
    entries, corner, shift = [(0, 0, 1, 0, 0, 0)], 0, 0
    for tile in tiles:
        if tile.time is None:
            corner = tile.start + shift
        time = corner + (tile.time or 0)
        shift = max(time + 1, corner + tile.rows, corner + tile.columns) - tile.end
        entries.append((tile.start, tile.end, tile.columns, time, corner, shift))
    return np.array(entries, _ENTRY)
