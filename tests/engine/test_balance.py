"""Which replica a request goes to."""

import itertools
import random

import pytest
from msgspec.structs import replace

from jaxllm.engine import balance, prefixes
from jaxllm.engine.balance import Balancer
from jaxllm.engine.prefixes import PrefixIndex, blocks_of
from jaxllm.types.requests import EngineOutput, EngineRequest, SamplerSettings, Tile
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import adapter

ROOMY = 10**7
_ids = itertools.count()


def text(length, seed=0):
    return random.Random(seed).choices(range(100_000), k=length)


def request(tokens, **fields):
    return EngineRequest(
        id=next(_ids), prompt_token_ids=TokenIds.of(tokens), max_tokens=8, **fields
    )


def place(balancer, request, until=None):
    """Place a request, which runs `until` its "first" token or its "end", or stays in the queue."""
    [replica] = balancer.place([request])
    if until:
        reason = "length" if until == "end" else None
        balancer.loads[replica].update_from_output([EngineOutput(request.id, [1], reason)])
    return replica


def counts(balancer):
    return [len(load.open) for load in balancer.loads]


def test_conversations_fill_idle_replicas_evenly_and_return_to_their_own():
    balancer, seeds = Balancer([ROOMY] * 3), range(9)
    homes = [place(balancer, request(text(100, seed)), "end") for seed in seeds]
    assert homes == [0, 1, 2] * 3
    for length in (300, 5000):
        for seed in reversed(seeds):
            assert place(balancer, request(text(length, seed)), "end") == homes[seed]


def test_a_short_prefix_is_not_worth_a_busy_replica_but_a_long_one_is():
    for length, stays in [(40, False), (1000, True)]:
        balancer = Balancer([ROOMY] * 2)
        home = place(balancer, request(text(length)), "first")
        assert (place(balancer, request(text(length + 9))) == home) == stays


def test_requests_keep_clear_of_a_long_prefill_until_it_ends():
    balancer, long = Balancer([ROOMY] * 2), request(text(50_000))
    busy = place(balancer, long)
    assert busy not in [place(balancer, request(text(50, seed)), "first") for seed in range(1, 20)]
    balancer.loads[busy].update_from_output([EngineOutput(long.id, [1])])
    assert place(balancer, request(text(50, 20))) == busy


@pytest.mark.parametrize("until", [None, "first"])
def test_a_long_system_prompt_does_not_send_all_requests_to_one_replica(until):
    balancer, system = Balancer([ROOMY] * 4), text(30_000)
    place(balancer, request([*system, 0]), "end")
    for seed in range(64):
        place(balancer, request(system + text(20, seed)), until)
        assert max(counts(balancer)) <= 1.25 * min(counts(balancer)) + 5


def test_a_batch_is_spread_evenly_and_its_samples_mostly_stay_together():
    balancer = Balancer([ROOMY] * 4)
    prompts = [text(4000, seed) for seed in range(64)]
    placed = balancer.place([request(prompt) for prompt in prompts for _ in range(4)])
    assert counts(balancer) == [64] * 4
    assert [len({r.prompt_token_ids for r in each}) for each in placed.values()] == [16] * 4


def test_many_samples_of_one_prompt_are_spread_and_it_is_hashed_once(monkeypatch):
    hashed, balancer, prompt = [], Balancer([ROOMY] * 4), text(128_000)
    monkeypatch.setattr(balance, "blocks_of", lambda one: hashed.append(one) or blocks_of(one))
    balancer.place([request(prompt) for _ in range(128)])
    assert min(counts(balancer)) >= 30 and len(hashed) == 1


def tile(key):
    return Tile(start=40, key=key, pixels=b"")


def test_a_prefix_ends_at_another_adapter_or_image():
    index, tokens = PrefixIndex(ROOMY), text(161)
    known = request(tokens, adapter=adapter("a"), tiles=[tile(b"cat")])
    index.add(blocks_of(known))
    for changes, expected in [
        ({}, 160),
        ({"prompt_token_ids": TokenIds.of([*tokens[:100], -1, *tokens[101:]])}, 96),
        ({"tiles": [tile(b"dog")]}, 32),
        ({"adapter": None}, 0),
        ({"adapter": adapter("a", serial=1)}, 0),
    ]:
        assert index.match(blocks_of(replace(known, **changes))) == expected


def test_a_request_that_cannot_use_the_cache_is_routed_by_load_alone():
    scoring = {"sampler": SamplerSettings(prompt_logprobs=0)}
    for capacity, fields in [(0, {}), (ROOMY, scoring)]:
        balancer = Balancer([capacity] * 2)
        home = place(balancer, request(text(5000)), "first")
        assert place(balancer, request(text(5000), **fields)) != home


def test_the_index_holds_no_more_than_the_cache_and_drops_old_tails_first():
    index = PrefixIndex(1000)
    prompts = [blocks_of(request(text(161, seed))) for seed in range(50)]
    for blocks in prompts:
        index.add(prompts[0])
        index.add(blocks)
    assert [index.match(blocks) for blocks in prompts] == [160, *[0] * 43, 32, *[160] * 5]
    assert len(index._lengths) <= 1000 // prefixes.BLOCK_TOKENS


def test_a_long_prompt_has_few_blocks_that_cover_nearly_all_of_it():
    blocks = blocks_of(request(text(2**17)))
    assert len(blocks) < 128 and sum(block.length for block in blocks) > 2**17 * 16 / 17
