import asyncio
import threading

import pytest

from jaxllm.server.admission import pacing
from jaxllm.types.outputs import Delta


def test_the_loop_turns_between_slices_however_many_responses_are_made(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)
    events, responses = [], [[] for _ in range(8)]

    async def respond(pacer, written):
        async def write(piece):
            written.append(piece)
            events.append("slice")

        await pacer.write(iter(b"0 1 2 3 4".split()), write, [])

    async def scenario():
        pacer = pacing.Pacer()
        all_done = asyncio.gather(*(respond(pacer, written) for written in responses))
        while not all_done.done():
            await asyncio.sleep(0)
            events.append("turn")

    asyncio.run(scenario())
    assert responses == [[*b"0 1 2 3 4".split(), b""]] * 8
    assert "slice slice" not in " ".join(events[8:])  # the first slice of each waits for nothing


@pytest.mark.parametrize(("length", "is_on_loop"), [(100, True), (100_000, False)])
def test_only_a_long_text_is_parsed_off_the_loop(length, is_on_loop):
    threads, written = [], []

    def pieces():
        threads.append(threading.current_thread())
        yield b"answer"

    async def write(piece):
        written.append(piece)

    asyncio.run(pacing.Pacer().write(pieces(), write, [Delta(0, "a" * length, [])]))
    assert b"".join(written) == b"answer"
    assert (threads == [threading.current_thread()]) == is_on_loop
