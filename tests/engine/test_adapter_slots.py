"""Which adapter gets a slot next. test_random_traffic.py checks that swaps change no answer."""

import sys
from itertools import count

import pytest

from jaxllm.types.requests import EngineRequest
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import Rig, adapter, solo

IDS = count()


def request(name, max_tokens=1, prompt=(1, 2), serial=0):
    return EngineRequest(
        id=next(IDS),
        prompt_token_ids=TokenIds.of(prompt),
        max_tokens=max_tokens,
        adapter=name and adapter(name, serial),
    )


def loads(rig):
    return "".join(each.name for each in rig.executor.loads)


def run(rig, steps):
    for _ in range(steps):
        rig.step()


def test_the_least_recently_used_adapter_is_evicted():
    rig = Rig(max_loras=2)
    for name in "abacab":
        rig.finish(request(name))
    assert loads(rig) == "abcb"


def test_one_step_mixes_adapters_and_the_base_model():
    rig = Rig(max_loras=2)
    rig.finish(request("a", 9), request(None, 9), request("b", 9))
    assert max(len(plan.chunks) for plan in rig.executor.plans) == 3


def test_a_slow_adapter_load_delays_no_other_request():
    rig = Rig(max_loras=2, max_num_seqs=1)
    rig.finish(request("a"))
    rig.load_ends = lambda: False
    others = [request("a", 3), request(None, 3)]
    rig.add(request("b"), request("c"), *others)
    run(rig, 9)
    assert [rig.answer(each) for each in others] == list(map(solo, others))


@pytest.mark.parametrize("max_loras", [1, 2])
def test_each_adapter_is_loaded_once_for_all_the_requests_that_wait(max_loras):
    rig = Rig(max_loras=max_loras, max_num_seqs=4)
    requests = [request(name, 4) for name in [*"abc", "broken", None, *"de"] * 10]
    rig.finish(*requests)
    assert [each.name for each in rig.executor.loads] == [*"abc", "broken", *"de"]
    assert [rig.answer(each) for each in requests] == list(map(solo, requests))


def test_an_adapter_keeps_its_slot_until_it_has_served_its_request():
    rig = Rig(max_loras=1, max_num_seqs=1)
    rig.finish(request(None, 20), request("a"), request("b"))
    assert loads(rig) == "ab"


def test_a_preempted_sequence_keeps_its_adapter():
    rig = Rig(max_loras=1, num_pages=8, prefix_caching=False)
    requests = [request(None, 30), request("a", 30), request("b")]
    rig.finish(*requests)
    assert rig.scheduler.stats().num_preemptions and loads(rig) == "ab"
    assert [rig.answer(each) for each in requests] == list(map(solo, requests))


@pytest.mark.parametrize("residents", ["a", "abc"])
def test_requests_for_loaded_adapters_do_not_starve_another_adapter(residents):
    rig = Rig(max_loras=len(residents), max_num_seqs=64, num_pages=500)
    outsider = request("z")
    for step in range(30):
        rig.add(*(request(name, 8) for name in residents), *[outsider] * (step == 10))
        rig.step()
    assert rig.answer(outsider) == solo(outsider)


def test_only_the_least_busy_slot_is_drained_and_it_reopens_if_nobody_waits():
    rig = Rig(max_loras=2)
    rig.add(request("a", 50), request("a", 50), request("b", 50))
    run(rig, 5)
    outsider, busy, quiet = request("z"), request("a"), request("b")
    for each in (outsider, busy, quiet):
        rig.add(each)
        run(rig, 3)
    assert rig.outputs[busy.id] and not rig.outputs[quiet.id]
    rig.scheduler.abort(outsider.id)
    run(rig, 3)
    assert rig.outputs[quiet.id]


@pytest.mark.parametrize("name_of", [lambda index: "b", str], ids=["one adapter", "one each"])
def test_the_work_of_a_step_does_not_grow_with_the_requests_passed_over(name_of):
    def lines_run(num_waiting):
        rig, lines = Rig(max_loras=1), count()
        rig.add(request("a", 100), *(request(name_of(index)) for index in range(num_waiting)))
        run(rig, 5)

        def trace(*event):
            next(lines)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            run(rig, 5)
        finally:
            sys.settrace(previous)
        return next(lines)

    assert lines_run(5000) < 1.5 * lines_run(5)


def test_cached_pages_belong_to_one_load_of_one_adapter():
    rig = Rig(max_loras=1)
    loaded = [(None, 0), ("a", 0), ("b", 0), ("a", 1), ("a", 0)]
    requests = [request(name, prompt=range(13), serial=serial) for name, serial in loaded]
    for each in requests:
        rig.finish(each)
    assert list(map(rig.num_cached, requests)) == [0, 0, 0, 0, 12]


def test_a_request_overtaken_by_the_unload_is_served_and_leaves_nothing():
    rig, late = Rig(max_loras=1), request("a")
    rig.finish(request("a"))
    rig.scheduler.adapters.unload(late.adapter)
    assert rig.scheduler.stats().adapters_in_slots == ()
    rig.finish(late)
    assert rig.answer(late) == solo(late)
    assert not rig.scheduler.stats().adapters_in_slots and not rig.executor.on_host
