import asyncio

from jaxllm.server import pacing


def test_the_loop_turns_between_slices_however_many_responses_are_made(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)
    events, responses = [], [[] for _ in range(8)]

    async def respond(pacer, written):
        async def write(piece):
            written.append(piece)
            events.append("slice")

        await pacer.write(b"0 1 2 3 4".split(), write, on_progress=lambda: None)

    async def scenario():
        pacer = pacing.Pacer()
        all_done = asyncio.gather(*(respond(pacer, written) for written in responses))
        while not all_done.done():
            await asyncio.sleep(0)
            events.append("turn")

    asyncio.run(scenario())
    assert responses == [b"0 1 2 3 4".split()] * 8
    assert "slice slice" not in " ".join(events[8:])  # the first slice of each waits for nothing
