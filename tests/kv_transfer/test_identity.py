"""Engines are the same if they would compute the same pages, wherever they run."""

import re
import shutil

import numpy as np
import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.kv_transfer.identity import Identity, difference, digests_of
from jaxllm.models.resolve import resolve
from tests.configs.models import MODELS


def identity(folder, **options):
    return Identity(resolve(EngineOptions(model=str(folder), **options)), "layout")


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        {"max_model_len": 128, "max_num_seqs": 3, "seed": 5, "enable_prefix_caching": False},
    ],
)
def test_paths_splits_and_limits_may_differ(tiny, tmp_path, options):
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert difference(identity(tiny()).facts, identity(copy, **options).facts) is None


@pytest.mark.parametrize(
    ("model", "ours", "theirs", "named"),
    [
        ("llama-3.1-8b", {}, {"quantization": "fp8"}, "the model"),
        ("llama-3.1-8b", {}, {"kv_cache_dtype": "fp8"}, "the model"),
        ("llama-3.1-8b", {}, {"batch_invariant": True}, "the model"),
        ("llama-3.1-8b", {}, {"hf_overrides": {"rope_theta": 10.0}}, "the model"),
        ("llama-3.1-8b", {}, {"seed": 1}, "the weights"),
        ("phi-4-mini", {"max_model_len": 4096}, {"max_model_len": 4097}, "the model"),
    ],
)
def test_what_changes_a_page_is_a_difference(configs, model, ours, theirs, named):
    both = (identity(configs / model, load_format="dummy", **each) for each in (ours, theirs))
    assert f"differ in {named}." in difference(*(each.facts for each in both))


def test_no_model_is_known_by_something_of_one_process(configs):
    for folder in map(configs.joinpath, MODELS):
        text = repr(resolve(EngineOptions(model=str(folder), load_format="dummy")).model)
        text = re.sub(r"frozenset\([{\d, }]*\)", "", text)  # integers hash alike everywhere
        assert not any(part in text for part in (" at 0x", "set(", str(folder))), folder.name


def test_an_update_that_a_later_one_has_replaced_leaves_no_trace(tiny):
    def update(value):
        return digests_of({"model.norm.weight": np.full(8, value, np.float32)})

    ours, theirs = identity(tiny()), identity(tiny())
    ours.record(update(1))
    assert "the weights" in difference(ours.facts, theirs.facts)
    for each in (ours, theirs):
        each.record(update(2))
    assert difference(ours.facts, theirs.facts) is None
