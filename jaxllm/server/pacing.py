"""Makes large responses on the event loop, a slice of time at a time.

A thread would not do: the loop would have to win the GIL back after each write to each stream.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

SLICE_SECONDS = 0.002
SLICE_BYTES = 2**20  # a slice also ends once it has made this many
POSITIONS_IN_A_PIECE = 16  # with 20 logprobs each, about a millisecond's work


class Pacer:
    """Responses that need more than one slice take turns, so many cost the loop what one does."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def write(
        self,
        pieces: Iterable[bytes],
        write: Callable[[bytes], Awaitable[object]],
        on_progress: Callable[[], None],
    ) -> None:
        """Write what each slice makes. `on_progress` is called before each slice but the first."""
        made: list[bytes] = []
        size, deadline = 0, time.monotonic() + SLICE_SECONDS
        for piece in pieces:
            made.append(piece)
            size += len(piece)
            if size >= SLICE_BYTES or time.monotonic() >= deadline:
                if data := b"".join(made):
                    await write(data)
                async with self._turn:
                    await asyncio.sleep(0)
                on_progress()
                made, size, deadline = [], 0, time.monotonic() + SLICE_SECONDS
        if data := b"".join(made):
            await write(data)
