from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.frontend import Prompt
from jaxllm.frontend.tokenizer.encoding import MAX_CHARACTERS
from jaxllm.types.requests import SamplerSettings
from jaxllm.types.sampling import MAX_SAMPLES, MAX_STOP_TOKEN_IDS
from tests.frontend.support import feed, frontend_of
from tests.tiny_models import BOS, EOS, byte_token


def requests_for(frontend, prompt=(5, 6), **settings):
    return frontend.start(Prompt(list(prompt)), SamplingParams(**settings)).requests


def test_every_setting_reaches_the_sampler(tiny_frontend):
    settings = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 258,
        "min_p": 0.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
        "logit_bias": {258: 2.0},
        "min_tokens": 3,
        "seed": 7,
        "logprobs": 4,
    }
    first, second = requests_for(tiny_frontend, n=2, prompt_logprobs=5, **settings)
    settings["held_token_ids"] = [EOS]
    assert first.sampler == SamplerSettings(**settings, sample_index=0, prompt_logprobs=5)
    assert second.sampler == SamplerSettings(**settings, sample_index=1, prompt_logprobs=None)


@pytest.mark.parametrize(
    ("settings", "name", "expected"),
    [
        ({"temperature": 1e-4}, "temperature", 1e-4),
        ({"temperature": 1e-7}, "temperature", 0),
        ({"temperature": 1e-40, "top_p": 0.5}, "top_p", 1),
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 259}, "top_k", 0),
        ({"top_k": 10**30}, "top_k", 0),
        ({"seed": 0}, "seed", 0),
        ({"seed": -2}, "seed", 2**64 - 2),
        ({"min_tokens": 10**30, "max_tokens": None}, "min_tokens", 254),
    ],
)
def test_the_sampler_gets_only_values_that_it_can_use(tiny_frontend, settings, name, expected):
    [request] = requests_for(tiny_frontend, **settings)
    assert getattr(request.sampler, name) == expected


@pytest.mark.parametrize(("asked", "granted"), [(5, 5), (None, 254), (255, 254), (10**30, 254)])
def test_max_tokens_is_cut_to_the_room_left(tiny_frontend, asked, granted):
    assert requests_for(tiny_frontend, max_tokens=asked)[0].max_tokens == granted


def test_requests_without_a_seed_draw_theirs_from_the_engines(tiny):
    def seeds(seed):
        frontend = frontend_of(tiny(), seed=seed, skip_tokenizer_init=True)
        return [requests_for(frontend)[0].sampler.seed for _ in range(3)]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 6


def test_end_of_sequence_ids_join_the_stop_tokens_unless_ignored(tiny_frontend):
    assert requests_for(tiny_frontend, stop_token_ids=[9])[0].stop_token_ids == [EOS, 9]
    assert requests_for(tiny_frontend, stop_token_ids=[9], ignore_eos=True)[0].stop_token_ids == [9]
    with pytest.raises(RequestError, match=r"stop_token_ids.*end-of-sequence"):
        requests_for(tiny_frontend, stop_token_ids=range(10, 10 + MAX_STOP_TOKEN_IDS))


def test_generation_config_gives_defaults_and_overrides_win(model_copy):
    (model_copy / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    frontend = frontend_of(model_copy, skip_tokenizer_init=True)
    assert frontend.default_sampling_params(top_p=1) == SamplingParams(temperature=0.6)
    assert frontend.default_sampling_params() == SamplingParams(temperature=0.6, top_p=0.9)


def test_later_changes_by_the_caller_do_not_reach_a_request(tiny_frontend):
    token_ids, params = [5, 6], SamplingParams(logit_bias={7: 1})
    generation = tiny_frontend.start(Prompt(token_ids), params)
    token_ids.append(999)
    params.logit_bias[999] = 1
    [request] = generation.requests
    assert (request.prompt_token_ids, request.sampler.logit_bias) == ([5, 6], {7: 1})


def test_each_of_vllms_prompt_forms_is_accepted(tiny_frontend):
    def checked(prompt):
        result = tiny_frontend.start(tiny_frontend.prompt(prompt), SamplingParams()).result()
        return Prompt(result.prompt_token_ids, result.prompt)

    text = Prompt([BOS, byte_token(ord("a"))], "a")
    assert checked("a") == checked({"prompt": "a", "multi_modal_data": None}) == text
    assert checked({"prompt_token_ids": [5], "prompt": "label"}) == Prompt([5], "label")
    for ids in ([5, 6], (5, 6), range(5, 7), np.array([5, 6]), list(np.array([5, 6]))):
        assert repr(checked({"prompt_token_ids": ids})) == repr(checked([5, 6]))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "must be a string"),
        (b"bytes", "must be a string"),
        ({}, "must be a string"),
        ({"prompt": "a", "text": "b"}, "must be a string"),
        ([{"role": "user", "content": "a"}], "Messages go to chat"),
        ({"prompt": 5}, "prompt must be a string"),
        ({"prompt": "a", "multi_modal_data": {"image": "x"}}, "text only"),
        ("a\udc80", "character 1 is a lone surrogate"),
        ({"prompt_token_ids": "12"}, "prompt_token_ids must be a list"),
        ({"prompt_token_ids": 5}, "prompt_token_ids must be a list"),
        *[
            ({"prompt_token_ids": [5, bad]}, r"prompt_token_ids must be an integer from 0 to 258")
            for bad in (259, -1, 2**70, 1.0, True, None, [1])
        ],
    ],
)
def test_a_bad_prompt_is_refused(tiny_frontend, prompt, message):
    with pytest.raises(RequestError, match=message):
        tiny_frontend.start(tiny_frontend.prompt(prompt), SamplingParams())


def test_absurd_sizes_are_refused_before_any_work(smol_frontend):
    with pytest.raises(RequestError, match=f"{MAX_CHARACTERS + 1} characters"):
        smol_frontend.prompt("a" * (MAX_CHARACTERS + 1))
    with pytest.raises(RequestError, match="several requests"):
        requests_for(smol_frontend, [5] * 8000, n=MAX_SAMPLES)


def test_threads_share_a_frontend(smol_frontend):
    def run(number):
        text = f"Request {number} 🦒"
        prompt = smol_frontend.render_chat([{"role": "user", "content": text}])
        generation = smol_frontend.start(prompt, SamplingParams(n=3))
        feed(generation, smol_frontend.encode(text))
        assert text in prompt.text and generation.result().outputs[0].text == text
        return [request.id for request in generation.requests]

    with ThreadPoolExecutor(8) as pool:
        ids = [each for batch in pool.map(run, range(200)) for each in batch]
    assert len(set(ids)) == 600
