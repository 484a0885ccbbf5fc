"""The benchmark of one rank holds and reads only that rank's shard. No test looks at a time."""

import numpy as np
import pytest

from benchmarks import rank_layer
from benchmarks.rank import as_first_of, bytes_read, measure
from benchmarks.workloads import WORKLOADS, Workload
from jaxllm.runtime.stage import Stage
from tests.layouts import layout_of


def test_a_rank_of_llama_70b_reads_an_eighth(configs):
    with as_first_of(8):
        layout = layout_of(configs / "llama-3.1-70b", dtype="bfloat16")
    weights = 2 * (70_553_706_496 - 128256 * 8192)  # all but the embedding
    cache = 32 * 1153 * 80 * 2 * 8 * 128 * 2
    expected = (weights + cache) / 8
    assert bytes_read(layout, WORKLOADS["batch32"], 0) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_only_the_experts_on_the_measured_rank_are_counted(tiny):
    engine = {"enable_expert_parallel": True, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    result = measure(str(tiny("mixtral")), 2, engine, Workload([4] * 4, [12] * 4))
    assert 1 < result["experts_hit"] < 4  # eight choices among eight experts, of which it has four


def test_a_layer_of_deepseek_reads_eight_experts_and_its_share_of_the_rest(configs):
    overrides = rank_layer.settings(2, 1, 128)["hf_overrides"]
    with as_first_of(8):
        layout = layout_of(configs / "deepseek-v3", dtype="bfloat16", hf_overrides=overrides)
    attention = 7168 * (1536 + 576) + 16 * (1536 * 192 + 512 * 256 + 128 * 7168)
    experts = 9 * 3 * 7168 * 256 + 2 * 256 * 7168  # with the shared one and the router
    layer, head = rank_layer.floor_bytes(layout, Workload([128], [2]))
    assert layer == pytest.approx(attention + experts + 130 * 1152, rel=0.03)
    assert head == pytest.approx(2 * 7168 * 129280 / 8, rel=0.01)


@pytest.mark.slow
def test_long_contexts_are_read_from_random_pages_and_never_computed(tiny, monkeypatch):
    stages, close = [], Stage.close

    def keep_cache(stage):
        with stage.reading() as held:
            stages.append([np.asarray(each, np.float32) for each in held.state.caches])
        close(stage)

    monkeypatch.setattr(Stage, "close", keep_cache)
    model = str(tiny("deepseek_v32"))
    with rank_layer.started(model, 2, 2, 2, 192, {"kv_cache_dtype": "fp8"}, steps=4) as share:
        short, long = (rank_layer.measure(share, context, 1e9) for context in (32, 192))
        stats = share.engine.llm._client.stats()
    assert stats.num_computed_tokens == 2 * 2 * (3 * 8 + 2 * 12)  # one for each token of an answer
    assert short["layer_floor_us"] < long["layer_floor_us"]
    assert all(page.std() > 0.1 for array in stages[0] for page in array)
