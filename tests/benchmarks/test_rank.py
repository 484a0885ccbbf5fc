"""The benchmark of one rank holds and reads only that rank's shard. No test looks at a time."""

import pytest

from benchmarks.rank import as_first_of, bytes_read, measure
from benchmarks.workloads import WORKLOADS, Workload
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
