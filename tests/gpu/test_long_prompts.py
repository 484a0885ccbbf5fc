"""Large steps at Llama-3.1-8B's shapes, which on Hopper use the Mosaic GPU kernels."""

import numpy as np
import pytest

from jaxllm import LLM
from tests.matching import random_prompt, scored

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "hf_overrides": {"num_hidden_layers": 2},
    "max_model_len": 16384,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 1100,
}
# The first decodes beside the second step, in which the last one's context is mostly in the cache.
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((37, 3001, 12000))]


def logprobs(folder, step_tokens):
    with LLM(folder, max_num_batched_tokens=step_tokens, **SETTINGS) as llm:
        outputs = llm.generate(PROMPTS, scored(2, prompt_logprobs=0), use_tqdm=False)
    prompts = [row for output in outputs for row in output.prompt_logprobs[1:]]
    answers = [output.outputs[0].logprobs[0] for output in outputs]
    return np.array([next(iter(row.values())).logprob for row in prompts + answers])


@pytest.mark.gpu
def test_large_steps_agree_with_small_ones_and_load_from_the_cache(configs):
    folder = configs / "llama-3.1-8b"
    large, again, small = (logprobs(folder, tokens) for tokens in (8192, 8192, 2048))
    np.testing.assert_array_equal(again, large)
    error = abs(large - small)
    print(f"mean {error.mean():.4f}, largest {error.max():.4f}, of a spread of {small.std():.2f}")
    assert error.mean() < 0.02 * small.std() and error.max() < 0.2 * small.std()
