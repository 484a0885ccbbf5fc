"""A real `jaxllm serve` on free loopback ports, and clients of both its protocols."""

import asyncio
import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from jaxllm.v1.inference_pb2_grpc import InferenceServiceStub

MODEL_NAME = "model"


@dataclass(frozen=True)
class Server:
    http: aiohttp.ClientSession
    grpc: Any  # an InferenceServiceStub, on an asyncio channel
    process: psutil.Process
    log: Path

    async def metrics(self) -> dict[str, float]:
        """By name, of which only the last set of labels is kept."""
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples}

    def resident_bytes(self) -> int:
        """Returns the resident memory of the server and its engine's process."""
        return sum(each.memory_info().rss for each in (self.process, *self.process.children()))


@asynccontextmanager
async def serving(
    model: Path, flags: Sequence[str], log: Path, environment: Mapping[str, str]
) -> AsyncIterator[Server]:
    """With dummy weights. It yields once the server is ready."""
    command = [sys.executable, "-m", "jaxllm", "serve", str(model), "--load-format=dummy"]
    command += ["--port=0", "--grpc-port=0", f"--served-model-name={MODEL_NAME}", *flags]
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, stdout=file, stderr=file, env={**os.environ, **environment}
        ) as run,
    ):
        try:
            while "Ready" not in (text := log.read_text()):
                if run.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{text}")
                await asyncio.sleep(0.1)
            addresses = dict(re.findall(r"(HTTP|gRPC) listens on (?:\w+://)?(\S+:\d+)", text))
            async with (
                aiohttp.ClientSession(
                    f"http://{addresses['HTTP']}",
                    connector=aiohttp.TCPConnector(limit=0),
                    timeout=aiohttp.ClientTimeout(),
                ) as http,
                grpc.aio.insecure_channel(
                    addresses["gRPC"], [("grpc.enable_http_proxy", 0)]
                ) as link,
            ):
                yield Server(http, InferenceServiceStub(link), psutil.Process(run.pid), log)
        finally:
            run.terminate()
