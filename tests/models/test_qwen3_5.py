"""Models with recurrent state, where it could go wrong. test_family_features.py has the rest."""

import pytest

from jaxllm import LLM
from jaxllm.config.gpus import GPUS
from jaxllm.models.decoder import Model
from jaxllm.runtime.devices.absent import abstract_layout, target_of
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.planning.fitting import DoesNotFitError, plan_memory
from jaxllm.types.errors import ConfigError
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.models.test_family_features import LIMITS, one_bucket  # noqa: F401 (a fixture)
from tests.tiny_models import reference_model

slow = pytest.mark.slow
FAMILIES = [pytest.param(name, marks=slow) for name in ("qwen3_5_moe", "qwen3_next")]


def ids(*parts):
    return {"prompt_token_ids": [token for part in parts for token in part]}


@pytest.mark.parametrize("family", ["qwen3_5", *FAMILIES])
def test_turns_and_branches_resume_from_snapshots_and_match_transformers(tiny, family):
    prompt = random_prompt(45)["prompt_token_ids"]
    with LLM(tiny(family), **LIMITS) as llm:
        [first] = llm.generate(ids(prompt), scored(24))
        later = [ids(prompt, first.outputs[0].token_ids, [7, 8])]
        later += [ids(prompt[:20], [n] * 30) for n in (7, 8)]
        outputs = [llm.generate(each, scored(4))[0] for each in later]
    assert [output.num_cached_tokens for output in outputs] == [64, 0, 16]
    for output in (first, *outputs):
        assert_matches(output, reference_model(tiny(family)))


@slow
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe_text", *FAMILIES])
def test_chunked_and_preempted_batches_match_transformers(tiny, family, caching, monkeypatch):
    from jaxllm.engine.scheduler import Scheduler

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *both: preempted.append(preempt(*both)))
    limits = LIMITS | {"max_num_seqs": 4, "num_gpu_blocks_override": 9}
    prompts = [random_prompt(length) for length in (1, 2, 33, 17, 50, 16)]
    with LLM(tiny(family), enable_prefix_caching=caching, **limits) as llm:
        outputs = llm.generate(prompts, scored(50))
    assert preempted
    for output in outputs:
        assert_matches(output, reference_model(tiny(family)))


@slow
def test_each_of_several_samples_has_the_logprobs_of_transformers(tiny):
    from jaxllm import SamplingParams
    from tests.matching import TOLERANCE, log_softmax, reference_logits

    params = SamplingParams(n=3, max_tokens=20, seed=1, logprobs=0, ignore_eos=True)
    with LLM(tiny("qwen3_5"), **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), params)
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 3
    for sample in output.outputs:
        text = [*output.prompt_token_ids, *sample.token_ids]
        rows = log_softmax(reference_logits(reference_model(tiny("qwen3_5")), text))[44:]
        for token, entries, row in zip(sample.token_ids, sample.logprobs, rows, strict=False):
            assert abs(entries[token].logprob - row[token]) < TOLERANCE


@slow
def test_nothing_resumes_from_the_state_that_a_sleep_has_freed(tiny):
    with LLM(tiny("qwen3_5"), **LIMITS) as llm:
        llm.generate(random_prompt(45), scored(4))
        llm.sleep()
        llm.wake_up()
        [output] = llm.generate(random_prompt(45), scored(4))
    assert_matches(output, reference_model(tiny("qwen3_5")))


@slow
def test_the_tensors_of_multi_token_prediction_are_skipped(tiny, tmp_path):
    import shutil

    import numpy as np
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"mtp.fc.weight": np.ones((72, 144), "f4")}, folder / "model.safetensors")
    with LLM(folder, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(20), scored(4))
    assert_matches(output, reference_model(tiny("qwen3_5")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"text_config": {"num_hidden_layers": 3}}}, "no layer of full attention"),
        ({"hf_overrides": {"text_config": {"output_gate_type": "sigmoid"}}}, "output_gate_type"),
        ({"hf_overrides": {"text_config": {"attn_output_gate": False}}}, "attn_output_gate"),
        ({"hf_overrides": {"text_config": {"linear_num_value_heads": 24}}}, "a multiple of"),
    ],
)
def test_what_would_be_wrong_is_refused(configs, options, message):
    with pytest.raises(ConfigError, match=message):
        config_of(configs / "qwen3.5-9b", **options)


def test_a_recurrent_draft_model_is_refused(configs):
    draft = {"model": str(configs / "qwen3.5-9b"), "num_speculative_tokens": 2}
    with pytest.raises(ConfigError, match="Use another draft model"):
        config_of(configs / "llama-3.1-8b", speculative_config=draft)


def fit_on_an_h100(folder, **options):
    config, gpu = config_of(folder, dtype="bfloat16", **options), GPUS["h100"]
    layout = abstract_layout(config, target_of(gpu))
    return plan_memory(config, layout, Model(layout), Memory(gpu.memory_bytes, gpu.memory_bytes))


@pytest.mark.parametrize("caching", [True, False])
def test_by_default_state_and_pages_share_the_free_memory(configs, caching):
    capacity, [budget] = fit_on_an_h100(configs / "qwen3.5-9b", enable_prefix_caching=caching)
    # 24 layers of 32 heads: a float32 matrix, and three inputs in 16 bits.
    assert budget.recurrent_state == capacity.state_rows * 24 * 32 * (128 * 128 * 4 + 3 * 384 * 2)
    assert budget.kv_cache == capacity.num_tokens * 8 * 2 * 4 * 256 * 2
    assert 0.7 < budget.recurrent_state / budget.kv_cache <= 1
    assert capacity.max_num_seqs == capacity.state_rows - caching


def test_state_takes_more_than_half_where_a_token_takes_little_cache(configs):
    capacity, [budget] = fit_on_an_h100(configs / "nemotron-3-nano-30b-a3b", max_model_len=16384)
    assert budget.recurrent_state > 2 * budget.kv_cache
    assert capacity.num_tokens / capacity.state_rows > 2048


@slow
def test_more_sequences_than_states_fit_are_refused_with_a_number_that_fits(configs):
    with pytest.raises(DoesNotFitError, match=r"(?s)for recurrent state.*--max-num-seqs"):
        fit_on_an_h100(configs / "qwen3.5-9b", max_num_seqs=2048)
