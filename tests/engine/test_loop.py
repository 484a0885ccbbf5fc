import threading
from itertools import accumulate
from queue import SimpleQueue

import pytest
from msgspec import structs

from jaxllm.engine.loop import run_engine
from jaxllm.engine.messages import (
    Abort,
    Died,
    GetStats,
    LoadAdapter,
    Outputs,
    Reply,
    Sleep,
    Stop,
    Submit,
    UnloadAdapter,
    WakeUp,
)
from jaxllm.types.errors import EngineError
from jaxllm.types.requests import AdapterRef, EngineRequest
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import Answer, SimulatedExecutor, adapter, solo


class TracingExecutor(SimulatedExecutor):
    def __init__(self, **capacity):
        super().__init__(**capacity)
        self.trace = []

    def dispatch(self, plan):
        step = len(self.plans)
        wait = super().dispatch(plan)
        self.trace.append(f"dispatch {step}")
        return lambda: self.trace.append(f"read {step}") or wait()


def serve(executor, max_tokens, stop_after):
    commands, events = SimpleQueue(), []
    commands.put(
        Submit([EngineRequest(id=0, prompt_token_ids=TokenIds.of([1]), max_tokens=max_tokens)])
    )

    def emit(event):
        events.append(event)
        if len(events) == stop_after:
            commands.put(Stop())

    run_engine(executor, commands, emit, prefix_caching=True)
    assert executor.closed
    return events


def test_a_step_is_dispatched_before_the_one_before_it_is_read():
    executor = TracingExecutor()
    serve(executor, max_tokens=3, stop_after=3)
    assert ", ".join(executor.trace) == "dispatch 0, dispatch 1, read 0, dispatch 2, read 1, read 2"


def test_stopping_waits_for_the_step_in_flight_and_starts_no_other():
    executor = TracingExecutor()
    serve(executor, max_tokens=100, stop_after=1)
    assert executor.trace == ["dispatch 0", "dispatch 1", "read 0", "read 1"]


def test_a_request_that_can_never_fit_is_answered_without_a_step():
    executor = TracingExecutor()
    (event,) = serve(executor, max_tokens=10**6, stop_after=1)
    assert isinstance(event, Outputs) and event.outputs[0].finish_reason == "error"
    assert not executor.trace


def test_an_executor_that_raises_ends_the_loop_with_its_message():
    executor = SimulatedExecutor()
    executor.dispatch = lambda plan: {}["lost"]
    assert serve(executor, 3, stop_after=1) == [Died("The engine has died: KeyError: 'lost'")]


class Engine:
    """A loop on a thread. Its loads end when the test says so."""

    def __init__(self, max_loras):
        self.executor = SimulatedExecutor(max_loras=max_loras)
        self.events, self.naps = SimpleQueue(), SimpleQueue()
        self._commands = SimpleQueue()
        self.qsize = self._commands.qsize
        self.thread = threading.Thread(
            target=run_engine,
            args=(self.executor, self, self.events.put),
            kwargs={"prefix_caching": True},
            daemon=True,
        )
        self.thread.start()
        self.settle()

    def put(self, message):
        self._commands.put(message)

    def get(self):
        if self._commands.empty():
            self.naps.put(None)
        return self._commands.get()

    def settle(self):
        """Wait until the loop sleeps, which one that spins never does. Returns the new events."""
        self.naps.get(timeout=30)
        return [self.events.get() for _ in range(self.events.qsize())]

    def send(self, command):
        self.put(command)
        return self.settle()

    def finish_load(self, error=None):
        self.executor.finish_load(error)
        return self.settle()

    def in_slots(self):
        (reply,) = self.send(GetStats(0))
        return reply.value.adapters_in_slots


@pytest.fixture
def engine(request):
    engine = Engine(getattr(request, "param", 1))
    yield engine
    engine.put(Stop())
    engine.thread.join()


def asking(request_id, adapter):
    return EngineRequest(
        id=request_id, prompt_token_ids=TokenIds.of([1, 2]), max_tokens=5, adapter=adapter
    )


def test_a_weight_or_memory_change_runs_between_earlier_and_later_requests(engine):
    """The first request is held up by its adapter, and the last is aborted while it is held."""
    order = []
    engine.executor.wake_up = lambda tags: order.append("change")
    engine.executor.why_not_ready = lambda: None
    adapter = AdapterRef(name="a", folder="", stamp="", serial=0)
    commands = [Submit([asking(0, adapter)]), WakeUp(-1, []), Submit([asking(1, None)])]
    for command in (*commands, Submit([asking(2, None)]), Abort([2])):
        assert engine.send(command) == []
    assert not order
    events = engine.finish_load()
    reply = events.index(Reply(-1, None))
    assert order == ["change"]
    assert [output.request_id for output in outputs_of(events[:reply])] == [0] * 5
    assert [output.request_id for output in outputs_of(events[reply + 1 :])] == [1] * 5


