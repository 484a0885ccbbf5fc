import asyncio

import pytest

from benchmarks import large_requests, stalls


@pytest.mark.slow
def test_the_stall_benchmark_prints_a_gap_for_each_large_request(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(large_requests, "STALL_SECONDS", 0.1)
    model = stalls.write_tiny_model(tmp_path / "model")
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 1024}
    asyncio.run(stalls.measure(model, settings, tmp_path, shrink=100))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    assert rows[0][0].startswith("Ordinary") and rows[0][2] == "1.0x" and "image" in rows[-1][0]
    assert len(rows) == 20 and all(float(row[2].removesuffix("x")) > 0 for row in rows)
    assert "Traceback" not in (tmp_path / "log").read_text()
