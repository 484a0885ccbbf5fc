"""When masks are made, and whom a slow one holds up."""

import threading
from concurrent.futures import Future
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from jaxllm.engine import grammar_matcher
from jaxllm.engine.batching_pool import BatchingPool
from jaxllm.engine.loop import run_engine
from jaxllm.engine.messages import Stop, Submit, UseVocabulary
from jaxllm.types.requests import Constraint, EngineRequest
from jaxllm.types.token_ids import TokenIds
from tests.engine.grammars import EOS, TOKENS, Lane, constraint
from tests.engine.simulator import Answer, Rig, SimulatedExecutor, solo


def constrained(id_, pattern, max_tokens=20, **others):
    return EngineRequest(
        id=id_,
        prompt_token_ids=TokenIds.of([1, 2, 3]),
        max_tokens=max_tokens,
        stop_token_ids=EOS,
        constraint=constraint(pattern, **others),
    )


def free(id_, max_tokens):
    return EngineRequest(id=id_, prompt_token_ids=TokenIds.of([4]), max_tokens=max_tokens)


class Tracing(SimulatedExecutor):
    def __init__(self):
        super().__init__()
        self.trace = []

    def dispatch(self, plan):
        self.trace.append("whole")
        return super().begin(plan).sample({})

    def begin(self, plan):
        number, step = len(self.plans), super().begin(plan)
        self.trace.append(f"body {number}")

        def sample(masks):
            self.trace.append(f"sample {number}")
            wait = step.sample(masks)
            return lambda: self.trace.append(f"read {number}") or wait()

        return SimpleNamespace(is_running=lambda: True, sample=sample)


def serve(executor, requests, on_finish=lambda id_: None):
    commands, outputs = SimpleQueue(), {request.id: [] for request in requests}
    commands.put(UseVocabulary(TOKENS))
    commands.put(Submit(requests))

    def emit(event):
        for output in event.outputs:
            outputs[output.request_id].append(output)
            if output.finish_reason:
                on_finish(output.request_id)
        if all(each and each[-1].finish_reason for each in outputs.values()):
            commands.put(Stop())

    run_engine(executor, commands, emit, prefix_caching=True)
    return [Answer.join(each) for each in outputs.values()]


def test_only_the_sampler_waits_and_only_while_a_constrained_request_runs(monkeypatch):
    compute = grammar_matcher.GrammarMatcher._request_mask

    def at_once(self, token_id):
        compute(self, token_id)
        self._workers.quick.start()
        assert self._workers.quick.wait(self.mask, 30)

    monkeypatch.setattr(grammar_matcher.GrammarMatcher, "_request_mask", at_once)
    executor, requests = Tracing(), [constrained(0, "[a-f]{9}", max_tokens=3), free(1, 5)]
    assert serve(executor, requests) == list(map(solo, requests))
    assert ", ".join(executor.trace) == (
        "body 0, sample 0, body 1, read 0, sample 1, body 2, read 1, sample 2, whole, read 2, whole"
    )


@pytest.mark.timeout(60)
def test_others_finish_while_a_grammar_compiles_and_its_mask_wakes_the_loop(monkeypatch):
    stuck, quick, plain = constrained(0, "hello|help"), constrained(1, "[a-f]{9}"), free(2, 30)
    compile_, may_compile, finished = type(TOKENS).matcher, threading.Event(), []

    def matcher(self, grammar):
        if "hello" in grammar:
            assert may_compile.wait(30)
        return compile_(self, grammar)

    def on_finish(id_):
        finished.append(id_)
        if len(finished) == 2:
            threading.Timer(0.05, may_compile.set).start()  # the loop is asleep by then

    monkeypatch.setattr(type(TOKENS), "matcher", matcher)
    executor = Tracing()
    assert serve(executor, [stuck, quick, plain], on_finish) == [*map(solo, (stuck, quick, plain))]
    assert finished[-1] == stuck.id
    assert len(executor.plans) < 70, "the loop spun while it waited"


@pytest.mark.timeout(60)
def test_others_finish_while_a_mask_that_seemed_quick_is_stuck(monkeypatch):
    requests = [constrained(id_, "[a-f]{9}") for id_ in range(4)]
    compute, may_go_on, finished = grammar_matcher.GrammarMatcher._compute, threading.Event(), []

    def stuck_at_the_fourth(self, token_id):
        if (self._request.id, self._num_generated) == (0, 4):
            assert self.is_quick and may_go_on.wait(30)
        return compute(self, token_id)

    def on_finish(id_):
        finished.append(id_)
        if len(finished) == 3:
            may_go_on.set()

    monkeypatch.setattr(grammar_matcher, "QUICK_SECONDS", 60)
    monkeypatch.setattr(grammar_matcher.GrammarMatcher, "_compute", stuck_at_the_fourth)
    assert serve(SimulatedExecutor(), requests, on_finish) == list(map(solo, requests))
    assert finished[-1] == 0


