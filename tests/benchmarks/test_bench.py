"""The benchmark's arithmetic, and that it runs. No test looks at a time."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks import given_floor
from benchmarks.__main__ import APART
from benchmarks.figures import figures
from benchmarks.floor import Ceilings, IdealEngine, least_seconds
from benchmarks.real_work import REAL_WORK, Client
from benchmarks.rows import ROWS, TARGETS
from benchmarks.table import read, tables
from benchmarks.workloads import Workload
from jaxllm.models.decoder import Model
from tests import tiny_poolers
from tests.layouts import layout_of
from tests.server.harness import ROOT
from tests.tiny_models import reference_model

LLAMA_WEIGHTS = 2 * (8_030_261_248 - 128256 * 4096)  # bytes of all but the embedding
QWEN_LAYER = (
    2048 * (2 * 4096 + 2 * 512) + 8 * 3 * 2048 * 768 + 2 * 128 * 2048
)  # FP8, but the router
# Four bits for each weight, and 16 for each group of 128
QWEN_W4A16_LAYER = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288) * (4 + 16 / 128) / 8
# Attention and the router in 16 bits. Four experts have 17 bytes for 32 weights, and biases.
GPT_OSS_LAYER = 2 * 2880 * (2 * 4096 + 2 * 512 + 32) + 4 * 3 * 2880 * (2880 * 17 / 32 + 2)
PHI_LAYER = 2 * 5120 * (7680 + 5120 + 3 * 17920)  # its projections are stored fused
QWEN3_5_WEIGHTS = 2 * 4096 * (32 * 3 * 12288 + 24 * (16384 + 64) + 8 * 14336 + 248320)
GEMMA4_WEIGHTS = 2 * 5376 * (60 * 3 * 21504 + 50 * 96 * 256 + 10 * 68 * 512 + 262144)


@pytest.mark.parametrize(
    ("name", "weights", "cache"),
    [
        ("llama-3.1-8b", LLAMA_WEIGHTS, 131072),
        ("qwen3-30b-a3b-fp8", 48 * QWEN_LAYER + 2 * 151936 * 2048, 98304),
        ("qwen3-8b-w4a16", 36 * QWEN_W4A16_LAYER + 2 * 151936 * 4096, 147456),
        # Half of its layers see 128 of the 256 keys that the others do on average.
        ("gpt-oss-20b", 24 * GPT_OSS_LAYER + 2 * 201088 * 2880, 18 * 2048),
        # A step also reads and writes the state of 24 layers.
        ("qwen3.5-9b", QWEN3_5_WEIGHTS + 2 * 24 * 32 * (128 * 128 * 4 + 3 * 384 * 2), 32768),
        ("gemma-4-31b", GEMMA4_WEIGHTS, 4 * (50 * 16 * 256 + 10 * 4 * 512)),
        ("phi-4", 40 * PHI_LAYER + 2 * 100352 * 5120, 204800),
    ],
)
def test_the_floor_of_a_decode_step_is_the_time_to_read_weights_and_cache(
    configs, name, weights, cache
):
    layout = layout_of(configs / name, dtype="bfloat16")
    seconds = partial(least_seconds, Model(layout), layout, Ceilings(3.19e12, 800e12))
    read = weights + 256 * cache
    assert figures("latency", seconds)["ms_per_token"] == pytest.approx(read / 3.19e9, rel=1e-3)


def test_floors_from_given_rates_join_the_table_of_a_log(configs, capsys):
    rates = ["--bytes-per-s=3.19e12", "--flops-per-s=800e12"]
    given_floor.main([str(configs / "llama-3.1-8b"), "latency", *rates])
    log = [capsys.readouterr().out, record("jaxllm", "latency", ms_per_token=5)]
    [table] = parse_tables(tables(read(log)))
    assert table["latency", "ms per token"][-1] == f"{(LLAMA_WEIGHTS + 256 * 131072) / 3.19e9:.2f}"


def ideal_figures(configs, case):
    layout = layout_of(configs / "llama-3.1-8b", dtype="bfloat16")
    engine = IdealEngine(partial(least_seconds, Model(layout), layout, Ceilings(3.19e12, 800e12)))
    return dict(REAL_WORK[case](Client(engine, case, 128256, shrink=1)))


def test_the_floor_beside_a_long_request_reads_each_context_at_its_own_length(configs):
    read = LLAMA_WEIGHTS + (64_000 + 31 * 1000 + 32 * 40) * 131072  # 40 steps in, on average
    found = ideal_figures(configs, "long")["beside_31_ms"]
    assert found == pytest.approx(read / 3.19e9, rel=1e-3)


def test_the_floor_of_rollouts_computes_and_reads_a_prompt_once_for_its_samples(configs):
    calls = []
    engine = IdealEngine(lambda work, reuse, scores: calls.append(reuse) or 1.0)
    figures = dict(REAL_WORK["rollouts"](Client(engine, "rollouts", 128256, shrink=1)))
    assert figures == {"output_tokens_per_s": 32 * 8 * 256}
    assert calls[-1].cached.tolist() == [0, *[999] * 7] * 32
    assert calls[-1].shared.tolist() == [0, *[1000] * 7] * 32

    layout = layout_of(configs / "llama-3.1-8b", dtype="bfloat16")
    seconds = partial(least_seconds, Model(layout), layout, Ceilings(1, math.inf), reuse=calls[-1])
    work = Workload([1000] * 256, [2] * 256)
    read = seconds(work) - seconds(work.answering(1))
    assert read == pytest.approx(LLAMA_WEIGHTS + (32 * 1000 + 256) * 131072, rel=1e-3)


def record(engine, case, **figures):
    return json.dumps(
        {"engine": engine, "model": "llama-3.1-8b", "options": {}, "case": case} | figures
    )


def parse_tables(printed):
    """Return each printed table's rows, by case and unit."""
    blocks = [block.splitlines()[2:] for block in printed.split("\n\n") if block.startswith("|")]
    rows = ([[cell.strip() for cell in line.split("|")[2:-1]] for line in each] for each in blocks)
    return [{(case, unit): rest for case, unit, *rest in each} for each in rows]


