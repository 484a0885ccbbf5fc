"""A late token costs the host what an early one does. Work is counted, not timed."""

import sys
import tracemalloc
from statistics import median

import pytest

from jaxllm.engine.scheduler import Scheduler
from jaxllm.server.admission.outputs import _MergedDelta
from jaxllm.server.grpc import generate, requests
from jaxllm.v1 import inference_pb2 as pb
from tests.server.harness import in_process, request
from tests.server.reciter import Reciter, reciting, tokens

OPENINGS = {
    "content": "",
    "reasoning": "<think>",
    "arguments": '<tool_call>{"name": "f", "arguments": {"a": "',
}


def work(step):
    """Return a step's median calls and temporary bytes, which copying all text would raise."""
    calls, held = [], []
    tracemalloc.start()
    try:
        for _ in range(33):
            events = []
            sys.setprofile(lambda *_, events=events: events.append(None))
            step()
            sys.setprofile(None)
            calls.append(len(events))
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            step()
            held.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    return median(calls), median(held)


@pytest.mark.parametrize("length", [4096, pytest.param(32768, marks=pytest.mark.slow)])
@pytest.mark.parametrize("part", OPENINGS)
def test_work_per_token_is_constant(reciter_model, part, length):
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with (
        reciting(reciter_model) as client,
        in_process(client, enable_auto_tool_choice=True, **parsers) as server,
    ):
        chat = pb.Chat(messages=[{"role": "user", "content": "Hi"}], tools=[{"name": "f"}])
        started = requests.start(server.service, request(chat, stop=["xy"], logprobs=0))
    reciter, reply = Reciter(), generate.GenerateReply(started, streamed=True)
    reciter.script, reciter.step_seconds = tokens(OPENINGS[part] + "x" * 2 * length), 0
    scheduler = Scheduler(reciter.capacity, prefix_caching=True)
    scheduler.add(started.generation.requests[0])
    unread = []

    def step():
        (output,) = scheduler.update_from_output(reciter.dispatch(scheduler.schedule())())
        delta = started.generation.update(output)
        chunk = pb.GenerateChunk.FromString(b"".join(reply.stream(0, delta)))
        unread[0].add(delta) if unread else unread.append(_MergedDelta(delta))
        return chunk.delta

    for _ in range(300):
        step()
    early_calls, early_bytes = work(step)
    for _ in range(length):
        last = step()
    late_calls, late_bytes = work(step)
    arguments = "".join(call.arguments for call in last.tool_calls)
    assert {"content": last.text, "reasoning": last.reasoning, "arguments": arguments}[part] == "x"
    assert late_calls <= early_calls and late_bytes < early_bytes + length / 4
