"""Gemma 4's pages of two shapes, and its published files. test_family_features.py has the rest."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM
from jaxllm.engine.scheduler import Scheduler
from jaxllm.models.decoder import Model
from jaxllm.runtime.planning.balance import balance
from jaxllm.types.errors import ConfigError, GenerationError
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.models.test_family_features import LIMITS, needs_devices, one_bucket  # noqa: F401
from tests.models.test_local_attention import poison_token_5
from tests.models.test_qwen3_5 import fit_on_an_h100, ids
from tests.tiny_models import reference_model

FAMILIES = ["gemma4", "gemma4_text"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_and_preempted_batches_match_transformers(tiny, family, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *both: preempted.append(preempt(*both)))
    limits = LIMITS | {"max_num_seqs": 4, "num_gpu_blocks_override": 4}
    with LLM(tiny(family), **limits) as llm:
        outputs = llm.generate([random_prompt(n) for n in (1, 2, 33, 17, 50, 16)], scored(60))
    assert preempted
    for output in outputs:
        assert_matches(output, reference_model(tiny(family)))


@pytest.mark.slow
@needs_devices
def test_a_branch_resumes_where_pages_of_two_sizes_both_end(tiny):
    """On three devices, a row has pages of 16 tokens and of 24."""
    prompt = random_prompt(110)["prompt_token_ids"]
    folder = tiny("gemma4", global_head_dim=36)
    with LLM(folder, tensor_parallel_size=3, **LIMITS) as llm:
        outputs = [llm.generate(ids(each, [7, 8]), scored(4))[0] for each in (prompt, prompt[:70])]
    assert [output.num_cached_tokens for output in outputs] == [0, 48]
    for output in outputs:
        assert_matches(output, reference_model(folder))


def test_a_nan_in_one_kind_of_layers_keys_is_not_among_the_others_values(tiny):
    """Attention multiplies the values that it masks by zero, whoever left them in a page."""
    folder = tiny("gemma4", edit=poison_token_5, tie_word_embeddings=False)
    with LLM(folder, **LIMITS | {"num_gpu_blocks_override": 6}) as llm:
        with pytest.raises(GenerationError, match="NaN"):
            llm.generate(ids([5, 9, 5] * 40), scored(4))
        outputs = llm.generate([random_prompt(n) for n in (3, 41)], scored(4))
    for output in outputs:
        assert_matches(output, reference_model(folder))


@pytest.mark.slow
def test_lookup_speculation_changes_no_token(tiny):
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with LLM(tiny("gemma4_text"), speculative_config=lookup, **LIMITS) as llm:
        [output] = llm.generate(ids([7, 8, 9] * 9), scored(40))
    assert_matches(output, reference_model(tiny("gemma4_text")))


@pytest.mark.slow
def test_a_checkpoint_in_the_published_form_matches_transformers(tiny, tmp_path):
    """Those have `global_head_dim`, an audio tower, and unused weights for shared keys."""
    folder = shutil.copytree(tiny("gemma4_text"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("per_layer_config")
    (folder / "config.json").write_text(json.dumps(config | {"global_head_dim": 24}))
    tensors = load_file(folder / "model.safetensors")
    unused = [f"layers.4.self_attn.{each}" for each in ("k_proj", "v_proj", "k_norm")]
    for name in (*unused, "audio_tower.output_proj"):
        tensors[f"model.{name}.weight"] = np.ones((24, 72), "f4")
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), scored(4))
    assert_matches(output, reference_model(tiny("gemma4_text")))


@pytest.mark.parametrize(
    ("name", "sliding", "full"),
    [
        ("gemma-4-e4b", 20 * 2 * 256, 4 * 2 * 512),
        ("gemma-4-26b-a4b", 25 * 8 * 256, 5 * 2 * 512),
        ("gemma-4-31b", 50 * 16 * 256, 10 * 4 * 512),
    ],
)
def test_no_byte_of_the_cache_is_padding(configs, name, sliding, full):
    capacity, [budget] = fit_on_an_h100(configs / name, max_model_len=32768)
    assert budget.kv_cache == capacity.num_tokens * 2 * 2 * (sliding + full)
    assert capacity.windows.count(None) / len(capacity.windows) == full / (sliding + full)


def test_layers_that_share_keys_and_values_stay_on_one_stage(configs):
    from jaxllm.config.gpus import GPUS
    from jaxllm.runtime.devices.absent import abstract_layout, target_of

    layout = abstract_layout(config_of(configs / "gemma-4-e4b"), target_of(GPUS["h100"]))
    assert balance(Model(layout), 8)[-1] == 22
    with pytest.raises(ConfigError, match="Use at most 23"):
        config_of(configs / "gemma-4-e4b", pipeline_parallel_size=24)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "both directions"),
        ({"num_kv_shared_layers": 38}, "a layer of each type"),
        ({"vocab_size_per_layer_input": 1000}, "the same as vocab_size"),
        ({"per_layer_config": {"5": {"intermediate_size": 8}}}, "'intermediate_size' that differs"),
        ({"per_layer_config": {"five": {}}}, "layers' numbers"),
        ({"per_layer_config": {"41": {"head_dim": 64}}}, "share keys and values"),
        ({"enable_moe_block": True}, "num_experts"),
    ],
)
def test_what_would_be_wrong_is_refused(configs, text, message):
    with pytest.raises(ConfigError, match=message):
        config_of(configs / "gemma-4-e4b", hf_overrides={"text_config": text})


def test_a_draft_model_whose_heads_differ_is_refused(configs):
    draft = {"model": str(configs / "gemma-4-e4b"), "num_speculative_tokens": 2}
    with pytest.raises(ConfigError, match="Use another draft model"):
        config_of(configs / "gemma-4-31b", speculative_config=draft)
