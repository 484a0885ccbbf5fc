"""Runs `jaxllm` as users do, in a process of its own, or its server around a test's client."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxllm.server.chats import check_options
from jaxllm.server.lifecycle import listening
from jaxllm.server.options import ServerOptions
from jaxllm.v1 import inference_pb2 as pb
from jaxllm.v1 import inference_pb2_grpc
from tests import matching

ROOT = Path(__file__).parents[2]
JAXLLM = [sys.executable, "-m", "jaxllm"]
PATIENCE = 240  # seconds; only a failing test waits this long

# All engines have one shape, so that they share compiled programs.
CONTEXT = 4096
MAX_NUM_SEQS = 4
SMALL = [f"--max-num-seqs={MAX_NUM_SEQS}", "--max-num-batched-tokens=16"]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


@contextmanager
def running(*args, cwd=ROOT, env=None, program=JAXLLM, **streams):
    """Run a command. `env` changes this process's environment, and None removes a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path} | (env or {})
    env = {name: value for name, value in env.items() if value is not None}
    with subprocess.Popen([*program, *map(str, args)], cwd=cwd, env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def connect(address, **options):
    options = {"enable_http_proxy": 0, "max_receive_message_length": -1} | options
    return grpc.insecure_channel(address, [(f"grpc.{k}", v) for k, v in options.items()])


def request(prompt, **sampling):
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt, sampling=sampling)
    if isinstance(prompt, pb.Chat):
        return pb.GenerateRequest(chat=prompt, sampling=sampling)
    return pb.GenerateRequest(token_ids={"ids": prompt}, sampling=sampling)


def scored(prompt, max_tokens, *, adapter="", **sampling):
    """Build a greedy request, with the logprobs that `assert_matches` needs."""
    sampling |= {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 5}
    asked = request(prompt, **sampling)
    asked.adapter = adapter
    return asked


def assert_matches(prompt_ids, response, reference):
    (choice,) = response.choices
    logprobs = [{each.token_id: each for each in (at.token, *at.top)} for at in choice.logprobs]
    answer = SimpleNamespace(token_ids=choice.token_ids, logprobs=logprobs)
    output = SimpleNamespace(prompt_token_ids=prompt_ids, prompt_logprobs=None, outputs=[answer])
    matching.assert_matches(output, reference)


def load(stub, name, source, *, replace=False):
    stub.LoadAdapter(pb.LoadAdapterRequest(name=name, source=str(source), replace=replace))


def unload(stub, name):
    stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name))


def listed(stub):
    return {each.name: each.source for each in stub.ListAdapters(pb.ListAdaptersRequest()).adapters}


def refused(code, call, *args, **kwargs):
    """Check that a call fails with this code, and return its details."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **kwargs)
    assert caught.value.code() == code, caught.value.details()
    return caught.value.details()


class Endpoints:
    """A server's addresses and stubs. `url` is HTTP's, and `address` and `port` are gRPC's."""

    def __init__(self, http_address, grpc_address):
        self.url = f"http://{http_address}"
        self.address = grpc_address
        self.port = int(self.address.rpartition(":")[2])
        self.channel = connect(self.address)
        self.stub = inference_pb2_grpc.InferenceServiceStub(self.channel)
        self.health_stub = health_pb2_grpc.HealthStub(self.channel)

    def health(self, service=""):
        answer = self.health_stub.Check(health_pb2.HealthCheckRequest(service=service))
        return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


@contextmanager
def in_process(client, *, allow_adapter_updates=True, **options):
    """Serve both protocols on free ports, on a thread. With no client, it stays loading."""
    options = ServerOptions(**{"port": 0, "shutdown_timeout": 0} | options)
    with listening(options) as server:
        if client is not None:
            check_options(options, client.frontend)
            server.start(client, allow_adapter_updates=allow_adapter_updates)
        endpoints = Endpoints(server.http.addresses[0], server.grpc.addresses[0])
        endpoints.client, endpoints.service, endpoints.run = client, server.service, server.run
        with endpoints.channel:
            yield endpoints


class Server(Endpoints):
    """A `jaxllm serve` that listens, and may still be loading."""

    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        patterns = (rf"{name} listens on (?:\w+://)?(\S+:\d+)" for name in ("HTTP", "gRPC"))
        super().__init__(*(self.wait_for_log(pattern)[1] for pattern in patterns))

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_for(found)

    def ready(self):
        self.wait_for_log("Ready")
        return self

    def engine(self):
        def children():
            found = psutil.Process(self.process.pid).children()
            return [child for child in found if "jaxllm.launch" in " ".join(child.cmdline())]

        return wait_for(children)[0]


def serving(folder, model, *flags, **how):
    return started(folder, "serve", model, "--port=0", *SMALL, *flags, **how)


@contextmanager
def started(folder, *command, **how):
    log_file = folder / "serve.log"
    with log_file.open("w") as log, running(*command, stdout=log, stderr=log, **how) as process:
        server = Server(process, log_file)
        with server.channel:
            yield server
