"""OLMo 3's published configs have the spelling of transformers 4, which tiny ones lack."""

import json

from tests.config.test_families import BASE
from tests.layouts import config_of


def test_rope_scaling_applies_only_to_full_layers_as_in_transformers(tmp_path):
    from transformers import AutoConfig

    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
    values = {"model_type": "olmo3", "num_hidden_layers": 4, "rope_theta": 500000}
    (tmp_path / "config.json").write_text(json.dumps(BASE | values | {"rope_scaling": yarn}))
    published = config_of(tmp_path).model
    assert [block.mixer.rope.magnitude > 1 for block in published.layers] == [0, 0, 0, 1]
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert config_of(tmp_path).model == published
