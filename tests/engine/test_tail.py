"""When the packed weights are evicted from the cache's last pages, and when they are restored."""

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
    """Return a rig with room for 64 tokens beside the packed weights, and 96 without them."""
    monkeypatch.setattr("jaxllm.engine.tail.CALM_STEPS", CALM)
    return Rig(num_pages=24, tail_pages=8, page_size=4)


def request(length, max_tokens=1):
    """Return a request whose prompt no other has."""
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


def test_cached_prefixes_never_evict_the_packed_weights(rig):
    for _ in range(10):
        rig.finish(request(60, 5))
    assert history(rig) == [False]


@pytest.mark.parametrize("sizes", [[(96, 1)], [(4, 93)], [(30, 3)] * 3, [(4, 29)] * 3])
def test_packed_weights_are_evicted_before_any_request_waits_or_is_preempted(rig, sizes):
    requests, whole = [request(*size) for size in sizes], Rig(num_pages=24, page_size=4)
    rig.finish(*requests)
    whole.finish(*requests)
    assert history(rig)[-1]
    assert rig.scheduler.stats() == whole.scheduler.stats()
    assert [rig.answer(each) for each in requests] == list(map(solo, requests))


def test_packed_weights_stay_for_a_request_that_would_have_to_wait_anyway(rig):
    rig.add(request(40, 10), request(60))
    for _ in range(8):
        rig.step()
    assert history(rig) == [False] and rig.scheduler.stats().num_waiting == 1


def test_packed_weights_are_restored_after_enough_small_steps_with_a_log_line(rig, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    rig.finish(request(96))
    for _ in range(2 * CALM):  # too large to gain from the copy
        rig.finish(request(8))
    for _ in range(CALM):
        rig.finish(request(2))
    assert history(rig) == [True]
    rig.finish(request(2))
    assert history(rig) == [True, False]
    evicted, returned = caplog.messages
    assert "give way" in evicted and "return" in returned


def test_packed_weights_are_not_restored_between_bursts_or_in_a_nearly_full_cache(rig):
    for size in [96, 60] * 3:
        rig.finish(request(size))
        rig.finish(request(2, CALM - 2))
    assert history(rig) == [True]


def test_a_restore_waits_until_the_tail_is_free_and_a_shortage_cancels_it(rig):
    first, long_running = request(64, 3), request(2, 2 * CALM)
    rig.add(first, long_running)
    while len(rig.outputs[long_running.id]) < CALM + 10:
        rig.step()
    assert history(rig) == [False, True] and rig.scheduler._kv_cache.pool.num_reserved
    rig.finish(request(52))
    rig.finish(request(2))
    assert history(rig) == [False, True] and not rig.scheduler.stats().num_preemptions
    assert rig.answer(long_running) == solo(long_running)


def test_packed_weights_are_restored_when_the_prefix_cache_is_reset(rig):
    rig.finish(request(96))
    rig.scheduler.reset_prefix_cache()
    rig.finish(request(2))
    assert history(rig) == [True, False]
