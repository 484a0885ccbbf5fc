"""Preempting every sequence at any step, as a pause does, changes no answer."""

import random

import pytest

from jaxllm.types.window import AttentionWindow
from tests.engine.simulator import FULL, Rig, solo
from tests.engine.test_kv_events import request


@pytest.mark.parametrize(
    "capacity",
    [
        {},
        {"windows": (None, AttentionWindow(6)), "num_pages": 40},
        {"host_pages": 12, "host_states": 4, "state_rows": 12},
        {"stages": 2},
    ],
    ids=["plain", "windows", "recurrent and offload", "pipeline"],
)
def test_answers_survive_pauses_with_steps_in_flight(capacity):
    rng, rig = random.Random(0), Rig(**{"num_pages": 20} | capacity)
    prompts = [rng.choices(range(3), k=rng.randint(1, 30)) for _ in range(30)]
    requests = [request(id_, prompt, rng.randint(1, 12)) for id_, prompt in enumerate(prompts)]
    for each in requests:
        rig.add(each)
        for _ in range(rng.randint(1, 5)):
            rig.step()
        rig.scheduler.preempt_all()
        if rng.random() < 0.5:
            assert rig.scheduler.reset_prefix_cache()
    rig.finish()
    for each in requests:
        assert rig.answer(each) == solo(each, capacity.get("windows", FULL))
