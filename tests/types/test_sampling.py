import copy
import dataclasses
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxllm
from jaxllm import RequestError, SamplingParams
from jaxllm.types import sampling

REAL_FIELDS = [each.name for each in dataclasses.fields(SamplingParams) if each.type is float]
INVALID = {
    "n": [0, 1.0, True, "2", None, sampling.MAX_SAMPLES + 1],
    "presence_penalty": [-2.1, 2.1],
    "frequency_penalty": [-2.1, 2.1],
    "repetition_penalty": [0, -1, 1e-60, 1e60],
    "temperature": [-0.1, 2.1],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5, 5.0, True, np.float32(5)],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "7", 2**64, -(2**63) - 1],
    "stop": [
        "",
        ["a", ""],
        [1],
        5,
        b"a",
        "\ud800",
        "a" * (sampling.MAX_STOP_STRING_LENGTH + 1),
        ["a"] * (sampling.MAX_STOP_STRINGS + 1),
    ],
    "stop_token_ids": [3, "3", [-1], [1.0], [True], range(sampling.MAX_STOP_TOKEN_IDS + 1)],
    "max_tokens": [0, -1, 16.0, math.inf],
    "min_tokens": [-1, 17],
    "logprobs": [-1, 1.5, sampling.MAX_LOGPROBS + 1, 1_000_000],
    "prompt_logprobs": [-1, sampling.MAX_LOGPROBS + 1],
    "ignore_eos": ["false", None, 2],
    "logit_bias": [
        [(1, 1.0)],
        {-1: 1.0},
        {"the": 1.0},
        {1.5: 1.0},
        {1: math.nan},
        {1: "1"},
        dict.fromkeys(range(sampling.MAX_LOGIT_BIASES + 1), 1.0),
    ],
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_setting_is_refused_by_name_when_made_and_when_changed(name):
    values = INVALID[name]
    if name in REAL_FIELDS:
        values = [*values, math.nan, math.inf, -math.inf, np.float32("nan"), 10**400, True, "1"]
    for value in values:
        with pytest.raises(RequestError, match=rf"\b{name}\b"):
            SamplingParams(**{name: value})
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises(RequestError, match=rf"\b{name}\b"):
            params.clone()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n": 2, "temperature": 0}, "n must be 1"),
        ({"stop": "a", "detokenize": False}, "detokenize=True"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**settings)


def test_the_limits_themselves_are_allowed():
    params = SamplingParams(
        n=sampling.MAX_SAMPLES,
        stop=["a" * sampling.MAX_STOP_STRING_LENGTH] * sampling.MAX_STOP_STRINGS,
        stop_token_ids=range(sampling.MAX_STOP_TOKEN_IDS),
        logit_bias=dict.fromkeys(range(sampling.MAX_LOGIT_BIASES), 1),
        logprobs=sampling.MAX_LOGPROBS,
        temperature=2,
        max_tokens=None,
        min_tokens=10**6,
    )
    assert params.clone() == params


def test_values_are_normalised_as_in_vllm():
    params = SamplingParams(
        seed=-1, stop="a", logprobs=True, logit_bias={"5": 1000, 6: -math.inf, 7: 10**400}
    )
    assert (params.seed, params.stop, params.stop_token_ids) == (None, ["a"], [])
    assert type(params.logprobs) is int and params.logprobs == 1
    assert params.logit_bias == {5: 100.0, 6: -100.0, 7: 100.0}


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        n=np.int64(2),
        temperature=np.float32(0.5),
        top_p=np.array(0.25),
        ignore_eos=np.True_,
        stop=np.array(["a"]),
        stop_token_ids=np.array([3, 4]),
        logit_bias={np.int32(5): np.float64(1)},
    )
    plain = SamplingParams(
        n=2,
        temperature=0.5,
        top_p=0.25,
        ignore_eos=True,
        stop="a",
        stop_token_ids=[3, 4],
        logit_bias={5: 1},
    )
    assert repr(params) == repr(plain)


def test_a_clone_shares_nothing_with_its_original():
    params = SamplingParams(stop=["a"], stop_token_ids=[1], logit_bias={1: 1})
    copies = [params.clone(), copy.deepcopy(params), pickle.loads(pickle.dumps(params))]
    params.stop.append("b")
    params.stop_token_ids.append(2)
    params.logit_bias[2] = 2
    assert copies == [SamplingParams(stop=["a"], stop_token_ids=[1], logit_bias={1: 1})] * 3


def test_a_misspelt_attribute_is_not_ignored():
    params = SamplingParams()
    params.max_new_tokens = 5
    with pytest.raises(RequestError, match=r"max_new_tokens.*max_tokens"):
        params.clone()


def test_every_public_name_can_be_imported():
    assert [getattr(jaxllm, name).__name__ for name in jaxllm.__all__] == jaxllm.__all__
    assert jaxllm.__version__[0].isdigit()
    assert not hasattr(jaxllm, "Client")


def test_importing_the_public_names_loads_no_heavy_library():
    script = (
        "import sys; from jaxllm import SamplingParams; print('numpy' in sys.modules)\n"
        "from jaxllm import LLM; print({'jax', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "set()"]
