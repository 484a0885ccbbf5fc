"""Whole FP8 models on a GPU's kernels, in bfloat16, against their dequantized computation."""

from functools import partial

import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from tests.matching import CLOSE, cosine, log_softmax, random_prompt, reference_logits
from tests.tiny_models import SHAPE

VOCABULARY = SHAPE["vocab_size"]
LIMITS = {"max_num_batched_tokens": 64, "max_num_seqs": 2, "num_gpu_blocks_override": 64}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "weights", "cache"),
    [("llama4", "channel", "fp8"), ("llama", "channel", "auto"), ("qwen3_moe", (32, 32), "auto")],
)
def test_fp8_logprobs_are_close_to_the_dequantized_models(
    tiny, tmp_path, unlimited_logprobs, family, weights, cache
):
    from tests.tiny_fp8 import calm, write_fp8, write_fp8_maverick

    unlimited_logprobs(VOCABULARY)
    write = write_fp8_maverick if family == "llama4" else partial(write_fp8, weights=weights)
    folder, dequantized, _ = write(tiny(family, edit=calm), tmp_path / "fp8")
    assert_close_on_a_gpu(folder, dequantized, cache)


def assert_close_on_a_gpu(folder, dequantized, cache="auto", dtype="bfloat16"):
    scores = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY}
    params = [
        SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, **scores) for n in (9, 30)
    ]
    runs = []
    for _ in range(2):  # the second start reads its programs from the cache
        with LLM(folder, dtype=dtype, kv_cache_dtype=cache, **LIMITS) as llm:
            runs.append(llm.generate([random_prompt(70), random_prompt(17)], params))

    for output, again in zip(*runs, strict=True):
        (answer,) = output.outputs
        assert answer.logprobs == again.outputs[0].logprobs
        ids = [*output.prompt_token_ids, *answer.token_ids]
        theirs = log_softmax(reference_logits(dequantized, ids))[:-1]
        rows = output.prompt_logprobs[1:] + answer.logprobs
        ours = np.array([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
        for part in (slice(-len(answer.logprobs)), slice(-len(answer.logprobs), None)):
            assert cosine(ours[part], theirs[part]) >= CLOSE
