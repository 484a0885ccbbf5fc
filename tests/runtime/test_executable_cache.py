"""The cache makes starts faster, and nothing that happens to it makes one fail."""

import errno
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jax
import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.runtime.compile import compiler
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.compile.executable_cache import ExecutableCache
from jaxllm.runtime.start import create_executor
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.server.harness import JAXLLM
from tests.tiny_models import reference_model


@pytest.fixture(scope="module")
def double():
    return jax.jit(lambda x: 2 * x).lower(np.float32(1)).compile()


def cache_in(folder):
    return ExecutableCache(folder, "key", jax.devices()[:1])


def test_a_warm_start_compiles_nothing_and_another_config_does(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    compiled, compile_ = [], Compiler._compile
    monkeypatch.setattr(Compiler, "_compile", lambda *a: compiled.append(a[1]) or compile_(*a))

    def compiles_the_body(folder):
        compiled.clear()
        with LLM(folder, dtype="float32", num_gpu_blocks_override=16) as llm:
            [output] = llm.generate(random_prompt(1), scored(9))
        assert_matches(output, reference_model(folder))
        return "forward_1" in compiled

    assert compiles_the_body(tiny())
    assert not compiles_the_body(tiny())
    assert compiles_the_body(tiny(rms_norm_eps=0.1))  # the same shapes, other constants

    # Upgraded since the import: what old modules compile must not pass for the new code's.
    monkeypatch.setattr(compiler, "_describe_code", lambda: "new")
    assert compiles_the_body(tiny())
    monkeypatch.setattr(compiler, "_CODE_AT_IMPORT", "new")
    assert compiles_the_body(tiny())


def test_a_start_that_warms_up_has_stored_and_run_every_program(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}
    with closing(create_executor(config_of(tiny(), **limits), warm_up=True)) as executor:
        [stage] = executor.stages
        stored = {path.name.partition("-")[2] for path in (tmp_path / "executables").iterdir()}
        assert stored == set(stage._calls) == set(stage.programs.names)


@pytest.mark.slow
def test_nothing_is_stored_while_jax_has_a_cache_of_its_own(tiny, tmp_path):
    environment = os.environ | {
        "JAXLLM_CACHE_DIR": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
    }
    command = [*JAXLLM, "generate", "--model", tiny(), "--raw", "--max-tokens=1", "a"]
    subprocess.run(command, env=environment, check=True)
    assert not list((tmp_path / "executables").iterdir())


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_entry_is_rebuilt(tmp_path, double, damage, caplog):
    cache = cache_in(tmp_path)
    cache.store("double", double)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load("double") is None
    assert "Rebuilding" in caplog.text
    cache.store("double", double)
    assert cache.load("double")(np.float32(4)) == 8


def test_what_others_can_write_is_never_unpickled(tmp_path, double, caplog):
    cache_in(tmp_path).store("double", double)
    [entry] = tmp_path.iterdir()
    entry.chmod(0o666)
    assert cache_in(tmp_path).load("double") is None
    entry.chmod(0o600)
    tmp_path.chmod(0o777)
    assert cache_in(tmp_path).load("double") is None
    assert "chmod 700" in caplog.text


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_explained_once(tmp_path, double, monkeypatch, caplog, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    cache = cache_in(tmp_path)
    cache.store("old", double)
    monkeypatch.setattr(os, "replace", fail)
    cache.store("a", double)
    cache.store("b", double)
    assert caplog.text.count(os.strerror(code)) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["key-old"]
    assert cache.load("old")(np.float32(4)) == 8


def test_a_folder_that_cannot_be_made_is_explained(tmp_path, double, caplog):
    (tmp_path / "file").touch()
    cache = cache_in(tmp_path / "file" / "cache")
    cache.store("double", double)
    assert cache.load("double") is None
    assert "JAXLLM_CACHE_DIR" in caplog.text


def test_simultaneous_starts_never_see_half_an_entry(tmp_path, double):
    def start(_):
        cache = cache_in(tmp_path)
        cache.store("double", double)
        return cache.load("double")(np.float32(4))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(40))) == [8] * 40


def test_entries_unused_for_long_are_dropped(tmp_path, double):
    for name in ("old", "new"):
        cache_in(tmp_path).store(name, double)
    os.utime(tmp_path / "key-old", (0, 0))
    cache_in(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["key-new"]


def test_only_files_that_the_cache_wrote_are_dropped(tmp_path, double):
    cache_in(tmp_path).store("old", double)
    (tmp_path / "key-old.bak").write_bytes((tmp_path / "key-old").read_bytes())
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "key-notes").write_text("mine")
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("absent")
    theirs = {path.name for path in tmp_path.iterdir()} - {"key-old"}
    (tmp_path / "tmp1.jaxllm-partial").touch()  # as a crash leaves it
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0), follow_symlinks=False)
    cache_in(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == theirs


@pytest.mark.parametrize("prefix", ["JAXLLM_", "VLLM_"])
def test_a_variable_turns_the_cache_off(double, tmp_path, monkeypatch, prefix):
    cache_in(tmp_path).store("old", double)
    monkeypatch.setenv(f"{prefix}DISABLE_COMPILE_CACHE", "1")
    cache_in(tmp_path).store("new", double)
    assert cache_in(tmp_path).load("old") is None
    assert [path.name for path in tmp_path.iterdir()] == ["key-old"]
