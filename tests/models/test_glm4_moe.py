"""GLM-4.5's multi-token prediction layer is skipped, and impossible routing is refused."""

import logging
import shutil

import pytest

from jaxllm import ConfigError
from jaxllm.checkpoints.canonical import ModelCheckpoint
from tests.config.test_families import parse
from tests.layouts import config_of


def test_only_the_prediction_layer_is_skipped(tiny, tmp_path, caplog):
    from tests.tiny_fp8 import alter_tensors

    def with_two_more_layers(tensors):
        last = {name: one for name, one in tensors.items() if ".layers.2." in name}
        drafting = {name.replace(".layers.2.", ".layers.3."): one for name, one in last.items()}
        norm = tensors["model.norm.weight"]
        return drafting | {f"model.layers.{index}.enorm.weight": norm for index in (3, 30)}

    folder = alter_tensors(shutil.copytree(tiny("glm4_moe"), tmp_path / "m"), with_two_more_layers)
    with caplog.at_level(logging.INFO, "jaxllm"):
        names = ModelCheckpoint(folder, config_of(folder).model).tensors
    assert [name for name in names if ".layers.3" in name] == ["model.layers.30.enorm.weight"]
    assert "Skipping" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_group": 5}, "n_group is 5.*128 experts"),
        ({"n_group": 4, "topk_group": 5}, "topk_group is 5.*to 4"),
        ({"n_group": 32}, "num_experts_per_tok is 8.*to 4"),
    ],
)
def test_impossible_groups_are_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        parse(model_type="glm4_moe", **values)
