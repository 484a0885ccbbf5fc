"""The scheduler's policies. That they never change an answer is in test_random_traffic.py."""

from itertools import count

import pytest

from jaxllm.types.requests import EngineRequest, SamplerSettings
from jaxllm.types.step import LAST_SAMPLED
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import POISON, Rig, solo

IDS = count()


def request(prompt, max_tokens=1, stop=(), **sampler):
    return EngineRequest(
        id=next(IDS),
        prompt_token_ids=TokenIds.of(prompt),
        max_tokens=max_tokens,
        stop_token_ids=list(stop),
        sampler=SamplerSettings(**sampler),
    )


def chunk_sizes(rig):
    return [[len(chunk.token_ids) for chunk in plan.chunks] for plan in rig.executor.plans]


def admitted(rig):
    return [each.request.id for plan in rig.executor.plans for each in plan.admissions]


def cached_tokens(rig, prompt):
    probe = request(prompt)
    rig.finish(probe)
    assert rig.answer(probe) == solo(probe)
    return rig.num_cached(probe)


def test_running_sequences_come_first_and_prompts_take_the_rest_of_the_budget():
    rig = Rig(max_num_batched_tokens=8)
    rig.finish(request([1] * 3, 4), request([2] * 15), request([3] * 6))
    assert chunk_sizes(rig) == [[3, 5], [1, 7], [1, 3, 4], [1, 2]]


def test_decoding_does_not_wait_for_the_host_and_stops_at_max_tokens():
    rig = Rig()
    rig.finish(request([7, 8], 3))
    inputs = [plan.chunks[0].token_ids for plan in rig.executor.plans]
    assert inputs == [[7, 8], [LAST_SAMPLED], [LAST_SAMPLED]]


def test_a_late_stop_is_neither_reported_past_nor_cached():
    first, second, third = solo(request([1, 2], 3)).token_ids
    rig = Rig(page_size=1)
    stopped = request([1, 2], 10, stop=[second])
    rig.finish(stopped)
    assert len(rig.executor.plans) == 3  # one step too many
    assert rig.answer(stopped).token_ids == [first, second]
    assert cached_tokens(rig, [1, 2, first, second, third, 0]) == 3


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_tight_pool_preempts_without_livelock(depth):
    rig = Rig(
        depth=depth, prefix_caching=False, num_pages=8, page_size=16, max_num_batched_tokens=16
    )
    requests = [request([token_id] * 40, 60) for token_id in range(4)]
    rig.finish(*requests, max_steps=1000)
    assert rig.scheduler.stats().num_preemptions > 0
    assert [rig.answer(each) for each in requests] == [solo(each) for each in requests]
    assert admitted(rig).count(requests[0].id) == 1  # the oldest is never the victim


def test_a_request_that_can_never_fit_is_refused_at_once():
    rig = Rig(num_pages=8, page_size=16)
    long, greedy, exact = request([1] * 200), request([1] * 100, 30), request([1] * 100, 29)
    rig.add(long, greedy, exact)
    assert "200 tokens" in rig.outputs[long.id][0].error
    assert "128 tokens" in rig.outputs[greedy.id][0].error
    rig.finish()
    assert rig.answer(exact) == solo(exact)


def test_a_step_that_preempts_admits_nobody():
    rig = Rig(num_pages=20, page_size=2)
    rig.add(*(request([1], 30) for _ in range(3)))  # twins: a victim could come straight back
    while not rig.scheduler.idle:
        before = rig.scheduler.stats()
        rig.step()
        if rig.scheduler.stats().num_preemptions > before.num_preemptions:
            assert not rig.executor.plans[-1].admissions
    assert rig.scheduler.stats().num_preemptions > 0


def test_the_newest_is_preempted_and_resumes_before_those_that_wait():
    rig = Rig(num_pages=8, max_num_seqs=2, prefix_caching=False)
    old, new, late = request([1], 30), request([2], 30), request([3])
    rig.finish(old, new, late)
    assert admitted(rig) == [old.id, new.id, new.id, late.id]


def test_a_prompt_waits_rather_than_take_the_last_page_from_running_sequences():
    rig = Rig(num_pages=4)
    rig.finish(request([1] * 4, 4), request([2] * 12, 4))
    assert rig.scheduler.stats().num_preemptions == 0


