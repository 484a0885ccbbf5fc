"""When the packed copy gives the cache's last pages up, and when it takes them back."""

import logging
from itertools import count, groupby

import pytest

from jaxllm.types.requests import EngineRequest, SamplerSettings
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import VOCABULARY, Rig, solo

CALM = 20
IDS = count()


@pytest.fixture
def rig(monkeypatch):
    """With room for 64 tokens beside the copy, and for 96 without it."""
    monkeypatch.setattr("jaxllm.engine.tail.CALM_STEPS", CALM)
    return Rig(num_pages=24, tail_pages=8, page_size=4)


def request(length, max_tokens=1):
    """With a prompt of its own."""
    number = next(IDS)
    prompt = [*divmod(number, VOCABULARY), *[0] * length][:length]
    return EngineRequest(
        id=number,
        prompt_token_ids=TokenIds.of(prompt),
        max_tokens=max_tokens,
        sampler=SamplerSettings(seed=0),
    )


def history(rig):
    return [gone for gone, _ in groupby(plan.copy_is_gone for plan in rig.executor.plans)]


def test_cached_prefixes_never_push_the_copy_out(rig):
    for _ in range(10):
        rig.finish(request(60, 5))
    assert history(rig) == [False]


@pytest.mark.parametrize("sizes", [[(96, 1)], [(4, 93)], [(30, 3)] * 3, [(4, 29)] * 3])
def test_it_gives_way_before_anyone_waits_or_is_preempted(rig, sizes):
    requests, whole = [request(*size) for size in sizes], Rig(num_pages=24, page_size=4)
    rig.finish(*requests)
    whole.finish(*requests)
    assert history(rig)[-1]
    assert rig.scheduler.stats() == whole.scheduler.stats()
    assert [rig.answer(each) for each in requests] == list(map(solo, requests))


def test_it_stays_for_a_request_that_would_have_to_wait_anyway(rig):
    rig.add(request(40, 10), request(60))
    for _ in range(8):
        rig.step()
    assert history(rig) == [False] and rig.scheduler.stats().num_waiting == 1


def test_it_returns_after_enough_small_steps_and_says_so(rig, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    rig.finish(request(96))
    for _ in range(2 * CALM):  # too large to gain from the copy
        rig.finish(request(8))
    for _ in range(CALM):
        rig.finish(request(2))
    assert history(rig) == [True]
    rig.finish(request(2))
    assert history(rig) == [True, False]
    gave_way, returned = caplog.messages
    assert "give way" in gave_way and "return" in returned


def test_it_does_not_return_between_bursts_or_to_a_cache_that_is_nearly_full(rig):
    for size in [96, 60] * 3:
        rig.finish(request(size))
        rig.finish(request(2, CALM - 2))
    assert history(rig) == [True]


def test_it_waits_for_the_tails_last_holder_and_a_shortage_calls_that_off(rig):
    first, holder = request(64, 3), request(2, 2 * CALM)
    rig.add(first, holder)
    while len(rig.outputs[holder.id]) < CALM + 10:
        rig.step()
    assert history(rig) == [False, True] and rig.scheduler._kv_cache.pool.num_reserved
    rig.finish(request(52))
    rig.finish(request(2))
    assert history(rig) == [False, True] and not rig.scheduler.stats().num_preemptions
    assert rig.answer(holder) == solo(holder)


def test_it_returns_to_a_cache_that_was_emptied(rig):
    rig.finish(request(96))
    rig.scheduler.reset_prefix_cache()
    rig.finish(request(2))
    assert history(rig) == [True, False]