def test_a_log_gives_medians_ratios_and_targets_for_each_peer():
    log = [record("jaxllm", "agents", seconds=seconds) for seconds in (9, 4, 1)]
    log += ["INFO a line of an engine", "50%|##" + record("vllm", "agents", seconds=2)]
    log += [record("checkout", "agents", seconds=3.912), record("floor", "agents", seconds=1)]
    log += [record("jaxllm", "capacity", held_tokens=3000), record("vllm", "long", alone_ms=7)]
    log += [record("vllm", "capacity", held_tokens=4000), record("jaxllm", "long", error="Oops")]
    printed = tables(read(log))
    vllm, checkout = parse_tables(printed)
    assert vllm == {
        ("long", "ms per step, alone"): ["", "7.00", "", "", ""],
        ("agents", "s"): ["4.00", "2.00", "0.50x", "1.35x", "1.00"],
        ("capacity", "tokens, when filled"): ["3,000", "4,000", "0.75x", "0.96x", ""],
    }
    assert checkout["agents", "s"] == ["4.00", "3.91", "0.978x", "0.98x", "1.00"]
    assert "jaxllm failed in long: Oops" in printed


def test_every_target_names_a_row_of_the_table():
    rows = {f"{row.case}.{row.key}" for row in ROWS}
    assert {name for targets in TARGETS.values() for name in targets} <= rows


@pytest.fixture
def with_vllm(tmp_path):
    """Return the flags that make the benchmark run a stand-in for vLLM."""
    (tmp_path / "vllm").mkdir()
    shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), tmp_path / "vllm/__init__.py")
    return ["--vllm", sys.executable, "--vllm-path", tmp_path]


def bench(tmp_path, *arguments):
    environment = os.environ | {"PYTHON": sys.executable, "VLLM_CACHE_ROOT": str(tmp_path / "own")}
    command = [ROOT / "scripts/bench", *arguments, "--shrink", "128"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_vllm_runs_every_case_in_four_engines_and_goes_on_after_a_failure(
    tiny, tmp_path, with_vllm
):
    model = tiny(max_position_embeddings=512)
    run = bench(tmp_path, model, *with_vllm, "--peer-only", "--ours", '{"batch_invariant": true}')
    assert run.returncode == 1, run.stderr
    assert re.findall("failed in .*", run.stdout) == [
        "failed in scoring: ValueError('The stand-in scores nothing.')"
    ], run.stderr
    [table] = parse_tables(run.stdout)
    left_out = ("scoring", *APART)
    assert list(table) == [(row.case, row.unit) for row in ROWS if row.case not in left_out]
    assert table["capacity", "tokens, when filled"][1] == "1,024"
    # startup, restart, lora with the user's own cache, and coldstart
    assert re.findall(r"compile cache is (\w+)", run.stderr) == ["cold", "warm", "cold", "cold"]


@pytest.mark.slow
def test_conversations_are_found_again_only_with_offload(tiny, tmp_path, with_vllm):
    ours = json.dumps({"max_num_seqs": 8, "max_num_batched_tokens": 64})
    model = tiny(max_position_embeddings=512)
    run = bench(tmp_path, model, "recompute", "offload", *with_vllm, "--ours", ours)
    assert run.returncode == 0, run.stderr
    [table] = parse_tables(run.stdout)
    unit = "tokens of a turn that were cached"
    assert float(table["recompute", unit][0]) == 0 and float(table["offload", unit][0]) >= 176
    assert table["offload", "s for a round of 16 turns"][1]
    assert "With offload, jaxllm has" in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("family", "head"), [("Bert", "Model"), ("Qwen3", "ForCausalLM")])
