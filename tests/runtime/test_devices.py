"""Which devices a start ends up on, in a process where JAX has not started yet."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxllm import ConfigError
from jaxllm.runtime.devices import layouts
from tests.layouts import layout_of

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs JAX to be on the CPU")


def start(folder, prelude="", size=1, **environment):
    code = f"""
from jaxllm import progress; progress.show_log()
from jaxllm.runtime.devices import layouts
from tests.layouts import layout_of
{prelude}
print(layout_of({str(folder)!r}, tensor_parallel_size={size}).mesh.size)
"""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_a_gpu_that_jax_cannot_use_is_an_error_unless_the_cpu_is_asked_for(tiny):
    prelude = "layouts.has_nvidia_gpu = lambda: True"
    refused = start(tiny(), prelude)
    assert refused.returncode != 0
    assert "NVIDIA GPU that JAX cannot use" in refused.stderr and "cuda13" in refused.stderr
    assert start(tiny(), prelude, JAX_PLATFORMS="cpu").stdout == "1\n"


def test_a_machine_with_no_gpu_simulates_the_devices_and_says_so(tiny):
    run = start(tiny(), size=3, CUDA_VISIBLE_DEVICES="")
    assert run.stdout == "3\n"
    assert "3 simulated devices" in run.stderr and "Traceback" not in run.stderr


def test_too_few_devices_in_a_jax_that_has_already_started_are_refused(tiny):
    with pytest.raises(ConfigError, match="JAX_NUM_CPU_DEVICES=9"):
        layout_of(tiny(), tensor_parallel_size=9)


def test_a_gpu_before_ampere_is_refused(tiny, monkeypatch):
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    t4 = SimpleNamespace(platform="gpu", client=client, compute_capability="7.5", device_kind="T4")
    monkeypatch.setattr(layouts, "start_jax", lambda _: [t4])
    with pytest.raises(ConfigError, match=r"sm_80.*T4"):
        layout_of(tiny())


@pytest.mark.parametrize(
    ("size", "has_started", "chosen", "opened"),
    [
        (1, False, "all", "0"),
        (2, False, "all", "0,1"),
        (4, False, "all", "all"),
        (1, True, "all", "all"),
        (1, False, "2,3", "2,3"),
    ],
)
def test_only_the_gpus_in_use_are_opened(tiny, monkeypatch, size, has_started, chosen, opened):
    settings = {"jax_cuda_visible_devices": chosen, "jax_platforms": None}
    config = SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(layouts, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(layouts, "count_gpus", lambda: 4)
    bridge = SimpleNamespace(backends_are_initialized=lambda: has_started)
    monkeypatch.setattr(layouts, "xla_bridge", bridge)
    monkeypatch.setattr(layouts, "start_jax", lambda _: jax.devices())
    layout_of(tiny(), tensor_parallel_size=size)
    assert settings["jax_cuda_visible_devices"] == opened
