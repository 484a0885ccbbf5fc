import asyncio
import json

import pytest

from benchmarks import serving, soak
from benchmarks.workloads import Workload


@pytest.mark.slow
def test_the_serving_benchmark_prints_each_protocol_and_three_rates(tmp_path, monkeypatch, capsys):
    """The benchmark fails unless the server counts the very tokens that the workload has."""
    (tmp_path / "config.json").write_text(json.dumps(soak.CONFIG))
    monkeypatch.setitem(serving.WORKLOADS, "throughput", Workload([8, 9, 20], [10, 30, 20]))
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "enable_prefix_caching": False}
    asyncio.run(serving.measure(tmp_path, settings, serving.PARTS, own_rate=400))
    firsts = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if line]
    assert firsts[2:7] == ["grpc", "completions", "chat", "responses", "messages"]
    assert firsts[9:] == ["5.0", "10.0", "16.0"]


@pytest.mark.slow
def test_the_engines_own_rate_comes_from_the_throughput_case(tiny):
    assert serving.rate_in_one_process(tiny(), "--shrink=128") > 0
