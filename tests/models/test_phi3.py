"""LongRoPE's choice of factors, and the ways in which Phi's configs spell their RoPE."""

import json

import numpy as np
import pytest

from jaxllm import LLM, ConfigError
from tests.config.test_families import parse, rope_of
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import FAMILIES, reference_model

ROPE = FAMILIES["phi3"]["rope_parameters"]
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 24, "long_factor": [4] * 24}


@pytest.mark.parametrize(
    ("asked", "length", "factors"),
    [(None, 256, "short"), (-1, 256, "short"), (256, 256, "short"), (257, 257, "long")],
)
def test_max_model_len_chooses_the_factors(tiny, asked, length, factors):
    config = config_of(tiny("phi3"), max_model_len=asked)
    expected = 500 ** -(np.arange(3) / 3) / ROPE[f"{factors}_factor"]
    assert config.max_model_len == length
    np.testing.assert_allclose(rope_of(config.model).frequencies, expected)


@pytest.mark.slow
def test_long_factors_match_transformers_pinned_to_them(tiny):
    pinned = tiny("phi3", rope_parameters=ROPE | {"short_factor": ROPE["long_factor"]})
    with LLM(tiny("phi3"), dtype="float32", max_model_len=300, num_gpu_blocks_override=64) as llm:
        outputs = llm.generate([random_prompt(20), random_prompt(250)], scored(12))
    for output in outputs:
        assert_matches(output, reference_model(pinned))


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_older_names_mean_longrope(name):
    older = parse(model_type="phi3", rope_scaling=LONGROPE | {"type": name})
    assert older == parse(model_type="phi3", rope_scaling=LONGROPE)


def test_overriding_the_scaling_keeps_the_rotary_part(tiny):
    config = config_of(tiny("phi3"), hf_overrides={"rope_scaling": {"rope_type": "default"}})
    np.testing.assert_allclose(rope_of(config.model).frequencies, 500 ** -(np.arange(3) / 3))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rope_scaling": LONGROPE | {"long_factor": [4]}}, "long_factor.*list of 24"),
        ({"rope_scaling": LONGROPE | {"short_factor": [0] * 24}}, "short_factor.*positive"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor is 1.5"),
        ({"partial_rotary_factor": 0.07}, "partial_rotary_factor is 0.07.*even"),
    ],
    ids=json.dumps,
)
def test_damaged_rope_settings_are_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        parse(model_type="phi3", **values)


@pytest.mark.parametrize("length", [None, 257])
def test_a_draft_model_takes_the_factors_for_the_main_models_length(tiny, length):
    speculation = {"model": str(tiny("phi3")), "num_speculative_tokens": 2}
    config = config_of(tiny("phi3"), max_model_len=length, speculative_config=speculation)
    assert rope_of(config.draft.model) == rope_of(config.model)