def test_a_change_waits_for_a_load_into_a_slot_that_nobody_wants_any_longer(engine):
    engine.executor.sleep = lambda keep_weights, host_bytes: None
    engine.executor.why_not_ready = lambda: None
    adapter = AdapterRef(name="a", folder="", stamp="", serial=0)
    for command in (Submit([asking(0, adapter)]), Sleep(-1, True), Abort([0])):
        assert engine.send(command) == []
    assert engine.finish_load() == [Reply(-1, None)]


def outputs_of(events):
    return [output for event in events for output in event.outputs]


def test_others_run_during_a_load_and_the_loop_sleeps_until_it_ends(engine):
    adapted, base = asking(0, adapter("a")), asking(1, None)
    assert Answer.join(outputs_of(engine.send(Submit([adapted, base])))) == solo(base)
    assert Answer.join(outputs_of(engine.finish_load())) == solo(adapted)


def test_load_calls_are_answered_when_they_end_and_take_no_slot(engine):
    assert engine.send(LoadAdapter(7, adapter("a"))) == []
    assert engine.send(LoadAdapter(8, adapter("broken"))) == []
    assert engine.finish_load() == [Reply(7, None)]
    assert engine.finish_load() == [Reply(8, "broken is truncated")]
    assert engine.in_slots() == ()


def test_an_unloaded_adapter_serves_what_was_submitted_and_then_holds_nothing(engine):
    request = asking(0, adapter("a"))
    engine.send(Submit([request]))
    engine.send(UnloadAdapter(request.adapter))
    assert engine.in_slots() == ("a",)
    assert Answer.join(outputs_of(engine.finish_load())) == solo(request)
    assert not engine.executor.on_host
    assert engine.in_slots() == ()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("broken", None, "broken is truncated"),
        ("a", MemoryError("full"), "The adapter 'a' could not be loaded: MemoryError: full"),
    ],
)
def test_a_failed_load_fails_only_its_requests_and_frees_the_slot(engine, name, error, message):
    good = asking(1, adapter("good"))
    engine.send(Submit([asking(0, adapter(name)), good, asking(2, adapter(name))]))
    failed = outputs_of(engine.finish_load(error))
    assert [(each.request_id, each.error) for each in failed] == [(0, message), (2, message)]
    assert Answer.join(outputs_of(engine.finish_load())) == solo(good)


def test_a_load_that_reports_a_broken_device_ends_the_engine(engine):
    engine.send(Submit([asking(0, adapter("a"))]))
    engine.executor.finish_load(EngineError("the GPU is lost"))
    assert engine.events.get(timeout=30) == Died("The engine has died: the GPU is lost")


@pytest.mark.parametrize("engine", [0], indirect=True)
def test_without_slots_adapters_are_refused_with_the_flag(engine):
    (output,) = outputs_of(engine.send(Submit([asking(0, adapter("a"))])))
    (reply,) = engine.send(LoadAdapter(1, adapter("a")))
    assert "--enable-lora" in output.error and "--enable-lora" in reply.value
    assert engine.send(UnloadAdapter(adapter("a"))) == []


def test_a_pipeline_keeps_a_step_in_each_stage_and_spreads_the_sequences_over_them():
    executor, commands, ends = TracingExecutor(stages=3), SimpleQueue(), []
    requests = [
        EngineRequest(id=n, prompt_token_ids=TokenIds.of([n]), max_tokens=20) for n in range(6)
    ]
    commands.put(Submit(requests))

    def emit(event):
        ends.extend(output for output in event.outputs if output.finish_reason)
        if len(ends) == len(requests):
            commands.put(Stop())

    run_engine(executor, commands, emit, prefix_caching=True)
    in_flight = list(accumulate(1 if "dispatch" in entry else -1 for entry in executor.trace))
    assert set(in_flight[10:-10]) == {2, 3}
    assert {len(plan.chunks) for plan in executor.plans[1:-6]} == {2}


def test_a_third_step_is_queued_only_behind_quick_ones():
    executor, commands, tokens = TracingExecutor(), SimpleQueue(), {}
    executor.capacity = structs.replace(executor.capacity, quick_tokens=2)
    lengths = [8, 16, 24]
    requests = [
        EngineRequest(id=n, prompt_token_ids=TokenIds.of([n]), max_tokens=n) for n in lengths
    ]
    commands.put(Submit(requests))

    def emit(event):
        for output in event.outputs:
            tokens.setdefault(output.request_id, []).extend(output.token_ids)
        if list(map(len, tokens.values())) == lengths:
            commands.put(Stop())

    run_engine(executor, commands, emit, prefix_caching=True)
    in_flight = accumulate(1 if "dispatch" in entry else -1 for entry in executor.trace)
    at_dispatch = [
        n for n, entry in zip(in_flight, executor.trace, strict=True) if "dispatch" in entry
    ]
    assert at_dispatch == [1] + [2] * 8 + [3] * 15
    assert list(tokens.values()) == [solo(request).token_ids for request in requests]
