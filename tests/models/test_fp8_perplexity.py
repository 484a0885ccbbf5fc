"""What FP8 costs a real mixture of experts."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from tests.tiny_models import reference_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Chapters of Python's reference manual that are mostly sentences.
TOPICS = ("objects", "naming", "exceptions", "dynamic-features", "shifting", "calls", "import")
# All of them are scored. Over 2,048 tokens, another processor's roundings move the result by 1%.
LENGTH = 512


@pytest.mark.slow
def test_fp8_weights_activations_and_cache_raise_perplexity_by_under_3_percent():
    import torch

    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "float32"}
    limits = {"max_model_len": LENGTH + 1, "max_num_batched_tokens": LENGTH, "max_num_seqs": 1}
    with LLM(GRANITE, **options, **limits) as llm:
        prose = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
        ids = llm.get_tokenizer()(prose).input_ids
        passages = np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH)).tolist()
        prompts = [{"prompt_token_ids": passage} for passage in passages]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        entries[token].logprob
        for output, passage in zip(outputs, passages, strict=True)
        for entries, token in zip(output.prompt_logprobs[1:], passage[1:], strict=True)
    ]
    model, batch = reference_model(GRANITE), torch.tensor(passages)
    loss = torch.nn.functional.cross_entropy(model(batch).logits[:, :-1].mT, batch[:, 1:])
    ours, unquantized = math.exp(-np.mean(logprobs)), math.exp(loss)
    print(f"Perplexity of {batch.numel()} tokens: {unquantized:.3f} unquantized, {ours:.3f} in FP8")
    assert ours == pytest.approx(unquantized, rel=0.03)
