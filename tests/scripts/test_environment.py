"""scripts/run in a copy of the checkout. Only the slow tests use the real uv and an index."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import environment

ROOT = Path(__file__).parents[2]

# Makes an environment whose `jaxllm` prints its arguments and copies its input.
FAKE_UV = """#!/bin/sh
echo "$1" | tee -a calls
cat
if [ "$1" = venv ]; then
    mkdir -p .venv-cpu/bin
    ln -s "$REAL_PYTHON" .venv-cpu/bin/python
    exit
fi
eval "${DURING_INSTALL:-}"
printf '#!/bin/sh\\nprintf "<%%s>" "$@"; exec cat\\n' > .venv-cpu/bin/jaxllm
chmod +x .venv-cpu/bin/jaxllm
"""


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "a checkout"
    for folder in ("scripts", "jaxllm", "pallas_kernels"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "constraints.txt", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture
def start(checkout, tmp_path):
    uv = checkout / ".uv" / f"uv-{environment.UV_VERSION}" / "bin" / "uv"
    uv.parent.mkdir(parents=True)
    uv.write_text(FAKE_UV)
    uv.chmod(0o755)
    (tmp_path / "python3").symlink_to(sys.executable)
    base = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "REAL_PYTHON": sys.executable,
    }
    (tmp_path / "pip.py").write_text("print('a stand-in for pip')")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lambda *arguments, **env: subprocess.Popen(
        [checkout / "scripts" / "run", *arguments], cwd=tmp_path, env=base | env, text=True, **pipes
    )


def calls(checkout):
    return (checkout / "calls").read_text().split()


def test_arguments_and_streams_are_the_commands_own(start, checkout):
    assert start("a b", "$c", "").communicate("input")[0] == "<a b><$c><>input"
    assert start("again").communicate("") == ("<again>", "")
    assert calls(checkout) == ["venv", "pip"]


def test_signals_reach_the_command(start):
    code = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
    process = start("-c", code, JAXLLM_RUN_PYTHON="1")
    assert int(process.stdout.readline()) == process.pid
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM


def test_new_pins_are_installed(start, checkout):
    start().communicate()
    (checkout / "constraints.txt").write_text("jax==1")
    start().communicate()
    assert calls(checkout) == ["venv", "pip", "pip"]


@pytest.mark.parametrize("fault", ["exit 1", "kill -9 $PPID"])
def test_broken_install_starts_afresh(start, checkout, fault):
    broken = start(DURING_INSTALL=fault)
    assert broken.communicate()[0] == ""
    assert broken.returncode != 0
    assert start("ok").communicate()[0] == "<ok>"
    assert calls(checkout) == ["venv", "pip", "venv", "pip"]


def test_second_start_waits_for_the_first(start, checkout):
    os.mkfifo(checkout / "gate")
    first = start("1", DURING_INSTALL="cat gate")
    with open(checkout / "gate", "w"):
        second = start("2")
        assert "Waiting" in second.stderr.readline()
    assert (first.communicate()[0], second.communicate()[0]) == ("<1>", "<2>")
    assert calls(checkout) == ["venv", "pip"]


@pytest.mark.parametrize(
    ("cuda", "capabilities", "platform"),
    [
        (0, "", "cpu"),
        (12080, "9.0", "cuda12"),
        (13000, "9.0\n10.0", "cuda13"),
        (13000, "9.0\n7.0", "cuda12"),
        (13010, "", "cuda13"),
    ],
)
def test_platform_follows_the_driver(monkeypatch, tmp_path, cuda, capabilities, platform):
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setattr(environment, "driver_cuda_version", lambda: cuda)
    monkeypatch.setattr(environment, "output_of", lambda *command: capabilities)
    monkeypatch.delenv("JAX_PLATFORMS")
    assert environment.choose_platform() == platform


def test_old_driver_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(environment, "driver_cuda_version", lambda: 11080)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert environment.choose_platform() == "cpu"
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(environment.SetupError, match=r"CUDA 11.*JAX_PLATFORMS=cpu"):
        environment.choose_platform()


def test_pip_settings_reach_uv(tmp_path):
    variables = environment.uv_variables(
        ":env:.index-url='https://near.example/simple?a=b'\n"
        "global.index-url='https://far.example/simple'\n"
        "global.cert='/etc/company.pem'\n"
        f"install.find-links='\\n{tmp_path}\\n{tmp_path}/absent\\nhttps://wheels.example'\n"
    )
    assert variables["UV_INDEX_URL"] == "https://near.example/simple?a=b"
    assert variables["SSL_CERT_FILE"] == "/etc/company.pem"
    assert variables["UV_FIND_LINKS"] == f"{tmp_path},https://wheels.example"


@pytest.mark.slow
def test_fresh_checkout_runs_and_its_wheel_works_outside_it(checkout, tmp_path):
    def run(*command, env=None):
        env = os.environ | {"JAX_PLATFORMS": "cpu"} | (env or {})
        env.pop("PYTHONPATH", None)
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    assert "generate" in run(checkout / "scripts" / "run", "--help")
    uv = shutil.copy(next(checkout.glob(".uv/uv-*/bin/uv")), tmp_path)
    pip_config = environment.output_of(shutil.which("pip") or "pip", "config", "list")
    settings = environment.uv_variables(pip_config)
    run(uv, "build", "-p", sys.executable, "--out-dir", "dist", checkout, env=settings)
    shutil.rmtree(checkout)

    folder = tmp_path / "elsewhere" / "bin"
    run(uv, "venv", "-p", sys.executable, folder.parent, env=settings)
    wheel = next(tmp_path.glob("dist/*.whl"))
    run(uv, "pip", "install", "-p", folder / "python", wheel, env=settings)
    assert "generate" in run(folder / "jaxllm", "--help")
    code = (
        "import importlib.util, pallas_kernels, jaxllm.server.grpc.server; from jaxllm import LLM\n"
        "print(importlib.util.find_spec('torch'))"
    )
    assert run(folder / "python", "-c", code) == "None\n"
