"""How `jaxllm serve` starts and ends."""

import signal
import socket
import subprocess

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from jaxllm.server.network.address import free_addresses
from jaxllm.types.errors import ConfigError
from jaxllm.v1 import inference_pb2 as pb
from tests.server.harness import PATIENCE, request, running, serving

ENDLESS = request("Go on", ignore_eos=True)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def refusal(*args):
    with running("serve", *args, stderr=subprocess.PIPE, text=True) as process:
        message = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and "Traceback" not in message
    return message


@pytest.mark.slow
def test_while_loading_the_port_is_held_and_ctrl_c_ends_the_server(model, tmp_path):
    with serving(tmp_path, model) as server:
        engine = server.engine()
        engine.suspend()
        assert server.health() == server.health("jaxllm.v1.InferenceService") == "NOT_SERVING"
        assert server.stub.GenerateStream(ENDLESS).code() == StatusCode.UNAVAILABLE

        # The port is refused first: this model does not even exist.
        message = refusal(tmp_path / "absent", "--port=0", "--grpc-port", server.port)
        assert server.address in message and "--grpc-port" in message
        assert message.count("\n") == 2 and "HTTP listens" in message
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", server.port), reuse_port=True)

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 130
    assert not engine.is_running() and "Traceback" not in server.log


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_the_server_listens_on_an_ipv6_host(model, tmp_path):
    with serving(tmp_path, model, "--host", "::1") as server:
        assert server.address == f"[::1]:{server.port}"
        assert server.health() in ("NOT_SERVING", "SERVING")


def test_sigterm_ends_the_server_while_loading(model, tmp_path):
    with serving(tmp_path, model) as server:
        engine = server.engine()
        engine.suspend()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not engine.is_running() and "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_ends_the_server_though_the_engine_is_stuck(model, tmp_path):
    with serving(tmp_path, model, "--skip-tokenizer-init", "--shutdown-timeout=1") as server:
        info = server.ready().stub.GetModelInfo(pb.GetModelInfoRequest())
        assert not info.has_tokenizer and not info.has_chat_template
        assert server.stub.GenerateStream(ENDLESS).code() == StatusCode.INVALID_ARGUMENT
        stream = server.stub.GenerateStream(request([7, 8], ignore_eos=True))
        assert len(next(stream).delta.token_ids) == 1
        engine = server.engine()
        engine.suspend()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert final_code(stream) == StatusCode.UNAVAILABLE
    assert not engine.is_running() and "Traceback" not in server.log


def test_a_dead_engine_fails_streams_health_and_the_process(model, tmp_path):
    with serving(tmp_path, model) as server:
        watch = server.ready().health_stub.Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING
        streams = [server.stub.GenerateStream(ENDLESS) for _ in range(3)]
        for stream in streams:
            next(stream)
        server.engine().kill()
        for stream in streams:
            assert final_code(stream) == StatusCode.UNAVAILABLE
            assert "SIGKILL" in stream.details()
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        watch.cancel()
        assert server.stub.GenerateStream(ENDLESS).code() == StatusCode.UNAVAILABLE
        assert server.process.wait(PATIENCE) == 1
    assert "SIGKILL" in server.log.splitlines()[-1] and "Traceback" not in server.log


def final_code(stream):
    with pytest.raises(grpc.RpcError):
        list(stream)
    return stream.code()


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    assert "config.json" in refusal(tmp_path, "--port", 0).splitlines()[-1]


def test_a_port_that_is_busy_on_any_address_of_a_name_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(ConfigError, match=f"127.0.0.1:{port}.*in use.*--flag"):
            free_addresses("localhost", port, "--flag")
    assert "127.0.0.1" in free_addresses("localhost", port, "--flag")