def test_nobody_is_preempted_for_a_page_that_is_about_to_come_back():
    rig = Rig(num_pages=4, page_size=4)
    rig.finish(request([1] * 4, 6), request([2] * 4, 5))
    assert rig.scheduler.stats().num_preemptions == 0


def test_a_long_prompt_is_not_overtaken_while_it_waits_for_pages():
    rig = Rig(num_pages=8, page_size=4)
    requests = [request([1] * 12, 4), request([2] * 28), request([3])]
    rig.finish(*requests)
    assert admitted(rig) == [each.id for each in requests]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([*range(12), 40], 12),
        (range(12), 8),  # one token is always computed
        ([*range(7), 40, *range(8, 13)], 4),
        ([*range(4, 12), 40], 0),  # the same pages' tokens, after a different prefix
    ],
)
def test_hits_are_whole_pages_of_the_same_prefix(prompt, expected):
    rig = Rig()
    rig.finish(request(range(14)))
    assert cached_tokens(rig, prompt) == expected


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig()
    turn = request([1, 2, 3], 10)
    rig.finish(turn)
    assert cached_tokens(rig, [1, 2, 3, *solo(turn).token_ids, 4]) == 12


def test_prefix_caching_can_be_turned_off():
    rig = Rig(prefix_caching=False)
    assert [cached_tokens(rig, range(20)) for _ in range(2)] == [0, 0]


def test_eviction_takes_the_least_recently_used_tail():
    rig = Rig(num_pages=7)
    for prompt in ([1] * 9, [2] * 9, [1] * 9, [3] * 13):  # the last needs one page too many
        cached_tokens(rig, prompt)
    assert cached_tokens(rig, [1] * 9) == 8
    assert cached_tokens(rig, [2] * 9) == 4


def test_samples_of_one_prompt_compute_it_once_and_let_others_pass():
    rig = Rig(max_num_batched_tokens=64)
    samples = [request(range(18), sample_index=index) for index in range(3)]
    rig.finish(*samples, request([40] * 5))
    assert chunk_sizes(rig) == [[18, 5], [2, 2]]
    assert [rig.num_cached(each) for each in samples] == [0, 16, 16]


def test_a_request_that_is_passed_over_keeps_its_slot():
    rig = Rig(max_num_seqs=2)
    requests = [request(range(9), 5), request(range(9), 5), request([40], 5)]
    rig.finish(*requests)
    assert admitted(rig) == [each.id for each in requests]


def test_prompt_logprobs_read_no_cache_but_fill_it():
    rig = Rig()
    for _ in range(2):
        scored = request(range(13), prompt_logprobs=0)
        rig.finish(scored)
        assert rig.num_cached(scored) == 0
        assert rig.answer(scored) == solo(scored)
    assert cached_tokens(rig, range(13)) == 12


def test_cached_tokens_are_those_of_the_first_admission():
    rig = Rig(num_pages=13, page_size=1, max_num_batched_tokens=2)
    old, new = request([1], 8), request([2] * 10)
    rig.finish(old, new)
    first, again = (
        each for plan in rig.executor.plans for each in plan.admissions if each.request is new
    )
    assert again.cached_pages and not first.cached_pages
    assert rig.num_cached(new) == 0


def test_the_cache_is_reset_only_while_nothing_runs():
    rig = Rig()
    rig.add(request(range(9), 5))
    rig.step()
    assert not rig.scheduler.reset_prefix_cache()
    rig.finish()
    assert cached_tokens(rig, range(9)) == 8
    assert rig.scheduler.reset_prefix_cache()
    assert cached_tokens(rig, range(9)) == 0


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_a_nan_fails_its_request_and_leaves_nothing_cached(prompt_logprobs):
    rig = Rig()
    bad = request([*range(8), POISON], 5, prompt_logprobs=prompt_logprobs)
    rig.finish(bad)
    (output,) = rig.outputs[bad.id]
    assert output.finish_reason == "error"
    assert "--dtype bfloat16" in output.error
    assert cached_tokens(rig, range(9)) == 0


@pytest.mark.parametrize("aborted", [False, True])
def test_a_request_that_shares_a_prefix_with_a_failing_one_is_unharmed(aborted):
    rig = Rig()
    bad, good = request([*range(8), POISON], 5), request(range(9), 5)
    rig.add(bad, good)
    rig.step()
    if aborted:
        rig.scheduler.abort(bad.id)
    rig.finish()
    assert rig.executor.plans[1].admissions[0].cached_pages
    assert rig.answer(good) == solo(good)
