"""MiniMax-M2's published config, and the keys that it could set otherwise."""

import pytest

from jaxllm import ConfigError
from tests.config.test_families import parse, rope_of
from tests.layouts import config_of
from tests.models import test_qwen3_5
from tests.models.test_family_features import one_bucket  # noqa: F401 (a fixture)


@pytest.mark.slow
def test_chunked_and_preempted_batches_match_transformers(tiny, monkeypatch):
    test_qwen3_5.test_chunked_and_preempted_batches_match_transformers(
        tiny, "minimax_m2", True, monkeypatch
    )


def test_the_published_config_rotates_half_of_a_head_and_quantizes_all_projections(configs):
    model = config_of(configs / "minimax-m2.5").model
    assert rope_of(model).frequencies == pytest.approx([5e6 ** (-pair / 32) for pair in range(32)])
    assert "model.layers.0.mlp.experts.gate_proj" in model.quantization.modules


@pytest.mark.parametrize(
    "values",
    [
        {"scoring_func": "softmax"},
        {"use_routing_bias": False},
        {"qk_norm_type": "per_head"},
        {"attn_type_list": [1, 0, 1]},
        {"shared_intermediate_size": 8},
        {"rotary_dim": 7},
    ],
    ids=str,
)
def test_what_would_be_wrong_is_refused(values):
    with pytest.raises(ConfigError, match=next(iter(values))):
        parse(model_type="minimax_m2", **values)
