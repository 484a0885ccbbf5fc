"""Which weights run when a folder holds more than one model's."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.checkpoints.convert import convert
from jaxllm.checkpoints.orbax.read import converted_tensors
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.config.files import WEIGHT_INDEX
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_weights
from jaxllm.types.errors import ConfigError
from tests.config.fake_hub import REPO
from tests.config.test_engine import logged, resolve  # noqa: F401
from tests.config.test_hub import NEEDED, SHARDS, hub  # noqa: F401
from tests.tiny_models import reference_model

# ruff: noqa: F811

NORM = "model.norm.weight"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize("leftovers", ["shards", "index", "damaged index"])
def test_the_single_file_outranks_an_earlier_save_in_shards(tiny, copy, logged, leftovers):
    old = reference_model(tiny())
    old.model.norm.weight.zero_()
    (copy / "model.safetensors").unlink()
    old.save_pretrained(copy, max_shard_size="200KB")
    if leftovers == "shards":
        shutil.copy(tiny() / "model.safetensors", copy)
    else:
        reference_model(tiny()).save_pretrained(copy)
    if leftovers == "damaged index":
        (copy / WEIGHT_INDEX).write_text("{")
    expected = load_file(tiny() / "model.safetensors")[NORM]
    convert(EngineOptions(model=copy), str(copy.with_name("converted")))
    for tensors in (Checkpoint(copy).tensors, converted_tensors(copy.with_name("converted"))):
        np.testing.assert_array_equal(tensors[NORM].read(), expected)
    assert sum(WEIGHT_INDEX in line and "not used" in line for line in logged.messages) == 1


def test_the_shards_of_a_stale_index_are_not_downloaded(hub):
    hub.push(NEEDED | {"model.safetensors": b"newer"})
    fetch_weights(resolve(REPO).options)
    assert "model.safetensors" in hub.downloads and not SHARDS.keys() & hub.downloads


def test_an_index_that_names_the_single_file_is_used(tmp_path, logged):
    save_file({"a": np.ones(1)}, tmp_path / "model.safetensors")
    save_file({"b": np.ones(1)}, tmp_path / "more.safetensors")
    index = '{"weight_map": {"a": "model.safetensors", "b": "more.safetensors"}}'
    (tmp_path / WEIGHT_INDEX).write_text(index)
    assert Checkpoint(fetch_weights(EngineOptions(model=tmp_path))).tensors.keys() == {"a", "b"}
    assert not logged.messages


def test_an_adapter_beside_the_weights_is_not_passed_over_in_silence(copy, logged):
    (copy / "adapter_config.json").write_text("{}")
    fetch_weights(EngineOptions(model=copy))
    assert "PEFT adapter" in logged.text and "--lora" in logged.text


def test_an_eagle_draft_with_a_plain_config_is_known_by_its_weights(copy):
    weights = {"embed_tokens.weight": np.ones((259, 72)), "fc.weight": np.ones((72, 144))}
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(ConfigError, match="EAGLE draft"):
        convert(EngineOptions(model=copy), str(copy.with_name("converted")))


def test_converting_deletes_no_file_of_the_user(tiny, tmp_path):
    notes = tmp_path / "out.jaxllm-partial" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    convert(EngineOptions(model=tiny()), str(tmp_path / "out"))
    assert list(notes.parent.iterdir()) == [notes]
