"""Sampling settings, through the public API."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from tests.matching import random_prompt, reference_logits
from tests.tiny_models import EOS, reference_model, silence_head

PROMPT = random_prompt(12)
LIMITS = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), dtype="float32", **LIMITS) as model:
        yield model


def answers(llm, params, prompt=PROMPT):
    outputs = llm.generate([prompt] * len(params), params, use_tqdm=False)
    return [list(answer.token_ids) for output in outputs for answer in output.outputs]


def penalised(model, params):
    """Greedy decoding under the settings' definitions, one full forward pass for each token."""
    prompt, generated = PROMPT["prompt_token_ids"], []
    while len(generated) < params.max_tokens and EOS not in generated:
        logits = reference_logits(model, prompt + generated)[-1]
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        if len(generated) < params.min_tokens:
            logits[EOS] = -np.inf
        for token in {*prompt, *generated}:
            logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
        for token, count in Counter(generated).items():
            logits[token] -= params.presence_penalty + params.frequency_penalty * count
        generated.append(int(logits.argmax()))
    return generated


def test_penalties_follow_their_definitions_in_one_batch_and_across_preemptions(llm, tiny):
    favoured = {7: 6.0, 8: 5.0}
    settings = [
        {},
        {"logit_bias": favoured},
        {"logit_bias": favoured, "presence_penalty": 2.0},
        {"logit_bias": favoured, "frequency_penalty": 0.4},
        {"logit_bias": favoured, "repetition_penalty": 1.8},
        {"repetition_penalty": 0.5},
        {"logit_bias": {EOS: 100.0}, "min_tokens": 37},
    ]
    params = [SamplingParams(temperature=0, max_tokens=50, **each) for each in settings]
    expected = [penalised(reference_model(tiny()), each) for each in params]
    assert len(set(map(tuple, expected))) == len(settings)
    before = llm._client.stats().num_preemptions
    assert answers(llm, params) == expected
    assert llm._client.stats().num_preemptions > before
    # Each slot's last tenant must leave nothing behind.
    assert answers(llm, params[::-1]) == expected[::-1]


def test_min_tokens_holds_back_an_ignored_end_of_sequence_too(llm):
    settings = {"ignore_eos": True, "min_tokens": 2, "max_tokens": 4, "logit_bias": {EOS: 100}}
    [tokens] = answers(llm, [SamplingParams(temperature=0, **settings)])
    assert [token == EOS for token in tokens] == [False, False, True, True]


def test_logprobs_are_the_models_own_whatever_the_settings(llm):
    plain = SamplingParams(temperature=0, max_tokens=1, logprobs=3)
    altered = replace(plain, temperature=0.1, top_k=1, logit_bias={7: 100.0}, repetition_penalty=2)
    first, second = (
        out.outputs[0].logprobs[0] for out in llm.generate([PROMPT] * 2, [plain, altered])
    )
    assert next(iter(second)) == 7 and second[7].rank > 3
    assert [second[token].logprob for token in first] == pytest.approx(
        [entry.logprob for entry in first.values()], abs=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tiny_temperature_or_nucleus_is_greedy(tiny, dtype):
    settings = [{"temperature": t} for t in (0, 1e-4, 1e-7, 1e-40)] + [
        {"top_p": 1e-9},
        {"top_p": 1e-50},
    ]
    with LLM(tiny(), dtype=dtype, enable_prefix_caching=False, **LIMITS) as llm:
        greedy, *others = answers(
            llm, [SamplingParams(max_tokens=8, **each) for each in settings], "a"
        )
    assert others == [greedy] * 5


def test_each_top_k_in_a_batch_gives_its_solo_answer(llm):
    params = [SamplingParams(seed=7, top_k=k, ignore_eos=True) for k in (-1, 0, 10**7, 1, 5)]
    minus_one, zero, huge, one, five = together = answers(llm, params)
    assert together == [answers(llm, [each])[0] for each in params]
    assert [one] == answers(llm, [SamplingParams(temperature=0, ignore_eos=True)])
    assert minus_one == zero == huge != five != one


def test_seeded_samples_differ_from_each_other_and_repeat(llm):
    params = SamplingParams(n=4, seed=7, ignore_eos=True)
    samples = answers(llm, [params])
    assert len(set(map(tuple, samples))) == 4
    assert answers(llm, [params]) == samples
    assert answers(llm, [SamplingParams(n=3, presence_penalty=1), params])[3:] == samples


def test_every_step_and_every_unseeded_request_draws_afresh(tiny):
    params = SamplingParams(max_tokens=64, ignore_eos=True)
    with LLM(tiny(edit=silence_head), dtype="float32", **LIMITS) as llm:
        first, second, seeded = (
            answers(llm, [p])[0] for p in (params, params, replace(params, seed=1))
        )
    assert min(len(set(tokens)) for tokens in (first, second, seeded)) > 32
    assert first != second
