"""Encodes large responses on the event loop, in short time slices.

A thread is the last resort: the loop then has to win the GIL back after each write to each stream.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator

from jaxllm.types.outputs import Delta

SLICE_SECONDS = 0.002
SLICE_BYTES = 2**20  # a slice also ends once it has made this many
POSITIONS_IN_A_PIECE = 16  # with 20 logprobs each, about a millisecond's work
# A chat's text is parsed in one call, at up to 1 us a character. A longer one needs a thread.
MAX_PARSED_CHARACTERS = 2**14


class Pacer:
    """Makes long responses take turns, so that many cost the event loop what one does."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def write(
        self,
        pieces: Iterator[bytes],
        write: Callable[[bytes], Awaitable[object]],
        deltas: Iterable[Delta],
    ) -> None:
        """Call `write` with the bytes of each time slice, even if there are none."""
        needs_thread = any(len(delta.text) > MAX_PARSED_CHARACTERS for delta in deltas)
        data, is_last = (b"", False) if needs_thread else _slice(pieces)
        await write(data)
        while not is_last:
            async with self._turn:
                await asyncio.sleep(0)
                data, is_last = (
                    await asyncio.to_thread(_slice, pieces) if needs_thread else _slice(pieces)
                )
            await write(data)


def _slice(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Return the pieces made in one time slice, joined, and whether they were the last."""
    made, size, deadline = [], 0, time.monotonic() + SLICE_SECONDS
    for piece in pieces:
        made.append(piece)
        size += len(piece)
        if size >= SLICE_BYTES or time.monotonic() >= deadline:
            return b"".join(made), False
    return b"".join(made), True