@pytest.mark.parametrize("others", [[], [free(1, 6)], [free(1, 30)]])
def test_the_loop_makes_quick_masks_itself_only_with_nobody_to_hold_up(monkeypatch, others):
    compute, finished, company = grammar_matcher.GrammarMatcher._compute, [], []

    def noting(self, token_id):
        if threading.current_thread() is threading.main_thread():
            company.append(len(others) - len(finished))
        return compute(self, token_id)

    monkeypatch.setattr(grammar_matcher, "QUICK_SECONDS", 60)
    monkeypatch.setattr(grammar_matcher.GrammarMatcher, "_compute", noting)
    requests = [constrained(0, "[a-f]{18}"), *others]
    assert serve(SimulatedExecutor(), requests, finished.append) == list(map(solo, requests))
    assert not any(company)
    assert company or others


def test_quick_masks_are_made_by_one_thread_unless_it_is_stuck():
    pool, may_go_on = BatchingPool(2, "masks"), threading.Event()
    jobs = [pool.submit(threading.get_ident) for _ in range(64)]
    pool.start()
    assert pool.wait(jobs[-1], 30) and len({job.result() for job in jobs}) == 1
    stuck, behind = pool.submit(may_go_on.wait, 30), pool.submit(int)
    pool.start()
    assert any(pool.wait(behind, 0.01) for _ in range(2000)) and not stuck.done()
    may_go_on.set()
    pool.shutdown()


def test_a_job_reports_its_end_and_its_error_and_a_cancelled_one_never_runs():
    pool, seen = BatchingPool(1, "masks"), []
    failing, cancelled = pool.submit(int, "x"), pool.submit(seen.append, "ran")
    failing.add_done_callback(seen.append)
    cancelled.cancel()
    assert not failing.done() and not seen
    pool.work()
    failing.add_done_callback(seen.append)
    assert seen == [failing, failing]
    with pytest.raises(ValueError, match="invalid literal"):
        failing.result()


def test_a_step_waits_for_quick_masks_only_while_the_devices_are_busy():
    late, slow = (SimpleNamespace(is_quick=each, mask=Future()) for each in (True, False))
    pool = BatchingPool(1, "masks")
    grammar_matcher.await_quick_masks(
        [slow], pool, devices_are_busy=lambda: pytest.fail("it waited")
    )
    busy = [False, True, True]
    grammar_matcher.await_quick_masks([slow, late], pool, devices_are_busy=busy.pop)
    assert not busy


@pytest.mark.parametrize(
    ("polls_apart", "at_a_time", "waits"), [(1, 4, True), (1, 1, False), (4, 20, False)]
)
def test_a_step_keeps_waiting_while_masks_arrive_quickly(
    monkeypatch, polls_apart, at_a_time, waits
):
    clock = []
    matchers = [SimpleNamespace(is_quick=True, mask=Future()) for _ in range(40)]
    queue = [each.mask for each in matchers]

    def wait(mask, seconds):
        if not mask.done():
            clock.append(seconds)
            for _ in range(at_a_time * (len(clock) % polls_apart == 0)):
                queue.pop(0).set_result(None)
            pool.num_queued = len(queue)
        return mask.done()

    pool = SimpleNamespace(num_queued=40, wait=wait, start=int, start_all=int)
    monkeypatch.setattr(grammar_matcher, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
    grammar_matcher.await_quick_masks(matchers, pool, devices_are_busy=lambda: False)
    assert (not queue) == waits


@pytest.mark.parametrize(
    ("seconds", "first", "lane"), [(-1, "slow", "slow"), (60, "fresh", "quick")]
)
def test_no_grammar_work_queues_behind_a_slower_kind(monkeypatch, seconds, first, lane):
    monkeypatch.setattr(grammar_matcher, "QUICK_SECONDS", seconds)
    workers = grammar_matcher.Workers(Lane(), Lane(), Lane())
    follower = grammar_matcher.GrammarMatcher(
        constrained(0, "[ab]c", compiles_slowly=first == "slow"), TOKENS, workers
    )
    getattr(workers, first).work()
    assert follower.mask.done() and not follower.is_quick
    follower.advance(0)
    getattr(workers, lane).work()
    assert int.from_bytes(follower.mask.result(0), "little") == 1 << 2
    assert follower.is_quick == (lane == "quick")


def test_a_grammar_that_runs_out_of_fuel_fails_only_its_request():
    heavy = EngineRequest(
        id=0,
        prompt_token_ids=TokenIds.of([1]),
        max_tokens=20,
        stop_token_ids=EOS,
        constraint=Constraint(grammar=f"start: /xyz{'a?' * 2000}/"),
    )
    rig, other = Rig(), constrained(1, "[a-f]{9}")
    rig.finish(heavy, other)
    assert "could not go on after" in rig.outputs[0][-1].error
    assert rig.answer(other) == solo(other)


def test_an_aborted_request_is_not_compiled():
    rig = Rig(mask_ends=lambda: False)
    rig.add(constrained(0, "q"))
    rig.step()
    rig.scheduler.abort(0)
    [(future, *_)] = rig.lane.pending
    assert future.cancelled()
    rig.finish()
