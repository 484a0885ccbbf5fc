"""Sharded models against transformers and peft, with a process for each rank on one GPU.

The collectives are NCCL's, inside CUDA graphs. These tests check results, not speed or NVLink.
"""

import numpy as np
import pytest

from jaxllm import LoRARequest, SamplingParams
from tests.conftest import gpu_or_slow
from tests.matching import (
    CLOSE,
    assert_matches,
    cosine,
    log_softmax,
    random_prompt,
    reference_logits,
    scored,
)
from tests.runtime.test_gpu_programs import LLAMA_8B
from tests.tiny_adapters import assert_as_close_as_peft, reference_for, write_adapter
from tests.tiny_models import SHAPE, reference_model

# Several ranks share the GPU, so the cache is bounded. The first prompt takes two steps.
LIMITS = {
    "max_model_len": 128,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 64,
}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
PROMPTS = [random_prompt(length) for length in (70, 17, 5)]
NEW_TOKENS = 8

each_size = pytest.mark.parametrize("ranks", [pytest.param(n, marks=gpu_or_slow) for n in (2, 4)])


def write_adapters(folder, base):
    """Return two adapters and None, the base model. No mesh divides the second adapter's rank."""
    return [
        LoRARequest(name, seed, str(write_adapter(folder / name, base, seed=seed, r=rank)))
        for name, seed, rank in (("first", 1, 8), ("second", 2, 5))
    ] + [None]


@each_size
def test_fully_sharded_adapters_and_the_base_model_in_one_batch(on_ranks, tiny, tmp_path, ranks):
    adapters = write_adapters(tmp_path, tiny())
    options = {"tensor_parallel_size": ranks, "fully_sharded_loras": True, "dtype": "float32"}
    llm = on_ranks(tiny(), **LIMITS | LORA | options)
    outputs = llm.generate(PROMPTS, scored(NEW_TOKENS), lora_request=adapters)
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_matches(output, reference_for(tiny(), adapter))


@each_size
def test_a_tied_head_with_two_adapters_in_float16(on_ranks, tiny, tmp_path, ranks):
    base = tiny(tie_word_embeddings=True)
    adapters = write_adapters(tmp_path, base)
    llm = on_ranks(base, tensor_parallel_size=ranks, dtype="float16", **LIMITS | LORA)
    outputs = llm.generate(PROMPTS, scored(NEW_TOKENS), lora_request=adapters)
    assert_as_close_as_peft(outputs, base, adapters, "float16")


@each_size
def test_fp8_experts_with_expert_parallelism_and_an_fp8_cache(
    on_ranks, tiny, tmp_path, unlimited_logprobs, ranks
):
    from tests.tiny_fp8 import calm, write_fp8_maverick

    unlimited_logprobs(vocabulary := SHAPE["vocab_size"])
    folder, dequantized, _ = write_fp8_maverick(tiny("llama4", edit=calm), tmp_path / "fp8")
    options = {"enable_expert_parallel": True, "kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    llm = on_ranks(folder, tensor_parallel_size=ranks, **LIMITS | options)
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=vocabulary)
    for output in llm.generate(PROMPTS, params):
        (answer,) = output.outputs
        ids = [*output.prompt_token_ids, *answer.token_ids[:-1]]
        theirs = log_softmax(reference_logits(dequantized, ids))[-len(answer.token_ids) :]
        ours = np.array([[row[token].logprob for token in sorted(row)] for row in answer.logprobs])
        assert cosine(ours, theirs) >= CLOSE


@each_size
def test_two_pipeline_stages(on_ranks, tiny, ranks):
    split = {"tensor_parallel_size": ranks // 2, "pipeline_parallel_size": 2}
    llm = on_ranks(tiny(), dtype="float32", **LIMITS | split)
    for output in llm.generate(PROMPTS, scored(NEW_TOKENS, prompt_logprobs=2)):
        assert_matches(output, reference_model(tiny()))


@each_size
def test_attention_data_parallelism_with_sparse_latent_attention(on_ranks, tiny, ranks):
    split = {"data_parallel_size": ranks, "enable_expert_parallel": True}
    llm = on_ranks(tiny("deepseek_v32"), dtype="float32", **LIMITS | split)
    for output in llm.generate(PROMPTS, scored(NEW_TOKENS, prompt_logprobs=2)):
        assert_matches(output, reference_model(tiny("deepseek_v32")))


@pytest.mark.gpu
def test_fully_sharded_adapters_after_a_full_warm_up_at_the_8bs_width(on_ranks, tiny, tmp_path):
    """Every program of the default limits runs, and records its graph, before the first request."""
    shape = {key: value for key, value in LLAMA_8B.items() if key != "model_type"}
    base = tiny(**shape, head_dim=128, tie_word_embeddings=True, max_position_embeddings=8192)
    adapters = write_adapters(tmp_path, base)
    options = {"tensor_parallel_size": 2, "fully_sharded_loras": True, "dtype": "bfloat16"}
    llm = on_ranks(base, warm_up=True, num_gpu_blocks_override=1024, **LORA | options)
    outputs = llm.generate(PROMPTS, scored(NEW_TOKENS), lora_request=adapters)
    assert_as_close_as_peft(outputs, base, adapters, "bfloat16")
