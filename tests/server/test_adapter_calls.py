"""Who may load adapters, and what a slow load does to others. No model is run."""

from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import pytest
from grpc import StatusCode

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.server.adapters import MAX_LOADS_AT_ONCE
from jaxllm.server.options import clients_may_update_adapters
from jaxllm.types.errors import RequestError
from jaxllm.v1 import inference_pb2 as pb
from tests.launch.parrot import Parrot, write_adapter
from tests.server.harness import (
    PATIENCE,
    in_process,
    listed,
    load,
    refused,
    request,
    unload,
    wait_for,
)

OURS, VLLMS = "JAXLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class HeldExecutor(Parrot):
    """An executor whose adapter loads, while it is holding, last until the test ends them."""

    def __init__(self, config):
        super().__init__(config, warm_up=False)
        self.holding = False
        self.unfinished = {}

    def load_adapter(self, adapter, slot):
        if self.holding:
            return self.unfinished.setdefault(adapter.name, Future())
        return super().load_adapter(adapter, slot)


@pytest.fixture
def adapter(tmp_path):
    return Path(write_adapter(tmp_path, 7))


@pytest.fixture
def executor(model):
    return HeldExecutor(resolve(EngineOptions(model=model, enable_lora=True)))


@pytest.fixture
def served(model, executor, caplog):
    @contextmanager
    def start(*, enable_lora=True, allow_updates=True):
        frontend = Frontend(resolve(EngineOptions(model=model, enable_lora=enable_lora)))
        with (
            Client.in_thread(frontend, create_executor=lambda *_, **__: executor) as client,
            in_process(client, allow_adapter_updates=allow_updates) as server,
        ):
            yield client, server.stub

    yield start
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("environment", "allowed"),
    [
        ({}, False),
        ({OURS: "1"}, True),
        ({VLLMS: " TRUE "}, True),
        ({VLLMS: "0"}, False),
        ({OURS: "false", VLLMS: "1"}, False),
        ({OURS: "", VLLMS: "1"}, True),
        ({VLLMS: "yes"}, False),
    ],
)
def test_the_environment_grants_permission(monkeypatch, caplog, environment, allowed):
    for name in (OURS, VLLMS):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert clients_may_update_adapters() == allowed
    assert ("counts as off" in caplog.text) == ("yes" in environment.values())


def test_without_permission_only_listing_works(served, adapter):
    with served(allow_updates=False) as (client, stub):
        client.adapters.load("a", str(adapter))
        denials = {
            refused(StatusCode.PERMISSION_DENIED, load, stub, "b", adapter),
            refused(StatusCode.PERMISSION_DENIED, load, stub, "a", adapter / "no", replace=True),
            refused(StatusCode.PERMISSION_DENIED, unload, stub, "a"),
        }
        assert len(denials) == 1 and f"{OURS}=1" in denials.pop()
        assert listed(stub) == {"a": str(adapter)}


def test_without_enable_lora_only_listing_works(served, adapter):
    with served(enable_lora=False) as (_, stub):
        asked = pb.GenerateRequest(text="Hi", adapter="a")
        for call in [(load, stub, "a", adapter), (unload, stub, "a"), (stub.Generate, asked)]:
            assert "--enable-lora" in refused(StatusCode.FAILED_PRECONDITION, *call)
        assert listed(stub) == {}


def test_bad_names_and_sources_are_refused(served, model, adapter):
    with served() as (_, stub):
        for name, source, cause in [
            ("", adapter, "name"),
            ("a" * 5000, adapter, "name"),
            ("a", "", "source"),
            ("a", f"{adapter}\0", "source"),
            ("a", model, "whole model"),
            ("a", adapter / "adapter_config.json", "is a file"),
        ]:
            assert cause in refused(StatusCode.INVALID_ARGUMENT, load, stub, name, source)
        assert "name" in refused(StatusCode.INVALID_ARGUMENT, unload, stub, "")
        assert "'a'" in refused(StatusCode.NOT_FOUND, unload, stub, "a")
        stream = stub.GenerateStream(pb.GenerateRequest(text="Hi", adapter="a"))
        assert stream.code() == StatusCode.NOT_FOUND
        assert listed(stub) == {}


def test_a_name_cannot_forge_a_log_line(served, adapter, caplog):
    caplog.set_level("INFO", "jaxllm")
    with served() as (_, stub):
        load(stub, "a\nERROR", adapter)
        unload(stub, "a\nERROR")
    assert caplog.text.count(r"a\nERROR") == 2 and "\nERROR" not in caplog.text


def start_load(stub, name, adapter):
    return stub.LoadAdapter.future(pb.LoadAdapterRequest(name=name, source=str(adapter)))


def test_slow_loads_hold_up_nothing_and_can_be_cancelled(served, executor, adapter):
    with served() as (_, stub):
        load(stub, "old", adapter)
        executor.holding = True
        # More of them than the event loop's pool can have threads.
        calls = [start_load(stub, str(number), adapter) for number in range(40)]
        wait_for(lambda: len(executor.unfinished) == MAX_LOADS_AT_ONCE)
        answer = stub.Generate(request("Hi", max_tokens=3, ignore_eos=True), timeout=PATIENCE)
        assert answer.usage.completion_tokens == 3
        unload(stub, "old")

        for call in calls:
            assert call.cancel()
        assert listed(stub) == {}
        stub.Generate(request("Hi", max_tokens=20))  # by its end the cancellations have arrived
        executor.holding = False
        (bad, failing), *good = executor.unfinished.items()
        failing.set_exception(RequestError("It is broken."))
        for _, loading in good:
            loading.set_result(None)
        load(stub, bad, adapter)  # it waits behind whatever was not dropped
        wait_for(lambda: len(listed(stub)) >= MAX_LOADS_AT_ONCE)
        assert listed(stub).keys() == executor.unfinished.keys()
