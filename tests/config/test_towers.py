"""What config.json says beside `text_config`, in families whose towers take any shape."""

from pathlib import Path

import pytest

from jaxllm.config.settings import Settings
from jaxllm.models.families import parse_model_config
from jaxllm.types.errors import ConfigError

TEXT = {"vocab_size": 259, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 4}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def parse(model_type, text=None, **outer):
    values = {"model_type": model_type, "text_config": TEXT | (text or {}), "vision_config": {}}
    return parse_model_config(Settings(values | outer, Path("config.json")))


def test_the_outer_config_ties_the_head_unless_the_text_config_says_otherwise():
    assert not parse("qwen3_vl").tie_word_embeddings
    assert parse("qwen3_vl", tie_word_embeddings=True).tie_word_embeddings
    untied = {"tie_word_embeddings": False}
    assert not parse("mistral3", untied, tie_word_embeddings=True).tie_word_embeddings


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("qwen2_5_vl", {"text": {"rope_scaling": {"mrope_section": [1, 2, 3]}}}, "add up to 64"),
        ("qwen2_5_vl", {"vision_config": {"depth": 8}}, "fullatt_block_indexes"),
        ("qwen3_vl", {"vision_config": {"num_position_embeddings": 10}}, "a square"),
        ("qwen3_vl", {"vision_config": {"hidden_act": "relu"}}, "the activation 'relu'"),
        ("qwen3_vl", {"vision_config": {"num_heads": 5}}, "a multiple of 4 for each head"),
        ("mistral3", {"vision_feature_layer": -2}, "vision_feature_layer"),
        ("mistral3", {"text": {"model_type": "mistral4"}}, "a text model of type 'mistral4'"),
        ("gemma4", {"vision_config": {"num_key_value_heads": 4}}, "num_key_value_heads"),
    ],
)
def test_a_tower_that_would_not_run_as_described_is_refused(model_type, values, message):
    with pytest.raises(ConfigError, match=message):
        parse(model_type, **values)