def test_both_engines_embed(tmp_path, with_vllm, family, head):
    tiny_poolers.write(tmp_path / "model", family, head, vocab_size=300)  # room for every byte
    run = bench(tmp_path, tmp_path / "model", "embed", *with_vllm)
    assert run.returncode == 0, run.stderr
    [table] = parse_tables(run.stdout)
    [(ours, theirs, *_)] = table.values()
    assert ours and theirs


@pytest.mark.slow
def test_vllm_runs_the_draft_cases_that_keep_its_acceptance(tiny, tmp_path, with_vllm):
    flags = ["--head", tiny(), "--peer-only", "--theirs", '{"accepted": 3}']
    run = bench(tmp_path, tiny(), "draft32", "wrong", *with_vllm, *flags)
    assert run.returncode == 0, run.stderr
    assert [case for case, _ in parse_tables(run.stdout)[0]] == ["draft32"]
    assert "synthetic acceptance length of 2.50" in run.stdout


@pytest.mark.slow
def test_a_run_that_is_stopped_prints_what_it_has_and_leaves_no_engine(tiny, tmp_path, with_vllm):
    with (tmp_path / "vllm/__init__.py").open("a") as stand_in:
        stand_in.write(NEVER_SCORES)
    model = tiny(max_position_embeddings=512)
    run = bench(tmp_path, model, "agents", "scoring", *with_vllm, "--peer-only")
    assert run.returncode == 1
    assert list(parse_tables(run.stdout)[0]) == [("agents", "s")]
    engine = int(re.search(r"Hanging in (\d+)", run.stderr)[1])
    assert not psutil.pid_exists(engine)


NEVER_SCORES = """
def _answer(self, prompt, params, answer=LLM._answer):
    if params.prompt_logprobs:
        import signal, time
        print("Hanging in", os.getpid(), file=sys.stderr, flush=True)
        time.sleep(1)  # for the figures before this to be read
        os.kill(os.getppid(), signal.SIGTERM)
        signal.pause()
    return answer(self, prompt, params)
LLM._answer = _answer
"""


@pytest.mark.slow
def test_vllms_dummy_weights_get_the_same_scale_as_ours(tmp_path, with_vllm):
    program = """
from benchmarks.engines import Vllm
model = Vllm({"model": "", "load_format": "dummy", "max_model_len": 1}).llm.model
fp8 = model.fp8.weight.float() * model.fp8.weight_scale
for weight in (model.plain.weight, fp8, model.quantised_on_load.weight):
    assert abs(weight.std() - 0.02) < 0.001
assert model.norm.weight.eq(1).all() and model.mamba.A.lt(0).all()
assert len(model.mxfp4.w2_weight.unique()) > 200 and model.mxfp4.w2_weight_scale.eq(120).all()
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "VLLM_CACHE_ROOT": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


@pytest.mark.slow
def test_real_work_runs_beside_another_checkout_with_floors(tiny, tmp_path):
    for package in ("jaxllm", "pallas_kernels"):
        (tmp_path / package).symlink_to(ROOT / package)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").write_text("raise ImportError('the old benchmark')")
    engine = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 128}
    flags = ["--checkout", tmp_path, "--engine", json.dumps(engine)]
    run = bench(tmp_path, tiny(max_position_embeddings=512), *REAL_WORK, *flags)
    assert run.returncode == 0, run.stderr
    assert re.search(f"checkout is version .*, from {tmp_path}/jaxllm", run.stdout)
    [table] = parse_tables(run.stdout)
    assert list(table) == [(row.case, row.unit) for row in ROWS if row.case in REAL_WORK]
    for (case, _), (ours, theirs, _, _, floor) in table.items():
        assert ours and theirs and (floor or case == "capacity")
    stated, held = (
        int(table["capacity", f"tokens, {how}"][0].replace(",", ""))
        for how in ("as stated", "when filled")
    )
    assert 0.7 * stated < held <= stated <= 128 * 16


@pytest.mark.slow
def test_loading_counts_every_weight(tiny):
    command = [sys.executable, "-m", "benchmarks.loading", tiny()]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(f"{2 * reference_model(tiny()).num_parameters():,} bytes in ")
