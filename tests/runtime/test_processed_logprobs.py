"""Processed logprobs are those of transformers' logits processors, in vLLM's order."""

import jax
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxllm import LLM, SamplingParams
from jaxllm.runtime.step import logprobs
from jaxllm.runtime.step.processed import processed_logits
from pallas_kernels.sampling import Sampling
from tests.matching import random_prompt, reference_logits
from tests.tiny_models import reference_model

SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0, top_k=2, top_p=0.1, min_p=0.5),
    SamplingParams(temperature=0.6),
    SamplingParams(temperature=1.7, top_k=3),
    SamplingParams(top_k=1),
    SamplingParams(top_k=10**6),
    SamplingParams(temperature=0.8, top_p=0.7),
    SamplingParams(top_p=1e-6),
    SamplingParams(min_p=0.2),
    SamplingParams(min_p=1.0),
    SamplingParams(temperature=1.3, min_p=0.01, top_k=12, top_p=0.8),
]


def expected_logprobs(logits, params):
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    if params.temperature:
        scores = MinPLogitsWarper(params.min_p)(None, scores / params.temperature)
        scores = TopKLogitsWarper(params.top_k)(None, scores) if params.top_k else scores
        scores = TopPLogitsWarper(params.top_p)(None, scores)
    return scores[0].log_softmax(0).numpy()


def test_each_row_is_filtered_by_its_own_settings():
    logits = np.random.default_rng(0).normal(0, 2, (len(SETTINGS), 259)).astype(np.float32)
    logits[:, 5:9] = -np.inf
    logits[3, -1] = 20  # so the best group of tokens is the one with padding
    columns = [
        np.array([getattr(each, name, 0) for each in SETTINGS], "i4" if name == "top_k" else "f4")
        for name in Sampling._fields
    ]

    @jax.jit
    def compute(logits, settings, drawn):
        processed = processed_logits(logits, settings, drawn)
        return processed, logprobs.compute(processed, drawn)

    processed, words = compute(logits, Sampling(*columns), logits.argmax(1))
    *_, top_ids, top = logprobs.columns_of(np.asarray(words), 20)
    for row, params in enumerate(SETTINGS):
        expected = expected_logprobs(logits[row], params)
        np.testing.assert_array_equal(processed[row] > logprobs.EXCLUDED, np.isfinite(expected))
        np.testing.assert_allclose(top[row], expected[top_ids[row]], atol=1e-5)
        np.testing.assert_allclose(top[row], np.sort(expected)[::-1][:20], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "tensor_parallel_size": 2,
            "batch_invariant": True,
            "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
        },
    ],
)
def test_an_engine_reports_what_it_drew_from(tiny, options):
    prompt, model = random_prompt(12), reference_model(tiny())
    asked = {"max_tokens": 4, "logprobs": 5, "prompt_logprobs": 0, "logit_bias": {7: 2.0}}
    batch = [SamplingParams(**vars(each) | asked) for each in SETTINGS]
    with LLM(tiny(), max_model_len=64, logprobs_mode="processed_logprobs", **options) as llm:
        outputs = llm.generate([prompt] * len(batch), batch, use_tqdm=False)
    for output, params in zip(outputs, batch, strict=True):
        [answer] = output.outputs
        logits = reference_logits(model, output.prompt_token_ids + answer.token_ids)
        [(token, scored)] = output.prompt_logprobs[1].items()
        raw = expected_logprobs(logits[0], SamplingParams())
        assert scored.logprob == pytest.approx(raw[token], abs=1e-3)
        for row, position in zip(logits[11:], answer.logprobs, strict=False):
            row[7] += 2
            found = [each.logprob for each in position.values()]
            assert np.isfinite(found[0])
            np.testing.assert_allclose(
                found, expected_logprobs(row, params)[[*position]], atol=1e-3
            )
