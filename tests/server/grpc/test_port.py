"""Whether and where gRPC listens."""

import logging
import socket

import pytest

from jaxllm.cli import build_parser, serve
from jaxllm.progress import log
from jaxllm.server.lifecycle import listening
from jaxllm.types.errors import ConfigError
from tests.cli.test_serve import free_ports
from tests.server.calls import get
from tests.server.harness import Endpoints


def read(*flags):
    return serve.read_options(build_parser().parse_args(["serve", *map(str, flags)]))[1]


@pytest.fixture
def port():
    return next(free_ports(1))


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.mark.parametrize("flags", [[], ["--grpc"]])
def test_a_busy_default_port_moves_grpc_and_does_not_stop_http(port, logged, flags):
    options = read("--port", port, *flags)
    with socket.create_server(("127.0.0.1", options.grpc_port)), listening(options) as server:
        both = Endpoints(server.http.addresses[0], server.grpc.addresses[0])
        with both.channel:
            assert (get(both, "/health").status, both.health()) == (503, "NOT_SERVING")
    assert f"{options.grpc_port}, is busy" in logged.text
    assert f"gRPC listens on {both.address}" in logged.text


def test_a_busy_port_that_was_named_is_refused_even_if_it_is_the_default(port):
    default = read("--port", port).grpc_port
    with (
        socket.create_server(("127.0.0.1", default)),
        pytest.raises(ConfigError, match="--grpc-port"),
        listening(read("--port", port, "--grpc-port", default)),
    ):
        pass


def test_no_grpc_leaves_its_port_closed(port, logged):
    options = read("--port", port, "--no-grpc")
    with listening(options) as server:
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", options.grpc_port))
    assert server.grpc is None and "gRPC" not in logged.text


def test_vllms_grpc_flag_is_told_that_the_protocol_differs(logged):
    assert read("--grpc").grpc
    assert "vLLM's .proto" in logged.text
