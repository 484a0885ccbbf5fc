"""The real SmolLM2 in 4 bits has the perplexity that its quantizer's own model has."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_weights
from tests.conftest import ON_GPU, gpu_or_slow
from tests.models.test_fp8_perplexity import TOPICS
from tests.tiny_models import reference_model

LENGTH, PASSAGES = 512, 8


def our_perplexity(folder, **options):
    """Also returns the passages."""
    limits = {"max_model_len": LENGTH + 1, "max_num_seqs": 4, "num_gpu_blocks_override": 256}
    with LLM(folder, **limits | options) as llm:
        prose = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
        ids = llm.get_tokenizer()(prose).input_ids[: PASSAGES * LENGTH]
        passages = np.reshape(ids, (PASSAGES, LENGTH)).tolist()
        prompts = [{"prompt_token_ids": passage} for passage in passages]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    rows = [zip(one.prompt_logprobs[1:], one.prompt_token_ids[1:], strict=True) for one in outputs]
    return math.exp(
        -np.mean([each[token].logprob for row in rows for each, token in row])
    ), passages


def perplexity(model, passages):
    import torch

    batches = torch.tensor(passages, device=model.device)[:, None]
    with torch.no_grad():
        return math.exp(np.mean([model(batch, labels=batch).loss.item() for batch in batches]))


@gpu_or_slow
@pytest.mark.parametrize("step", [1, 16, 512, 2048] if ON_GPU else [512])
def test_smollm2_in_groups_of_64_has_compressed_tensors_perplexity(smol, tmp_path, step):
    """A GPU has a kernel for each of these numbers of tokens in a step."""
    from tests.tiny_groups import integers, write_compressed

    source = fetch_weights(EngineOptions(model=smol))
    folder, dequantized = write_compressed(source, tmp_path, integers(group=64))
    ours, passages = our_perplexity(folder, max_num_batched_tokens=step, max_num_seqs=min(step, 4))
    # On a CPU, transformers has compressed-tensors load the files.
    theirs = perplexity(dequantized.cuda() if ON_GPU else reference_model(folder), passages)
    unquantized = perplexity(reference_model(smol).to(dequantized.device), passages)
    print(f"Perplexity: {ours:.4f}, theirs {theirs:.4f}, unquantized {unquantized:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)
    assert unquantized < 0.95 * theirs  # or the bar could not tell the two apart
