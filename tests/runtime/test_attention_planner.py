"""On the scheduler's own steps, a task reads only pages that hold its tokens' keys."""

import random
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.config.layers import Attention
from jaxllm.runtime.attention_planner import AttentionPlanner
from jaxllm.runtime.step import batching, metadata
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.types.requests import EngineRequest
from jaxllm.types.step import Capacity, Chunk
from jaxllm.types.token_ids import TokenIds
from jaxllm.types.window import AttentionWindow
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.target import Gpu
from tests.engine.simulator import VOCABULARY, Rig
from tests.kernels.test_attention_planner import check_schedule

PAGE, BUCKET, WINDOW = 16, 256, AttentionWindow(300)


def planner_for(capacity):
    attention = Attention(num_heads=4, num_kv_heads=1, head_dim=128, scale=1, rope=None)
    layers = [SimpleNamespace(window=window, mixer=attention) for window in capacity.windows]
    paged = range(len(layers))
    model = SimpleNamespace(layers=layers, paged_layers=paged, vision=None, fp8_cache=False)
    layout = SimpleNamespace(
        model=model,
        gpu=Gpu(90, 8),
        dtype=np.dtype("float16"),
        batch_invariant=False,
        local_size=lambda axis: axis.size,
    )
    schedules = Schedules(layout, capacity, 2048, [BUCKET])
    return AttentionPlanner(schedules, capacity), schedules.formats[BUCKET][0]


class Stage:
    def put(self, words):
        return words


@pytest.mark.parametrize("seed", range(2))
def test_sequences_share_keys_only_where_theirs_are_equal(seed):
    """Slots are reused, sequences are preempted, and windows move past the shared pages."""
    rng, windows = random.Random(seed), (None, WINDOW)
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": BUCKET}
    rig = Rig(num_pages=(400, 150)[seed], page_size=PAGE, windows=windows, depth=1, **limits)
    executor, stage, borrowed = rig.executor, Stage(), set()
    (planner, form), dispatch = planner_for(executor.capacity), executor.dispatch
    record = metadata.token(
        SimpleNamespace(vision=None, recurrent_layers={}, is_encoder=False), len(windows)
    )

    def checked(plan):
        result = dispatch(plan)()
        for admission in plan.admissions:
            planner.admit(admission)
        placed = planner.place(plan.chunks)
        tokens = batching.token_metadata(placed, [-1] * 6, executor.capacity, record, BUCKET)
        planner.plan(placed, tokens)
        for group, (window, words) in enumerate(
            zip(windows, planner.words_for(stage), strict=True)
        ):

            def holds(slot, token, first, end, group=group):
                pair = (slot, tokens["slot"][token])
                tables = [executor.slots[each].tables[group] for each in pair]
                if pair[0] == pair[1]:
                    return True
                borrowed.add(group)
                rows = range(first // PAGE, -(-end // PAGE))
                return all(
                    executor.pages[tables[0][n]] == executor.pages[tables[1][n]] for n in rows
                )

            sight = Sight(*window) if window else Sight()
            check_schedule(form, words, tokens["position"][: placed.ends[-1]], sight, holds)
        return lambda: result

    executor.dispatch = checked
    systems = [rng.choices(range(VOCABULARY), k=320) for _ in range(2)]
    prompts = [
        rng.choice(systems) + rng.choices(range(VOCABULARY), k=rng.randrange(60)) for _ in range(14)
    ]
    rig.finish(
        *(
            EngineRequest(id=n, prompt_token_ids=TokenIds.of(prompt), max_tokens=rng.randint(1, 70))
            for n, prompt in enumerate(prompts)
        )
    )
    assert borrowed == {0, 1}


def test_a_remembered_plan_is_that_of_the_same_slot_start_and_length():
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": BUCKET}
    capacity = Capacity(num_pages=64, page_size=PAGE, **limits)
    record = metadata.token(SimpleNamespace(vision=None, recurrent_layers={}, is_encoder=False), 1)
    planner, form = planner_for(capacity)
    for slot, start, length in [*product((0, 1), (0, 320), (130, 200))] * 2:
        placed = planner.place([Chunk(slot, start, [5] * length, list(range(14)), True)])
        planner.plan(placed, batching.token_metadata(placed, [-1] * 2, capacity, record, BUCKET))
        runs = Runs(*np.array([[slot], [start], [length]]))
        np.testing.assert_array_equal(planner.words, [plan_attention(form, runs, Sight())])
