"""The draft cases have the acceptance that they state. No test looks at a time."""

from contextlib import closing

import pytest

from benchmarks import drafts
from benchmarks.engines import Jaxllm
from benchmarks.measure import Job, case_figures
from benchmarks.table import read, tables
from benchmarks.workloads import CONFIG_ONLY
from jaxllm.config.options import EngineOptions
from jaxllm.engine.draft_length import DraftLength
from jaxllm.models.resolve import WRONG_TEXT, resolve
from jaxllm.types.step import DraftCosts, StepCosts
from tests.benchmarks.test_bench import parse_tables, record
from tests.tiny_heads import write_eagle3


def test_the_falling_rates_have_the_same_mean_length():
    assert 1 + sum(drafts.CASES["falling"].rates) == pytest.approx(drafts.ACCEPTANCE_LENGTH)


def test_a_case_does_not_inherit_the_acceptance_of_the_one_before():
    dense = {"expert_share": 0, "expert_chance": 1}
    costs = DraftCosts(one_pass=0.07, per_token=0.07, per_context_token=0, **dense)
    length = DraftLength(StepCosts((1, 2, 4), 200), costs, 3)
    for _ in range(10_000):
        length.observe(2, 2)
        length.observe(3, 2)
    assert length.choose(1, 1, 128) == 2
    drafts.forget_acceptance(lambda work: length.choose(1, 1, 128))
    assert length.choose(1, 1, 128) == 3


def test_the_8b_takes_its_head_with_a_smaller_vocabulary(configs, monkeypatch):
    monkeypatch.setenv(WRONG_TEXT, "1")
    settings = CONFIG_ONLY | drafts.settings(configs / "llama-3.1-8b-eagle3")
    config = resolve(EngineOptions.from_arguments(model=configs / "llama-3.1-8b", **settings))
    assert config.draft.model.draft_vocab_size == 32000


def test_the_table_compares_a_draft_case_with_vllm_and_with_no_drafts():
    counts = {"acceptance_length": 2.79, "drafted_per_step": 3}
    log = [record("jaxllm", "latency", ms_per_token=4)]
    log += [record("jaxllm", "wrong", ms_per_token=5, acceptance_length=1, drafted_per_step=0.1)]
    log += [record("jaxllm", "draft1", ms_per_token=2, **counts)]
    log += [record("vllm", "draft1", ms_per_token=3, **counts)]
    printed = tables(read(log))
    [table] = parse_tables(printed)
    assert table["draft1", "ms per token"] == ["2.00", "3.00", "1.50x", "1.45x", ""]
    assert "vllm drafted 3.00 tokens a step, with a synthetic acceptance length of 2.79." in printed
    assert "1.00. It has 0.80x its own speed without drafts. The target is 0.97x." in printed


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_one_engine_runs_with_a_good_head_and_a_wrong_one(tiny, tmp_path, monkeypatch, family):
    monkeypatch.setenv(WRONG_TEXT, "")  # the engine's driver sets it for good
    model, head = tiny(family, num_hidden_layers=4), None
    if family == "llama":
        write_eagle3(head := tmp_path / "head", model)
    settings = CONFIG_ONLY | drafts.settings(head) | {"model": model, "max_model_len": 128}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 16, "enable_prefix_caching": False}
    job = Job("jaxllm", settings, [], 200, [], shrink=8)
    with closing(Jaxllm(settings)) as engine:
        good, wrong = (dict(case_figures(case, engine, job)) for case in ("draft1", "wrong"))
    assert good["acceptance_length"] == pytest.approx(2.8, abs=0.3)
    assert 1.8 < good["drafted_per_step"] <= 3 and "ms_per_token" in good
    assert wrong["acceptance_length"] == 1
