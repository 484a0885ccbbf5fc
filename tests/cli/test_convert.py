"""`jaxllm convert` leaves a whole checkpoint or none, and one that is damaged later is refused."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from jaxllm import ConfigError
from jaxllm.checkpoints import staging
from jaxllm.checkpoints.orbax.read import converted_tensors
from jaxllm.checkpoints.safetensors import StoredTensor
from jaxllm.cli import main
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_tokenizer
from jaxllm.hub.manifest import MANIFEST
from tests.checkpoints.support import loaded, with_last
from tests.server.harness import SMALL
from tests.tiny_fp8 import alter_tensors

UP = "model.layers.1.mlp.up_proj.weight"
SHARD = f"weights/{UP}/c/0/0"


@pytest.fixture(autouse=True)
def platforms_restored(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", os.environ["JAX_PLATFORMS"])


@pytest.fixture(scope="module")
def intact(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted")  # an empty folder will do
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", os.environ["JAX_PLATFORMS"])
        assert main(["convert", str(model), str(out)]) == 0
    return out


@pytest.fixture
def copy(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "copy")


def refusal(result):
    assert result.status == 1
    [error] = result.errors
    return error


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


def swap_shards(folder):
    shutil.copy(folder / SHARD.replace("up_proj", "gate_proj"), folder / SHARD)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite(SHARD, lambda data: data[:-1]), f"{SHARD} is truncated"),
        (rewrite(SHARD, lambda data: data + b"\0"), f"{SHARD} is too long"),
        (rewrite(SHARD, lambda _: b"version https://git-lfs"), "Git LFS pointer"),
        (rewrite(SHARD, flipped(3)), f"{SHARD} is damaged"),
        (rewrite(SHARD, flipped(100)), f"{SHARD} is damaged"),
        (rewrite(SHARD, flipped(-1)), f"{SHARD} is damaged"),
        (swap_shards, "belongs to another checkpoint"),
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda folder: (folder / "generation_config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / MANIFEST).unlink(), "incomplete"),
        (rewrite(f"weights/{UP}/zarr.json", flipped(50)), "zarr.json is damaged"),
        (rewrite("config.json", lambda data: data.replace(b"1e-05", b"1e-04")), "--hf-overrides"),
        (rewrite("tokenizer.json", flipped(900)), "tokenizer.json was edited or is damaged"),
        (rewrite(MANIFEST, lambda data: data.replace(b"float32", b"float16")), "was edited"),
        (rewrite(MANIFEST, lambda data: data[:-9]), "not valid JSON"),
        (rewrite(MANIFEST, lambda _: b'{"format_version": 2}'), "version 2.*Upgrade jaxllm"),
    ],
)
def test_damage_is_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(ConfigError, match=message):
        fetch_tokenizer(EngineOptions(model=copy))
        loaded(copy)


@pytest.mark.slow
def test_a_flipped_bit_in_any_file_is_found(copy):
    files = [str(file.relative_to(copy)) for file in copy.rglob("*") if file.is_file()]
    for name in files:
        flip = rewrite(name, flipped((copy / name).stat().st_size // 3))
        flip(copy)
        with pytest.raises(ConfigError, match=re.escape(name)):
            fetch_tokenizer(EngineOptions(model=copy))
            loaded(copy)
        flip(copy)
    loaded(copy)


def test_a_file_cut_short_during_the_load_is_refused(copy):
    tensor = converted_tensors(copy)[UP]
    os.truncate(copy / SHARD, 100)
    with pytest.raises(ConfigError, match="is damaged"):
        tensor.read()


def test_a_manifest_saved_by_an_editor_is_the_same(copy):
    text = json.dumps(json.loads((copy / MANIFEST).read_text()), indent=4, sort_keys=True)
    (copy / MANIFEST).write_text(text, encoding="utf-16", newline="\r\n")
    loaded(copy)


@pytest.mark.slow
def test_commands_take_it_as_the_model(jaxllm, model, copy):
    def generate(folder, *more):
        return jaxllm("generate", "Hi", f"--model={folder}", *SMALL, "--max-tokens=5", *more)

    assert generate(copy, "--seed=1").out == generate(model, "--seed=1").out != ""
    assert jaxllm("plan", copy, "--gpu=h100").status == 0
    assert "has Orbax weights" in refusal(generate(copy, "--load-format=safetensors"))
    rewrite(SHARD, flipped(100))(copy)
    assert "fails its checksum" in refusal(generate(copy))


@pytest.mark.parametrize("out", ["full", "full/file", "link"])
def test_what_exists_is_never_overwritten(jaxllm, model, tmp_path, out):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/file").write_text("precious")
    (tmp_path / "link").symlink_to("full")
    assert "exists already" in refusal(jaxllm("convert", model, tmp_path / out))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "full", "link"]
    assert (tmp_path / "full/file").read_text() == "precious"


def test_a_folder_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(ConfigError, match="exists already"), staging.staged(f"{tmp_path}/out"):
        (tmp_path / "out").write_text("precious")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_everything_is_synced_before_it_has_its_name(jaxllm, model, tmp_path, monkeypatch):
    out, synced, fsync = tmp_path / "out", {}, os.fsync

    def spy(descriptor):
        synced[os.fstat(descriptor).st_ino] = out.exists()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    assert jaxllm("convert", model, out).status == 0
    assert not any(synced[path.stat().st_ino] for path in (out, *out.rglob("*")))
    assert synced[tmp_path.stat().st_ino]


@pytest.mark.parametrize(
    ("out", "message"),
    [(".", "current folder"), ("", "not a path"), ("gs://bucket/model", "mounted file system")],
)
def test_a_place_that_cannot_take_it_is_refused(jaxllm, model, tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(jaxllm("convert", model, out))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda _: {UP: None}, f"lacks '{UP}'"), (with_last(UP, torch.inf), f"{UP} .* infinity")],
)
def test_a_bad_source_leaves_nothing(jaxllm, model, tmp_path, change, message):
    source = alter_tensors(shutil.copytree(model, tmp_path / "source"), change)
    assert re.search(message, refusal(jaxllm("convert", source, tmp_path / "out", "-q", "fp8")))
    assert os.listdir(tmp_path) == ["source"]


def test_too_little_space_is_known_at_once(jaxllm, model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "has 1.00kB free" in refusal(jaxllm("convert", model, tmp_path / "out"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(jaxllm, model, tmp_path, monkeypatch, number):
    read = StoredTensor.read

    def interrupted(tensor, index=()):
        if tensor.name == UP:
            os.kill(os.getpid(), number)
        return read(tensor, index)

    monkeypatch.setattr(StoredTensor, "read", interrupted)
    assert jaxllm("convert", model, tmp_path / "out").status == 130
    assert os.listdir(tmp_path) == []


def test_two_conversions_do_not_share_a_folder(jaxllm, model, tmp_path):
    (partial := tmp_path / f"out{staging.SUFFIX}").mkdir()
    with (partial / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another process is writing" in refusal(jaxllm("convert", model, tmp_path / "out"))
    assert os.listdir(partial) == ["lock"]


def in_child(setup, *words):
    code = f"import os, resource, sys; {setup}; from jaxllm.cli import main; sys.exit(main())"
    command = [sys.executable, "-B", "-c", code, *words]  # a size limit would cut bytecode short
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing(model, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (35_000, 35_000))"
    result = in_child(limit, "convert", model, tmp_path / "out")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"Cannot write {tmp_path / 'out'}: File too large" in result.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_what_a_kill_leaves_is_refused_and_then_replaced(jaxllm, model, tmp_path):
    kill = (
        "from jaxllm.hub.manifest import Manifest; "
        "Manifest.write = lambda *_: os.kill(os.getpid(), 9)"
    )
    assert in_child(kill, "convert", model, tmp_path / "out").returncode == -9
    [left] = tmp_path.glob("*/*/config.json")
    with pytest.raises(ConfigError, match="incomplete"):
        loaded(left.parent)
    assert jaxllm("convert", model, tmp_path / "out").status == 0
    assert os.listdir(tmp_path) == ["out"]
