"""When a prompt is cut at a bucket's edge."""

import pytest

from jaxllm.engine.padding import is_worth_cutting
from jaxllm.engine.scheduler import Scheduler
from jaxllm.runtime.compile.buckets import token_buckets
from jaxllm.types.requests import EngineRequest, Tile
from jaxllm.types.step import Capacity, Speculation, StepCosts, StepResult, TileCapacity
from jaxllm.types.token_ids import TokenIds


def scheduler_of(least_tokens=215, max_num_seqs=64, **others):
    costs = least_tokens and StepCosts(tuple(token_buckets(8192, on_gpu=True)), least_tokens)
    sizes = {"num_pages": 8192, "page_size": 16, "max_num_batched_tokens": 8192}
    capacity = Capacity(max_num_seqs=max_num_seqs, step_costs=costs, **sizes, **others)
    return Scheduler(capacity, prefix_caching=True)


def request(id_, length, max_tokens=1, **others):
    prompt = TokenIds.of([id_] * length)
    return EngineRequest(id=id_, prompt_token_ids=prompt, max_tokens=max_tokens, **others)


def step_sizes(scheduler, *requests, most=20):
    for each in requests:
        scheduler.add(each)
    sizes = []
    while len(sizes) < most and (plan := scheduler.schedule()):
        sizes.append(sum(len(chunk.token_ids) for chunk in plan.chunks))
        scheduler.update_from_output(StepResult({chunk.slot: 999 for chunk in plan.chunks}, {}, {}))
    return sizes


@pytest.mark.parametrize(
    "sizes",
    [[1024, 6], [2048, 12], [4096, 4], [8192, 2048, 1], [7], [130], [300], [1024], [1200], [5000]],
    ids=str,
)
def test_a_prompt_is_cut_only_if_its_padding_costs_more_than_another_step(sizes):
    assert step_sizes(scheduler_of(), request(0, sum(sizes))) == sizes


@pytest.mark.parametrize("least_tokens", [None, 1800], ids=["a CPU", "experts"])
def test_a_prompt_is_not_cut_where_steps_are_expensive(least_tokens):
    assert step_sizes(scheduler_of(least_tokens), request(0, 2060)) == [2060]


def test_a_prompt_is_not_cut_if_a_long_context_would_be_read_again():
    scheduler = scheduler_of()
    step_sizes(scheduler, request(0, 64_000))
    assert step_sizes(scheduler, request(0, 64_000 + 1030)) == [1030]


@pytest.mark.parametrize(
    ("others", "sizes"),
    [({}, [512, 16]), ({"speculation": Speculation(1, (9, 9))}, [520, 8])],
    ids=["plain", "speculation"],
)
def test_a_cut_prompts_remainder_joins_the_next_steps_decodes(others, sizes):
    scheduler = scheduler_of(**others)
    step_sizes(scheduler, *(request(id_, 1, max_tokens=9) for id_ in range(8)), most=1)
    assert step_sizes(scheduler, request(8, 512), most=2) == sizes


def test_only_a_steps_last_chunk_is_cut():
    requests = request(0, 1030), request(1, 1030)
    assert step_sizes(scheduler_of(), *requests) == [2048, 12]
    assert step_sizes(scheduler_of(max_num_seqs=1), *requests) == [1024, 6, 1024, 6]


def test_a_tile_whose_tokens_see_each_other_is_not_cut():
    scheduler = scheduler_of(tiles=TileCapacity(slots=4, tokens=64, per_step=256, whole=64))
    tiles = [Tile(start=4070, key=b"", pixels=b"", columns=64)]
    assert step_sizes(scheduler, request(0, 4140, tiles=tiles)) == [4070, 70]


def test_a_remainder_and_the_next_decodes_may_exceed_the_largest_bucket():
    """Sequences whose masks were late take none of this step's tokens, but one each of the next."""
    costs = StepCosts(tuple(token_buckets(256, on_gpu=True)), least_tokens=8)
    assert not is_worth_cutting(costs, size=250, rest=26, context=224, decodes=240)
