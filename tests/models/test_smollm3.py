"""Tiny checkpoints list each layer's kind. These files leave that to the family's rules."""

import json

import pytest

from tests.config.test_families import ALTERNATING, BASE, SLIDING, YARN, assert_matches_transformers

SMOLLM3 = BASE | {"model_type": "smollm3", "pad_token_id": None}


@pytest.mark.parametrize(
    "values",
    [
        {"num_hidden_layers": 9},
        {"no_rope_layer_interval": 2, "attention_bias": True, "rope_scaling": YARN},
        {"no_rope_layers": [0, 1, 1, 0], "mlp_bias": True} | SLIDING,
        {"no_rope_layers": [0, 1, 1], "sliding_window": 8},
        {"no_rope_layers": [1, 0, 1], "layer_types": ALTERNATING} | SLIDING,
    ],
    ids=json.dumps,
)
def test_rope_and_windows_are_in_the_layers_of_transformers(tmp_path, values):
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM3 | values))
    ours, config = assert_matches_transformers(tmp_path)
    rotating = [bool(block.mixer.rope) for block in ours.layers]
    assert rotating == config.no_rope_layers[: ours.num_layers]
