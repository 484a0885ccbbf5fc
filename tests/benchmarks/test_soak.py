import asyncio

from benchmarks.soak import soak

KINDS = {
    *("completion", "chat stream", "gRPC stream", "constrained", "refused"),
    *("HTTP disconnect", "gRPC cancel", "adapter swap", "responses", "messages"),
}


def test_a_short_soak_leaks_nothing_and_compiles_nothing(tmp_path):
    report = asyncio.run(soak(tmp_path, requests=300, seed=0))
    assert not report.faults
    assert report.outcomes.total() == 300 and report.outcomes.keys() >= KINDS
    assert report.preemptions
