"""The real hub client, against a hub on loopback."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from jaxllm.config.options import EngineOptions
from jaxllm.hub import snapshot
from jaxllm.hub.adapter_files import fetch_adapter, stamp
from jaxllm.hub.fetch import fetch_tokenizer, fetch_weights
from jaxllm.models.resolve import resolve
from jaxllm.types.errors import ConfigError, RequestError
from tests.config.fake_hub import REPO, FakeHub
from tests.tiny_models import SHAPE

SHARDS = {"model-1.safetensors": b"first" * 200, "model-2.safetensors": b"second" * 200}
INDEX = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
NEEDED = SHARDS | {
    "config.json": json.dumps(SHAPE | {"model_type": "llama"}).encode(),
    "generation_config.json": b'{"top_k": 20}',
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    "tokenizer.json": b"tokenizer",
    "tokenizer_config.json": b"settings",
    "chat_template.jinja": b"template",
    "additional_chat_templates/tool_use.jinja": b"tools",
}
NEEDLESS = dict.fromkeys(
    [
        "README.md",
        "consolidated.safetensors",
        "merges.txt",
        "modeling.py",
        "onnx/model.onnx",
        "original/config.json",
        "original/consolidated.00.pth",
        "pytorch_model.bin",
    ],
    b"needless",
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    hub.push(NEEDED | NEEDLESS)
    hub.cache = tmp_path / "cache"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    look_up, strays = socket.getaddrinfo, []

    def only_the_fake(host, port, *arguments, **options):
        if (host, port) != hub.server_address:
            strays.append(host)
            raise OSError(f"{host} is not the fake hub")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_fake)
    monkeypatch.setenv("no_proxy", "*")
    huggingface_hub.close_session()  # with its open connections
    yield hub
    hub.stop()
    huggingface_hub.close_session()
    assert strays == []


def start(**options):
    """Fetch as an engine does, and return the files that it then sees."""
    config = resolve(EngineOptions(**{"model": REPO} | options))
    assert fetch_tokenizer(config.options) == fetch_weights(config.options) == config.folder
    files = (file for file in config.folder.rglob("*") if file.is_file())
    return {str(file.relative_to(config.folder)): file.read_bytes() for file in files}


@pytest.fixture(params=["hub", "mirror without trees"])
def hub_or_mirror(hub, request):
    hub.has_trees = request.param == "hub"


@pytest.mark.usefixtures("hub_or_mirror")
def test_downloads_only_what_is_needed_and_only_once(hub):
    assert start() == NEEDED
    hub.requests.clear()
    assert start() == NEEDED
    assert sorted(hub.downloads) == sorted(NEEDED)
    assert len(hub.requests) == 1


def test_progress_counts_every_byte(hub, monkeypatch):
    config = resolve(EngineOptions(model=REPO))
    bars = []

    def bar(name, total, **options):
        bars.append(snapshot.tqdm(total=total, disable=False))
        return bars[-1]

    monkeypatch.setattr("jaxllm.progress.bar", bar)
    fetch_weights(config.options)
    assert bars[-1].n == bars[-1].total == sum(map(len, SHARDS.values()))


@pytest.mark.usefixtures("hub_or_mirror")
def test_a_push_during_the_start_does_not_mix_commits(hub):
    config = resolve(EngineOptions(model=REPO))
    newer = NEEDED | {"tokenizer.json": b"newer", "model-2.safetensors": b"newer too"}
    hub.push(newer)
    assert fetch_tokenizer(config.options) == fetch_weights(config.options) == config.folder
    assert start() == newer
    assert hub.downloads.count("model-1.safetensors") == 1


@pytest.mark.usefixtures("hub_or_mirror")
def test_revisions(hub):
    tagged = NEEDED | {"tokenizer.json": b"tagged"}
    commit = hub.push(tagged, "v1")
    assert start(revision=commit) == start(revision="v1") == tagged
    assert start() == NEEDED
    with pytest.raises(ConfigError, match=r"no branch, tag or commit 'v2'.*--revision"):
        start(revision="v2")


def test_tokenizer_from_another_model_ignores_the_revision(hub, tmp_path):
    folder = fetch_tokenizer(EngineOptions(model=tmp_path, tokenizer=REPO, revision="v9"))
    assert (folder / "tokenizer.json").read_bytes() == NEEDED["tokenizer.json"]
    assert not set(SHARDS) & set(hub.downloads)


def test_download_dir(hub, tmp_path):
    assert start(download_dir=tmp_path / "other") == NEEDED
    assert any((tmp_path / "other").rglob("config.json"))
    assert not hub.cache.exists()


@pytest.mark.parametrize("outage", ["refused", "silent", "broken", "forbidden"])
@pytest.mark.usefixtures("hub_or_mirror")
def test_cached_model_starts_in_an_outage_and_another_is_explained(
    hub, tmp_path, monkeypatch, outage
):
    start()
    monkeypatch.setattr(snapshot, "WAIT_IF_CACHED_SECONDS", 0.2)
    if outage == "refused":
        hub.stop()
    elif outage == "silent":
        hub.answering.clear()
        monkeypatch.setattr(snapshot, "WAIT_SECONDS", 0.4)
    elif outage == "broken":
        hub.status = 503
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start() == NEEDED
    way_out = "HF_HUB_OFFLINE" if outage == "forbidden" else "Check the connection"
    with pytest.raises(ConfigError, match=f"{REPO}.*{way_out}"):
        start(download_dir=tmp_path / "empty")


def test_cache_filled_by_another_program_serves_offline(hub):
    for name in NEEDED:
        huggingface_hub.hf_hub_download(REPO, name)
    hub.stop()
    assert start() == NEEDED


@pytest.mark.parametrize("damage", [b"", b'["config.json", "tok', b"\xff", b"7", b"[[]]"])
def test_a_mirrors_damaged_listing_is_rebuilt(hub, damage):
    hub.has_trees = False
    options = resolve(EngineOptions(model=REPO)).options
    [listing] = hub.cache.glob("*/jaxllm-listings/*")
    listing.write_bytes(damage)
    assert start(revision=options.revision) == NEEDED
    assert huggingface_hub.scan_cache_dir(hub.cache).warnings == []


def test_gated_and_absent_models(hub):
    hub.gated = True
    with pytest.raises(ConfigError, match=f"gated.*{hub.url}/{REPO}.*HF_TOKEN"):
        start()
    with pytest.raises(ConfigError, match=r"'acme/tinny' is neither a folder.*nor a model"):
        start(model="acme/tinny")
    hub.gated = False
    assert start() == NEEDED


@pytest.mark.usefixtures("hub_or_mirror")
def test_pickles_are_refused_before_any_download(hub):
    hub.push({"config.json": NEEDED["config.json"], "pytorch_model.bin": b"pickle"})
    with pytest.raises(ConfigError, match="pickled"):
        start()
    assert hub.downloads == []


def test_shard_that_the_repository_lacks(hub):
    hub.push({name: data for name, data in NEEDED.items() if name != "model-2.safetensors"})
    with pytest.raises(ConfigError, match=r"lacks.*model-2\.safetensors"):
        start()
    assert "model-1.safetensors" not in hub.downloads


def test_interrupted_download_is_explained_and_then_completed(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    hub.cut = "model-2.safetensors"
    with pytest.raises(ConfigError, match="run again"):
        start()
    hub.cut = None
    assert start() == NEEDED
    assert hub.downloads.count("model-1.safetensors") == 1


def test_too_little_space_is_known_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2000))
    with pytest.raises(ConfigError, match=r"needs 2\.20kB.*2\.00kB free.*--download-dir"):
        start()
    assert not set(SHARDS) & set(hub.downloads)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_disk_that_fails_during_the_download(hub, monkeypatch, code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fail)
        with pytest.raises(ConfigError, match=f"{hub.cache}: {os.strerror(code)}.*--download-dir"):
            start()
    assert start() == NEEDED


def test_cache_that_cannot_be_created(hub):
    hub.cache.touch()
    with pytest.raises(ConfigError, match=r"Cannot store.*--download-dir"):
        start()


def test_read_only_cache_serves_the_commit_that_it_has(hub, monkeypatch):
    start()
    hub.push(NEEDED | {"tokenizer.json": b"newer"})
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    assert start() == NEEDED


@pytest.mark.usefixtures("hub_or_mirror")
def test_two_simultaneous_starts(hub, tmp_path):
    code = (
        "from tests.config.test_hub import NEEDED, start\n"
        "print(flush=True); input(); assert start() == NEEDED"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    starts = [subprocess.Popen(command, env=env, cwd=root, **pipes) for _ in range(2)]
    for process in starts:
        process.stdout.readline()
    for process in starts:
        process.stdin.write(b"\n")
    for process in starts:
        process.communicate()
    assert [process.returncode for process in starts] == [0, 0]
    assert sorted(hub.downloads) == sorted(NEEDED)


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_downloaded_once_and_then_found_offline(hub, monkeypatch, weights):
    needed = {"adapter_config.json": b"{}", weights: b"weights"}
    others = ("adapter_model.bin", "optimizer.pt", "checkpoint-5/adapter_config.json")
    hub.push(dict.fromkeys(others, b"needless") | needed)
    options = EngineOptions(model="unused")
    folder = fetch_adapter(REPO, options)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == needed
    first = stamp(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stamp(fetch_adapter(REPO, options)) == first
    assert sorted(hub.downloads) == sorted(needed)


@pytest.mark.parametrize(
    ("source", "message"), [(REPO, "whole model"), ("acme/absent", "Check the spelling")]
)
def test_what_is_no_adapter_fails_only_the_call_and_is_not_downloaded(hub, source, message):
    with pytest.raises(RequestError, match=message):
        fetch_adapter(source, EngineOptions(model="unused"))
    assert not hub.downloads


def test_the_tokenizer_can_have_a_revision_of_its_own(hub):
    hub.push(NEEDED | {"tokenizer.json": b"older"}, "v1")
    options = resolve(EngineOptions(model=REPO, tokenizer_revision="v1")).options
    assert (fetch_tokenizer(options) / "tokenizer.json").read_bytes() == b"older"
    assert options.revision == hub.refs["main"]
