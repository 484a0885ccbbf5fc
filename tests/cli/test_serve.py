"""Flags and variables that show only in a running server."""

import json
import socket
import sys
import urllib.request
from contextlib import ExitStack
from subprocess import PIPE

import pytest

from jaxllm.server.options import GRPC_PORT, HTTP_PORT
from jaxllm.v1 import inference_pb2 as pb
from tests.server import reciter
from tests.server.calls import GrpcCall, HttpCall
from tests.server.harness import PATIENCE, in_process, running, serving, started

API_SERVER = [sys.executable, "-m", "jaxllm.entrypoints.openai.api_server"]


def free_ports(count):
    """HTTP ports whose default gRPC ports are free too, and outside the range that 0 picks from."""
    for port in range(20_000, 23_000):
        with ExitStack() as stack:
            try:
                for each in (port, port + GRPC_PORT - HTTP_PORT):
                    stack.enter_context(socket.create_server(("127.0.0.1", each)))
            except OSError:
                continue
        yield port
        if not (count := count - 1):
            return


def test_vllms_module_path_is_serve():
    with running("--model", "m", "--nnodes", "2", program=API_SERVER, stderr=PIPE) as process:
        assert b"cannot be shared equally" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1


def test_usage_and_request_ids_can_be_forced(tmp_path):
    def stream(server, headers):
        body = json.dumps({"prompt": "Hi", "max_tokens": 3, "stream": True}).encode()
        headers |= {"Content-Type": "application/json"}
        asked = urllib.request.Request(f"{server.url}/v1/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked) as response:
            chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
            return response.headers["X-Request-Id"], [chunk.get("usage") for chunk in chunks]

    forced = {"enable_force_include_usage": True, "enable_request_id_headers": True}
    with reciter.reciting(reciter.write_model(tmp_path)) as client:
        with in_process(client) as server:
            request_id, usages = stream(server, {"X-Request-Id": "mine"})
            assert request_id is None and not any(usages)
        with in_process(client, **forced) as server:
            request_id, usages = stream(server, {"X-Request-Id": "mine"})
            assert request_id == "mine" and all(usages) and usages[-1]["completion_tokens"] == 3
            assert stream(server, {})[0] != stream(server, {})[0]


@pytest.mark.slow
def test_two_servers_that_differ_only_in_port_both_serve_and_log_no_key(tmp_path):
    model = reciter.write_model(tmp_path)
    (tmp_path / "serve.yaml").write_text(f"model: {model}\nenable-log-requests: true", "utf-16")
    env = {"VLLM_API_KEY": "sk-hush", "VLLM_LOGGING_LEVEL": "debug", "VLLM_OTHER": "sk-hush"}
    with ExitStack() as stack:
        servers = {}
        for port in list(free_ports(2)):
            (folder := tmp_path / str(port)).mkdir()
            command = ("serve", "--config", tmp_path / "serve.yaml", "--port", port)
            servers[port] = stack.enter_context(
                started(folder, *command, program=reciter.PROGRAM, env=env)
            )
        for port, server in servers.items():
            assert server.ready().url.endswith(f":{port}") and server.port == port + 42051
            for call in (HttpCall, GrpcCall):
                assert call(server, key="sk-hush", max_tokens=3).outcome() == (200, "abc")
                assert call(server, key="sk-hush-wrong").outcome().status == 401
            assert "hush" not in server.log and server.log.count("not used: VLLM_OTHER.") == 1


@pytest.mark.slow
def test_the_length_that_the_engine_chose_is_advertised_and_enforced(model, tmp_path):
    flags = ("--max-model-len=auto", "--num-gpu-blocks-override=3", "--enforce-eager")
    with serving(tmp_path, model, *flags) as server:
        info = server.ready().stub.GetModelInfo(pb.GetModelInfoRequest())
        assert info.max_model_len == 48
        for call in (HttpCall, GrpcCall):
            assert call(server, [5] * 47, max_tokens=1).outcome().status == 200
            status, message = call(server, [5] * 48, max_tokens=1).outcome()
            assert status == 400 and "48" in message
