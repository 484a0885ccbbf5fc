"""Splitting a model over simulated devices changes no number."""

import json
import math
import shutil

import jax
import pytest

from jaxllm import LLM, SamplingParams
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model, silence_head

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 16}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(folder, size):
    with LLM(folder, tensor_parallel_size=size, **LIMITS) as llm:
        outputs = llm.generate([random_prompt(21), random_prompt(3)], scored(6))
    for output in outputs:
        assert_matches(output, reference_model(folder))


@pytest.mark.parametrize(
    ("family", "kv_heads", "size"),
    [("qwen3", 1, 4), slow("qwen3", 2, 8), slow("qwen2", 1, 8), slow("qwen2", 2, 4)],
)
def test_fewer_kv_heads_than_devices(tiny, family, kv_heads, size):
    check(tiny(family, num_attention_heads=8, num_key_value_heads=kv_heads), size)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(9, 3, 2), slow(6, 2, 3), *(slow(9, 3, size) for size in (3, 4, 8))],
)
def test_heads_that_do_not_divide(tiny, heads, kv_heads, size):
    biased = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    check(tiny(num_attention_heads=heads, num_key_value_heads=kv_heads, **biased), size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_padded_token_is_never_sampled(tiny, tmp_path, size):
    folder = shutil.copytree(tiny(edit=silence_head), tmp_path / "model")
    described = json.loads((folder / "tokenizer.json").read_text())
    described["model"]["vocab"] = {k: v for k, v in described["model"]["vocab"].items() if v < 250}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    params = SamplingParams(n=40, max_tokens=50, ignore_eos=True, logprobs=0)
    with LLM(folder, tensor_parallel_size=size, **LIMITS) as llm:
        [output], tokenizer = llm.generate("a", params), llm.get_tokenizer()
    drawn = [entry for answer in output.outputs for at in answer.logprobs for entry in at.items()]
    assert len(tokenizer) == 250 <= max(token for token, _ in drawn) < 259
    for answer in output.outputs:
        known = [token for token in answer.token_ids if token < 250]
        assert answer.text == tokenizer.decode(known, skip_special_tokens=True)
    assert [entry.logprob for _, entry in drawn] == pytest.approx([-math.log(259)] * 2000)


@pytest.fixture(scope="module")
def smol_reference(smol):
    return reference_model(smol)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_real_smol_gives_the_greedy_tokens_of_transformers(smol, smol_reference, size):
    prompts = ["The capital of France is", "Write a haiku about the first snow of the winter.\n"]
    with LLM(smol, tensor_parallel_size=size, max_model_len=64, **LIMITS) as llm:
        outputs = llm.generate(prompts, scored(24))
    for output in outputs:
        assert_matches(output, smol_reference)
