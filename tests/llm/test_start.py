"""A start says what it does, and copes with a JAX that its caller has used."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from jaxllm import LLM, ConfigError, progress
from jaxllm.runtime import start
from jaxllm.runtime.devices import allocator, cuda, layouts
from pallas_kernels.target import Gpu
from tests.layouts import layout_of
from tests.llm.training import answer, compiling_nothing, tensors_of
from tests.matching import reference_logits
from tests.tiny_models import reference_model

GIB = 2**30

# Every Python process that finds this on its path crashes once it has loaded a model's weights.
CRASH = """
import ctypes, resource, sys

def crash(frame, event, _):
    if event == "call" and frame.f_code.co_name == "_allocate_cache":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

sys.settrace(crash)
"""


def crashing(tmp_path, *arguments):
    """Runs Python, where a start segfaults as it allocates the KV cache."""
    (tmp_path / "sitecustomize.py").write_text(CRASH)
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_serve_exits_naming_the_signal_and_the_phase(tiny, tmp_path):
    run = crashing(tmp_path, "-m", "jaxllm", "serve", tiny("gemma3_text"), "--port", 0)
    assert run.returncode == 1
    assert "SIGSEGV in the phase 'Loading weights'" in run.stderr.splitlines()[-1]
    assert "in install" in run.stderr


@pytest.mark.slow
def test_a_script_that_crashes_has_logged_its_phases_and_leaves_a_stack(tiny, tmp_path):
    run = crashing(tmp_path, "-c", f"import jaxllm; jaxllm.LLM({str(tiny('gemma3_text'))!r})")
    assert run.returncode == -signal.SIGSEGV
    ended = re.findall(r"\d\d ([A-Z][\w ]+): done in [\d.]+ s", run.stderr)
    assert ended[-3:] == ["Importing JAX", "Starting the devices", "Preparing the model"]
    assert "Loading weights ..." in run.stderr and "in install" in run.stderr


@pytest.mark.slow
def test_a_notebook_cell_that_crashes_leaves_a_stack(tiny, tmp_path):
    from jupyter_client import KernelManager

    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "IPYTHONDIR": str(tmp_path)}
    environment.pop("PYTEST_CURRENT_TEST")  # under which a kernel treats its streams differently
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    with (tmp_path / "terminal").open("w") as terminal:
        manager.start_kernel(env=environment, stderr=terminal)
    process, client = manager.provisioner.process, manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        client.execute(f"{CRASH}\nimport jaxllm; jaxllm.LLM({str(tiny('gemma3_text'))!r})")
        assert process.wait(300) == -signal.SIGSEGV
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "in install" in (tmp_path / "terminal").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "python", [sys.executable, *os.environ.get("JAXLLM_TEST_PYTHONS", "").split()]
)
def test_a_script_generates_on_each_python(tiny, python):
    """JAXLLM_TEST_PYTHONS names the interpreters of other environments that have jaxllm."""
    folder, ids = tiny("gemma3_text", tie_word_embeddings=False), [7, 8, 9]
    code = f"""
from jaxllm import LLM, SamplingParams
llm = LLM({str(folder)!r}, dtype="float32", max_model_len=64)
params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
print(*llm.generate({{"prompt_token_ids": {ids}}}, params)[0].outputs[0].token_ids)
"""
    printed = subprocess.check_output([python, "-c", code], text=True, timeout=300)
    tokens = list(map(int, printed.split()))
    logits = reference_logits(reference_model(folder), ids + tokens)
    assert tokens == logits[2:6].argmax(axis=1).tolist() and len(tokens) == 4


def test_a_bars_clock_runs_while_nothing_advances(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.05)
    progress.show_log()
    deadline = time.monotonic() + 20
    with progress.phase("Compiling", 3):
        while not re.search(r"0/3 \[00:(?!00)", screen.getvalue()):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_trainers_mesh_may_be_current(llm, tiny):
    with jax.set_mesh(jax.make_mesh((2,), ("data",))), LLM(tiny(), max_model_len=64) as other:
        assert answer(other) == answer(llm)
        arrays = jax.device_put(tensors_of(tiny()), jax.P())
        with compiling_nothing():
            other.sleep(2)
            other.wake_up()
            other.update_weights(arrays)
        assert answer(other) == answer(llm)


@pytest.mark.slow
def test_a_jax_with_64_bit_types_gives_the_same_tokens(llm, tiny):
    code = f"""
import jax; jax.config.update("jax_enable_x64", True); jax.numpy.ones(2)
from jaxllm import LLM
from tests.llm.training import answer
print(answer(LLM({str(tiny())!r}, max_model_len=64))[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300)
    assert printed.strip() == str(answer(llm)[0])


def test_a_model_that_does_not_fit_in_jaxs_own_pool_is_told_the_cure(tiny, monkeypatch):
    """JAX has taken its 75% of an 8 GiB GPU, and a trainer has filled that."""
    stats = {"bytes_limit": 6 * GIB, "pool_bytes": 6 * GIB, "bytes_in_use": 6 * GIB - 1000}
    gpu = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
    layout = replace(layout_of(tiny()), gpu=Gpu(90, 132))
    monkeypatch.setattr(start, "choose_layouts", lambda _: [layout])
    monkeypatch.setattr(allocator, "_gpus", lambda _: [gpu])
    monkeypatch.setattr(cuda, "free_and_total_bytes", lambda _: (2 * GIB, 8 * GIB))
    monkeypatch.setattr(cuda, "release_freed_memory", lambda _: None)
    with pytest.raises(ConfigError, match=r"(?s)does not fit.*only 75% .*PREALLOCATE=false"):
        LLM(tiny())
    stats["bytes_limit"] = 8 * GIB
    assert allocator.describe_limit(layout, 0.92) is None


def test_a_gpu_that_is_too_full_for_jax_to_start_is_not_blamed_on_the_install(tiny, monkeypatch):
    def full():
        raise RuntimeError("Unable to initialize backend 'cuda': CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(layouts.jax, "local_devices", full)
    with pytest.raises(ConfigError, match="Another process fills the GPU"):
        LLM(tiny())
