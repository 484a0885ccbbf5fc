"""A server with several replicas: its metrics, its watchdogs, and real child processes."""

import re

import psutil
import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.server import service
from jaxllm.server.monitoring import status_line
from tests.matching import random_prompt
from tests.server import harness
from tests.server.calls import GrpcCall, HttpCall, health, metric
from tests.server.harness import PATIENCE, in_process, wait_for
from tests.server.reciter import MAX_NUM_SEQS, Reciter
from tests.server.test_operations import ENDLESS, assert_all_end_with, is_gone, serving


@pytest.fixture
def client(reciter_model, monkeypatch):
    monkeypatch.setattr(service, "TICK_SECONDS", 0.02)
    reciters = [Reciter(), Reciter()]
    options = EngineOptions(model=str(reciter_model), load_format="dummy", data_parallel_size=2)
    with Client.in_thread(
        Frontend(resolve(options)), create_executor=lambda config, **_: reciters[config.replica]
    ) as client:
        client.reciters = reciters
        yield client


def by_engine(server, name, **labels):
    return [metric(server, f"vllm:{name}", engine=engine, **labels) for engine in "01"]


def test_each_replica_has_its_own_series(client):
    with in_process(client) as server:
        for prompt, max_tokens in [("p" * 39, 3), ("q" * 19, 5), ("q" * 19, 2)]:
            assert HttpCall(server, prompt, max_tokens=max_tokens).outcome()[0] == 200
        expected = {
            "prompt_tokens_total": [40, 40],
            "prefix_cache_hits_total": [0, 16],
            "generation_tokens_total": [3, 7],
            "e2e_request_latency_seconds_count": [1, 2],
            "iteration_tokens_total_count": [3, 7],
            "cache_config_info": [1, 1],
        }
        assert {name: by_engine(server, name) for name in expected} == expected
        assert by_engine(server, "request_success_total", finished_reason="length") == [1, 2]
        text = server.run(server.service.metrics_text()).decode()
    names = re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)
    assert len(names) == len(set(names)), "Prometheus refuses a second TYPE line for a name"


def test_the_queue_and_the_log_count_all_replicas(client, monkeypatch):
    lines = []
    monkeypatch.setattr(status_line, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(status_line.log, "info", lambda text, *values: lines.append(text % values))
    with in_process(client, max_queued_requests=1) as server:
        calls = [GrpcCall(server, max_tokens=ENDLESS).begun() for _ in range(2 * MAX_NUM_SEQS)]
        assert by_engine(server, "num_requests_running") == [MAX_NUM_SEQS] * 2
        assert server.service._parts.admissions.num_places == 2 * MAX_NUM_SEQS + 1
        wait_for(lambda: any(re.match("Replica 1: Prompts.*running: 4", line) for line in lines))
        calls[1].drop()
        wait_for(lambda: by_engine(server, "num_requests_running") == [4, 3])
        assert by_engine(server, "request_success_total", finished_reason="abort") == [0, 1]


@pytest.mark.parametrize("others_phase", [None, "Compiling"])
def test_a_stuck_replica_is_noticed_while_another_steps_or_compiles(client, others_phase):
    client._replicas.hosts[0].phase = others_phase
    with in_process(client, step_timeout=0.5) as server:
        calls = [call(server, max_tokens=ENDLESS).begun() for call in (GrpcCall, HttpCall)]
        with client.reciters[1].held():
            assert_all_end_with("Replica 1: The engine is stuck", calls)
            assert not health(server)


@pytest.mark.slow
def test_a_replica_that_is_stopped_ends_every_process(reciter_model, tmp_path):
    with serving(tmp_path, reciter_model, "-dp=2", "--step-timeout=2") as server:
        calls = [call(server, max_tokens=ENDLESS).begun() for call in (GrpcCall, HttpCall)]
        server.engine().suspend()
        assert_all_end_with("The engine is stuck", calls)
    assert server.process.returncode == 1
    assert re.search(r"Replica \d: The engine is stuck", server.log.splitlines()[-1])


@pytest.mark.slow
def test_two_children_of_two_devices_match_transformers_and_peft(tiny, tmp_path):
    from tests.tiny_adapters import reference_with_adapter, write_adapter
    from tests.tiny_models import reference_model

    lora = write_adapter(tmp_path / "lora", tiny(), seed=1)
    flags = ["-dp=2", "-tp=2", "--max-model-len=64", "--enforce-eager", "--enable-lora"]
    with harness.serving(tmp_path, tiny(), *flags, f"--lora-modules=x={lora}") as server:
        children = psutil.Process(server.ready().process.pid).children()
        for name, reference in [
            ("", reference_model(tiny())),
            ("x", reference_with_adapter(tiny(), lora)),
        ]:
            for seed in range(2):  # idle replicas take turns
                ids = random_prompt(20, seed)["prompt_token_ids"]
                response = server.stub.Generate(harness.scored(ids, 4, adapter=name))
                harness.assert_matches(ids, response, reference)
        asked = harness.request("Hi", n=2, max_tokens=20, structured_outputs={"regex": "[a-c]{3}"})
        for choice in server.stub.Generate(asked).choices:
            assert re.fullmatch("[a-c]{3}", choice.text)
        assert by_engine(server, "e2e_request_latency_seconds_count") == [3, 3]
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert len(children) == 2 and all(map(is_gone, children))
    assert "Replica 1: Loading weights" in server.log
