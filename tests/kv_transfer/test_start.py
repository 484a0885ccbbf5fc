"""A side channel that cannot work is refused before any weight is loaded."""

import socket
from contextlib import suppress
from dataclasses import replace

import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.kv_transfer.executor import ConnectedExecutor
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.types.errors import ConfigError
from tests.kv_transfer.engines import connector

HOST, PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"


@pytest.fixture
def refusal(tiny, monkeypatch):
    def start(variables, peers=(), replica=0):
        for name, value in ({PORT: "0"} | variables).items():
            monkeypatch.setenv(name, value)
        options = EngineOptions(model=str(tiny()), kv_transfer_config=connector("kv_both", peers))
        with pytest.raises(ConfigError) as caught:
            ConnectedExecutor(
                replace(resolve(options), replica=replica),
                lambda: pytest.fail("it has begun to load"),
            )
        return str(caught.value)

    return start


@pytest.mark.parametrize("replica", [0, 3])
def test_a_replicas_port_that_is_taken_is_named(refusal, replica):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal({PORT: str(port - replica)}, replica=replica)
    assert f"cannot listen at 127.0.0.1:{port}" in message and PORT in message


@pytest.mark.parametrize("port", ["http", "-1", "65536"])
def test_what_is_no_port_is_refused(refusal, port):
    assert "a port from 0 to 65535" in refusal({PORT: port})


def test_a_replicas_port_must_not_pass_the_last(refusal):
    assert "a port from 0 to 65532" in refusal({PORT: "65533"}, replica=3)


def two_free_ports():
    """Return the first of two consecutive ones."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError, OverflowError):
            socket.create_server(("127.0.0.1", (port := first.getsockname()[1]) + 1)).close()
            return port


@pytest.mark.slow
def test_replicas_in_child_processes_listen_on_consecutive_ports(tiny, monkeypatch):
    monkeypatch.setenv(PORT, str(first := two_free_ports()))
    options = EngineOptions(
        model=str(tiny()), kv_transfer_config=connector("kv_producer"), data_parallel_size=2
    )
    with Client.in_child_process(options, warm_up=False) as client:
        assert [address.port for address in client.side_channels] == [first, first + 1]


def test_listening_on_every_interface_is_refused(refusal):
    assert "names no one network" in refusal({HOST: "0.0.0.0"})


def test_peers_on_other_hosts_are_refused_on_loopback(refusal):
    assert "this engine is on loopback" in refusal({}, ["192.0.2.0/24"])


def test_another_network_needs_a_secret(refusal, monkeypatch):
    monkeypatch.delenv("JAXLLM_CLUSTER_SECRET", raising=False)
    monkeypatch.setattr("jaxllm.kv_transfer.executor._own_ip", lambda _: (0, "192.0.2.1"))
    monkeypatch.setattr("jaxllm.kv_transfer.executor._listen", lambda *_: pytest.fail("it listens"))
    assert "JAXLLM_CLUSTER_SECRET" in refusal({})
