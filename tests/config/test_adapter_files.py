"""Adapters in folders. Those on the hub are in test_hub.py."""

import os

import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.hub.adapter_files import fetch_adapter, stamp
from jaxllm.types.errors import RequestError

FILES = ("adapter_config.json", "adapter_model.safetensors")
OPTIONS = EngineOptions(model="unused")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "sql").mkdir()
    for name in FILES:
        (folder / name).write_text("old")
    return folder


def test_a_path_is_made_absolute(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    assert fetch_adapter("./sql/", OPTIONS) == fetch_adapter("~/sql", OPTIONS) == folder


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "empty"),
        ("{}l", "Did you mean .*sql"),
        ("{}/..", "no adapter_config.json"),
        ("{}/adapter_model.safetensors", "Pass the adapter's folder"),
        ("{}/\0", "neither a folder"),
    ],
)
def test_a_wrong_path_is_explained(folder, source, message):
    with pytest.raises(RequestError, match=message):
        fetch_adapter(source.format(folder), OPTIONS)


@pytest.mark.parametrize("name", FILES)
def test_the_stamp_sees_a_replacement_of_the_same_size_and_date_behind_a_link(folder, name):
    target, new = (folder / name).rename(folder / "blob"), folder / "new"
    (folder / name).symlink_to(target)
    before = stamp(folder)
    new.write_text("new")
    os.utime(new, ns=(0, target.stat().st_mtime_ns))
    assert stamp(folder) == before
    new.replace(target)
    assert stamp(folder) != before


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("stand_in", [str, os.mkfifo, lambda file: file.symlink_to("nowhere")])
def test_only_regular_files_get_a_stamp(folder, name, stand_in):
    (folder / name).unlink()
    stand_in(folder / name)
    with pytest.raises(RequestError, match=name):
        stamp(folder)
