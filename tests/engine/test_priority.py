"""Priorities decide who is admitted and who is preempted, and change no answer."""

from random import Random

import pytest
from msgspec.structs import replace

from tests.engine.simulator import Rig, adapter, solo
from tests.engine.test_scheduler import admitted, request


def ranked(priority, prompt, max_tokens=1, **others):
    return replace(request(prompt, max_tokens), priority=priority, **others)


def test_the_lowest_is_admitted_first_and_equals_by_arrival():
    rig = Rig(max_num_seqs=1)
    requests = [ranked(each, [index]) for index, each in enumerate([3, 0, -(2**63), 3, 0])]
    rig.finish(*requests)
    assert admitted(rig) == [requests[index].id for index in (2, 1, 4, 0, 3)]


@pytest.mark.parametrize(("priority", "victim"), [(-1, 0), (0, 1)])
def test_an_older_sequence_is_preempted_only_for_a_lower_priority(priority, victim):
    rig = Rig(num_pages=6, page_size=4, prefix_caching=False)
    both = [ranked(0, [1, 2], 20), ranked(priority, [3, 4], 20)]
    rig.add(both[0])
    rig.step()
    rig.finish(both[1])
    assert set(admitted(rig)[2:]) == {both[victim].id}
    assert [rig.answer(each) for each in both] == list(map(solo, both))


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_with_its_own_answer_in_crowded_traffic(seed):
    rng = Random(seed)
    limits = {"num_pages": 10, "page_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 8}
    rig, requests = Rig(max_loras=1, **limits), []
    for _ in range(20):
        prompt = rng.choices(range(3), k=rng.randint(1, 20))
        lora = rng.choice([None, None, adapter("a"), adapter("b")])
        requests.append(ranked(rng.randint(-2, 2), prompt, rng.randint(1, 16), adapter=lora))
        rig.add(requests[-1])
        for _ in range(rng.randrange(4)):
            rig.step()
    rig.finish(max_steps=5000)
    assert [rig.answer(each) for each in requests] == list(map(solo, requests))
