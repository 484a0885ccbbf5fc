"""`serve` on Ray, as users type it."""

import ipaddress
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from jaxllm import LLM, ConfigError
from tests import matching
from tests.cluster.nodes import OFFLINE, ray_nodes
from tests.server.harness import ROOT, assert_matches, scored, serving, started, wait_for
from tests.server.test_vllm_commands import PROMPT, SHAPE, curled
from tests.tiny_models import reference_model

pytestmark = pytest.mark.slow

NAME = "Llama-4-Maverick-17B-128E-Instruct-FP8"
TWO_HOSTS = (
    f"python -m jaxllm.entrypoints.openai.api_server --model ./{NAME} --served-model-name {NAME} "
    "--enforce-eager --max-model-len 2000 --tensor-parallel 8 --pipeline-parallel-size 2 "
    "--gpu-memory-utilization 0.95 --host 0.0.0.0 --distributed-executor-backend ray --port 8000 "
    "--quantization compressed-tensors "
    """--hf-overrides '{"architectures": ["Llama4ForConditionalGeneration"]}'"""
)


def peers(processes):
    """The addresses that these processes are connected to."""
    connections = [each for process in processes for each in process.net_connections()]
    found = {ipaddress.ip_address(each.raddr.ip) for each in connections if each.raddr}
    return {str(getattr(address, "ipv4_mapped", None) or address) for address in found}


@pytest.mark.parametrize(("inputs", "devices"), [(None, 1), ("dynamic", 8)])
def test_fp8_maverick_runs_on_two_hosts_of_eight_devices(tiny, tmp_path, inputs, devices):
    """An A100 rounds no activations, and then the tokens are one device's. Where they are rounded,
    each device scales its own, so the tokens are those of as many devices in one process."""
    from tests.tiny_fp8 import calm, write_fp8_maverick

    source = tiny("llama4", edit=calm, **SHAPE, num_attention_heads=40, num_local_experts=32)
    folder = write_fp8_maverick(source, tmp_path / "fp8", inputs).folder
    shutil.copytree(folder, tmp_path / NAME)
    with LLM(folder, max_model_len=2000, tensor_parallel_size=devices) as alone:
        [expected] = alone.generate({"prompt_token_ids": PROMPT}, matching.scored(16))

    typed = TWO_HOSTS.replace("0.0.0.0", "127.0.0.1").replace("8000", "0")
    _, *words = shlex.split(typed)
    with ray_nodes((8, {}), (8, {})) as nodes:
        how = {"program": [sys.executable], "cwd": tmp_path}
        with started(tmp_path, *words, env=nodes.env | {"NCCL_DEBUG": "WARN"}, **how) as server:
            assert curled(server.ready(), NAME) == list(expected.outputs[0].token_ids)
            assert len(workers := nodes.workers()) == 2
            assert peers(workers) == {"127.0.0.1"}
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        wait_for(lambda: not nodes.workers())
    assert "16 simulated devices" in server.log and "Traceback" not in server.log
    assert "NCCL_DEBUG" in server.log


def test_with_no_cluster_one_is_started_on_loopback_and_ends_with_a_lost_worker(tiny, tmp_path):
    flags = ["-pp=2", "--distributed-executor-backend=ray", "--enforce-eager"]
    with tempfile.TemporaryDirectory(prefix="ray") as short:
        env = dict.fromkeys(OFFLINE) | {"RAY_TMPDIR": short, "RAY_ADDRESS": None}
        with serving(tmp_path, tiny(), *flags, env=env) as server:
            answer = server.ready().stub.Generate(scored(PROMPT, 8))
            started_here = psutil.Process(server.process.pid).children(recursive=True)
            assert peers(started_here) == {"127.0.0.1"}
            [head] = [each for each in started_here if "dashboard.py" in " ".join(each.cmdline())]
            variables = head.environ()
            assert Path(variables["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
            assert variables["RAY_USAGE_STATS_ENABLED"] == "0"
            [worker] = [each for each in started_here if each.name().startswith("ray::Worker")]
            worker.kill()
            assert server.process.wait(30) != 0
        wait_for(lambda: not any(map(is_alive, started_here)))
    assert "The worker on host 0" in server.log
    assert_matches(PROMPT, answer, reference_model(tiny()))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_host_with_other_source_is_named(tiny, tmp_path, monkeypatch):
    for package in ("jaxllm", "pallas_kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (tmp_path / "jaxllm/edited.py").write_text("EDITED = True\n")
    monkeypatch.chdir(tiny())  # Ray puts the working folder on a worker's path
    with ray_nodes((2, {}), (1, {"PYTHONPATH": str(tmp_path)})) as nodes:
        monkeypatch.setenv("RAY_ADDRESS", nodes.address)
        with pytest.raises(ConfigError, match=r"On host 1 \(.*jaxllm is .*Install the same"):
            LLM(tiny(), tensor_parallel_size=3, distributed_executor_backend="ray")
