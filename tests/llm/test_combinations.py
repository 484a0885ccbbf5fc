"""Kinds of cache and of state, under the features that were each tested on a plainer model."""

import jax
import numpy as np
import pytest

from jaxllm import LLM, GenerationError, SamplingParams
from tests.llm.test_draft_heads import MTP, eagle3, hot
from tests.llm.test_offload import loaded_bytes
from tests.llm.training import trained
from tests.matching import (
    TOLERANCE,
    assert_matches,
    log_softmax,
    random_prompt,
    reference_logits,
    scored,
)
from tests.models.test_family_features import one_bucket  # noqa: F401
from tests.models.test_local_attention import poison_token_5
from tests.tiny_heads import write_eagle3, write_with_mtp
from tests.tiny_models import reference_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_used_programs")]

LIMITS = {"dtype": "float32", "max_model_len": 96, "block_size": 4}
LIMITS |= {"max_num_seqs": 3, "max_num_batched_tokens": 16, "scheduling_policy": "priority"}
PROMPTS = [random_prompt(length) for length in (40, 7, 33, 21, 50)]
POISONED = {"prompt_token_ids": [9, 5, 5] * 25}


def assert_scores_match(output, model):
    """For answers that are not greedy."""
    [answer] = output.outputs
    text = [*output.prompt_token_ids, *answer.token_ids]
    rows = log_softmax(reference_logits(model, text))[len(output.prompt_token_ids) - 1 : -1]
    ours = [each[id].logprob for id, each in zip(answer.token_ids, answer.logprobs, strict=True)]
    np.testing.assert_allclose(ours, rows[range(len(rows)), answer.token_ids], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "method", "pages"),
    [
        ("gemma4", "eagle3", 10),
        ("gemma4_text", "eagle3", 14),
        ("deepseek_v32", "mtp", 26),
        ("nemotron_h", "mtp", 26),
    ],
)
def test_a_head_with_offload_priorities_a_nan_and_a_sleep(tiny, tmp_path, family, method, pages):
    target = folder = tiny(family, edit=poison_token_5, tie_word_embeddings=False)
    if method == "mtp":
        folder, drafts = write_with_mtp(tmp_path / "model", target)[0], MTP
    else:
        drafts = eagle3(write_eagle3(tmp_path, target))
    options = {"kv_offloading_size": 0.02, "num_gpu_blocks_override": pages}
    allowed = {"logit_bias": {5: -100}, "logprobs": 0}
    params = [hot(44, **allowed)] * 4 + [hot(44, logprobs=0, allowed_token_ids=[7, 8, 9])]
    with LLM(folder, speculative_config=drafts, enable_sleep_mode=True, **options, **LIMITS) as llm:
        with pytest.raises(GenerationError, match="NaN"):
            llm.generate(POISONED, params[0])
        outputs = llm.generate(PROMPTS, params, priority=[2, 0, 1, 0, -1])
        outputs += llm.generate(PROMPTS, params)
        stats = llm._client.stats()
        assert stats.num_accepted_tokens and stats.num_preemptions and loaded_bytes(llm)
        llm.sleep()
        llm.wake_up()
        outputs += llm.generate(PROMPTS[0], params[0])
    for output in outputs:
        assert_scores_match(output, reference_model(target))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_attention_ranks_with_pages_of_two_shapes_priorities_and_token_rules(tiny):
    folder = tiny("gemma4", edit=poison_token_5, tie_word_embeddings=False)
    split = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    ruled = SamplingParams(max_tokens=30, logprobs=0, allowed_token_ids=[7, 8, 9])
    with LLM(folder, num_gpu_blocks_override=24, **split, **LIMITS) as llm:
        with pytest.raises(GenerationError, match="NaN"):
            llm.generate(POISONED, scored(4))
        *outputs, last = llm.generate(PROMPTS, [scored(30)] * 4 + [ruled], priority=[2, 0, 1, 0, 0])
        outputs += [llm.generate(PROMPTS[0], scored(4))[0] for _ in range(3)]
    assert outputs[-1].num_cached_tokens  # one of the two ranks has had it before
    assert {*last.outputs[0].token_ids} <= {7, 8, 9}
    assert_scores_match(last, reference_model(folder))
    for output in outputs:
        assert_matches(output, reference_model(folder))


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v32", "gemma4_text"])
def test_a_deep_sleep_and_an_update_that_comes_a_tensor_at_a_time(tiny, family):
    tuned = reference_model(tiny(family))
    trained(tuned)
    options = {"tensor_parallel_size": 2, "num_gpu_blocks_override": 40}
    with LLM(tiny(family), enable_sleep_mode=True, **options, **LIMITS) as llm:
        llm.generate(PROMPTS[0], scored(2))
        llm.sleep(level=2)
        llm.wake_up()
        for name, tensor in tuned.state_dict().items():
            llm.update_weights({name: tensor.numpy()})
        [output] = llm.generate(PROMPTS[0], scored(4))
    assert_matches(output, tuned)
