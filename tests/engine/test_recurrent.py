"""Where a model with recurrent state resumes. The simulator checks each state that is read."""

import random
from itertools import count

import pytest

from jaxllm.types.requests import EngineRequest, SamplerSettings
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import VOCABULARY, Rig, solo

PAGE = 8
_ids = count()


def tokens(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def request(prompt, max_tokens=2, **settings):
    return EngineRequest(
        id=next(_ids), prompt_token_ids=TokenIds.of(prompt), max_tokens=max_tokens, **settings
    )


def rig_with(state_rows=16, **limits):
    limits = {"num_pages": 200, "max_num_seqs": 4, "max_num_batched_tokens": 128} | limits
    return Rig(page_size=PAGE, state_rows=state_rows, **limits)


def resumed_at(rig, *requests):
    rig.finish(*requests)
    assert list(map(rig.answer, requests)) == list(map(solo, requests))
    return list(map(rig.num_cached, requests))


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("length", range(20, 20 + PAGE))
def test_the_next_turn_resumes_within_a_page_of_the_last_answers_end(length, stops):
    rig, first = rig_with(), request(tokens(21), length)
    answer = solo(first).token_ids
    if stops:  # so that a surplus step is in flight at its end
        first = request(tokens(21), 99, stop_token_ids=answer[-1:])
        answer = solo(first).token_ids
    rig.finish(first)
    history = tokens(21) + answer
    [start] = resumed_at(rig, request(history + tokens(9, seed=1)))
    assert 0 < len(history) - start <= PAGE


@pytest.mark.parametrize("length", range(40, 40 + PAGE))
def test_a_turn_that_drops_the_reasoning_resumes_within_a_page_of_what_it_keeps(length):
    rig = rig_with()
    rig.finish(request(tokens(length), 30))
    kept = tokens(length - 4)  # the template's opening of the reasoning goes too
    [start] = resumed_at(rig, request(kept + tokens(20, seed=1)))
    assert 0 <= len(kept) - start < PAGE


def test_the_third_request_resumes_at_the_end_of_a_shared_system_prompt():
    rig, requests = rig_with(), [request(tokens(43) + tokens(30, seed)) for seed in range(1, 5)]
    assert [resumed_at(rig, each) for each in requests] == [[0], [0], [40], [40]]


def test_requests_that_arrive_together_compute_their_system_prompt_only_twice():
    requests = [request(tokens(43) + tokens(12, seed)) for seed in range(1, 5)]
    assert resumed_at(rig_with(), *requests) == [0, 0, 40, 40]


@pytest.mark.parametrize("step_tokens", [20, 128])
def test_samples_of_one_prompt_compute_it_once(step_tokens):
    samples = [request(tokens(51), 5, sampler=SamplerSettings(sample_index=n)) for n in range(3)]
    assert resumed_at(rig_with(max_num_batched_tokens=step_tokens), *samples) == [0, 48, 48]


def test_a_long_answer_evicts_no_other_conversation():
    rig = rig_with(state_rows=5, max_num_seqs=1)
    rig.finish(request(tokens(21), 1))
    rig.finish(request(tokens(3, seed=1), 20 * PAGE))
    assert resumed_at(rig, request(tokens(30))) == [16]


def test_nothing_resumes_after_the_prefix_cache_is_reset():
    rig = rig_with()
    rig.finish(request(tokens(21)))
    rig.scheduler.reset_prefix_cache()
    rig.finish(request(tokens(60)))  # its pages are back, but not the snapshot
    assert resumed_at(rig, request(tokens(21))) == [0]


def test_a_full_batch_leaves_room_for_the_snapshot_of_its_system_prompt():
    rig = rig_with(state_rows=49, max_num_seqs=48, num_pages=1000)
    requests = [request(tokens(43) + tokens(1 + n % 8, n), 4 + n % 7) for n in range(1, 151)]
    assert resumed_at(rig, *requests).count(0) == 2


def test_sequences_that_share_nothing_may_take_all_rows_but_one():
    rig = rig_with(state_rows=13, max_num_seqs=12)
    resumed_at(rig, *(request(tokens(20, seed), 20) for seed in range(12)))
    assert max(len(plan.chunks) for plan in rig.executor.plans) == 12
