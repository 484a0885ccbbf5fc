"""Streams text over gRPC and HTTP: throughput beside the engine's own, and waits at three rates."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import numpy as np

from benchmarks.server import MODEL_NAME, Server, serving
from benchmarks.table import read
from benchmarks.tokenizer import write_tokenizer
from benchmarks.workloads import SETTINGS, WORKLOADS, Workload
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve
from jaxllm.v1 import inference_pb2 as pb

LOADS = (0.25, 0.5, 0.8)  # the rates of requests, as shares of that at full throughput
ARRIVAL_SECONDS = 30  # at a low rate, only the requests that come within about so long are sent

# Yields the text of each chunk, and last of all the number of tokens.
type Protocol = Callable[[Server, list[int], int], AsyncIterator[str | int]]


async def over_grpc(server: Server, prompt: list[int], tokens: int) -> AsyncIterator[str | int]:
    sampling = pb.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt), sampling=sampling)
    async for chunk in server.grpc.GenerateStream(request):
        yield chunk.delta.text
    yield chunk.usage.completion_tokens


async def over_http(server: Server, prompt: list[int], tokens: int) -> AsyncIterator[str | int]:
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with server.http.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                choices = chunk["choices"]
                yield choices[0]["text"] if choices else chunk["usage"]["completion_tokens"]


async def run(
    server: Server, protocol: Protocol, work: Workload, vocab_size: int, rate: float = np.inf
) -> list[list[float]]:
    """For each request, the times at which it was sent and at which its chunks came."""
    rng = np.random.default_rng(1)
    prompts = [rng.integers(0, vocab_size, length).tolist() for length in work.inputs]
    delays = rng.exponential(1 / rate, len(prompts)).cumsum()

    async def one(prompt: list[int], tokens: int, delay: float) -> list[float]:
        await asyncio.sleep(delay)
        times = [time.perf_counter()]
        async for piece in protocol(server, prompt, tokens):
            if isinstance(piece, str):
                times.append(time.perf_counter())
        if piece != tokens:
            raise RuntimeError("jaxllm did not return the tokens that were asked for")
        return times

    return await asyncio.gather(*map(one, prompts, work.outputs, delays))


async def measure(model: Path, settings: dict[str, object], root: Path, own_rate: float) -> None:
    work = WORKLOADS["throughput"]
    vocab_size = resolve(EngineOptions(model=str(model), load_format="dummy")).model.vocab_size
    if not (model / "tokenizer.json").is_file():
        settings = settings | {"tokenizer": str(write_tokenizer(root / "tokenizer", vocab_size))}
    (root / "flags.yaml").write_text(json.dumps(settings))
    async with serving(model, [f"--config={root / 'flags.yaml'}"], root / "log", {}) as server:
        print("| Protocol | Output tokens/s | Of the engine's own |\n| --- | --: | --: |")
        for name, protocol in {"gRPC": over_grpc, "HTTP": over_http}.items():
            await run(server, protocol, work.answering(8), vocab_size)
            each = await run(server, protocol, work, vocab_size)
            rate = sum(work.outputs) / (max(map(max, each)) - min(map(min, each)))
            print(f"| {name} | {rate:,.0f} | {rate / own_rate:.2f}x |", flush=True)
        print(
            "\n| HTTP requests/s | First token, ms: median | p99 | Between tokens: median | p99 |"
        )
        print("| --: " * 5 + "|")
        for load in LOADS:
            rate = load * own_rate / float(np.mean(work.outputs))
            count = max(8, round(rate * ARRIVAL_SECONDS))
            some = Workload(work.inputs[:count], work.outputs[:count])
            waits = [
                np.diff(times) for times in await run(server, over_http, some, vocab_size, rate)
            ]
            kinds = ([each[0] for each in waits], np.concatenate([each[1:] for each in waits]))
            cells = [1e3 * np.percentile(kind, rank) for kind in kinds for rank in (50, 99)]
            print("| " + " | ".join(f"{cell:,.1f}" for cell in (rate, *cells)) + " |", flush=True)


def rate_in_one_process(model: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "benchmarks", str(model), "throughput", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    own = (each for each in read(run.stderr.splitlines()) if each["engine"] == "jaxllm")
    return next(each["output_tokens_per_s"] for each in own if each["case"] == "throughput")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--engine", default="{}", help="more arguments of the engine, as JSON")
    args = parser.parse_args()
    own_rate = rate_in_one_process(args.model, "--engine", args.engine)
    print(f"In one process, with no text: {own_rate:,.0f} output tokens/s.")
    print(f"The server and its client share {os.cpu_count()} cores.\n", flush=True)
    with tempfile.TemporaryDirectory() as root:
        asyncio.run(measure(args.model, SETTINGS | json.loads(args.engine), Path(root), own_rate))


if __name__ == "__main__":
    main()
