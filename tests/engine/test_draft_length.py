"""The number of draft tokens follows the batch and the acceptance. Times are the cost model's."""

import random

import pytest
from msgspec.structs import replace

from jaxllm.engine.draft_length import DraftLength
from jaxllm.runtime.compile.buckets import token_buckets
from jaxllm.types.requests import EngineRequest
from jaxllm.types.step import DraftCosts, Speculation, StepCosts
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import Rig, solo

# As for Llama-3.1-8B and its EAGLE-3 head.
STEPS = StepCosts(tuple(token_buckets(8192, on_gpu=True)), 214)
COSTS = DraftCosts(one_pass=0.07, lone_token=0.87, per_token=0.075, per_context_token=0.0019)


def lengths(chooser, batch, acceptance, steps, context=500):
    rng, chosen = random.Random(0), []
    for _ in range(steps):
        chosen.append(length := chooser.choose(batch, batch, batch * context))
        for _ in range(batch * bool(length)):
            rejected = (place for place in range(length) if rng.random() >= acceptance)
            chooser.observe(length, next(rejected, length))
    return chosen


def usual(batch, acceptance, context=500):
    chosen = lengths(DraftLength(STEPS, COSTS, 3), batch, acceptance, 60, context)
    return max(set(chosen), key=chosen.count)


def test_a_larger_batch_takes_fewer_draft_tokens_and_at_last_none():
    chosen = [usual(batch, 0.7, context=100) for batch in (1, 16, 32, 96, 256, 512)]
    assert chosen == sorted(chosen, reverse=True) and set(chosen) == {3, 2, 1, 0}


def test_long_contexts_leave_arithmetic_to_spare():
    assert usual(256, 0.7, context=100) == 0 < usual(256, 0.7, context=4000)


def test_experts_that_only_draft_tokens_would_read_count_against_them():
    """At one request, Qwen3.5-35B-A3B reads a tenth of its weights for a token."""
    steps, sparse = StepCosts(STEPS.buckets, 2800), {"expert_share": 0.94, "expert_chance": 1 / 32}
    dense, moe = (
        lengths(DraftLength(steps, replace(COSTS, **more), 3), 1, 0.3, 3000)
        for more in ({}, sparse)
    )
    assert 0 < 20 * sum(moe) < sum(dense)


@pytest.mark.parametrize(("batch", "most"), [(1, 0.03), (256, 0.005)])
def test_a_head_that_is_always_wrong_is_only_tried_now_and_then(batch, most):
    chosen = lengths(DraftLength(STEPS, COSTS, 3), batch, 0, 3000, context=2000)
    assert 0 < sum(chosen[100:]) < most * len(chosen)


def test_a_poor_head_pays_only_where_one_token_is_no_faster_than_two():
    usual, invariant = (
        sum(map(bool, lengths(DraftLength(STEPS, costs, 3), 1, 0.2, 3000)))
        for costs in (COSTS, replace(COSTS, lone_token=1.0))
    )
    assert 5 * usual < invariant


def test_drafting_starts_again_when_the_head_becomes_right():
    chooser = DraftLength(STEPS, COSTS, 3)
    lengths(chooser, 8, 0, 1000)
    assert set(lengths(chooser, 8, 0.8, 300)[-50:]) == {3}


@pytest.mark.parametrize("is_right", [True, False])
def test_the_scheduler_drafts_by_what_it_measures_and_steps_overlap_either_way(is_right):
    asked = EngineRequest(id=0, prompt_token_ids=TokenIds.of([1, 2]), max_tokens=200)
    head, answer = Speculation(3, taps=(0,), costs=COSTS), solo(asked).token_ids
    rig = Rig(depth=None, speculation=head, step_costs=STEPS)
    rig.executor.draft = lambda _, generated, count: [
        (token + (not is_right)) % 50 for token in answer[len(generated) :][:count]
    ]
    rig.add(asked)
    unread = []
    while not rig.scheduler.idle:
        rig.step()
        unread.append(len(rig.in_flight))
    assert rig.answer(asked) == solo(asked) and all(unread[:-4])
    drafts = [plan.chunks[0].num_draft_tokens for plan in rig.executor.plans]
    assert set(drafts[1:-2]) == {3} if is_right else drafts.count(0) > 170
