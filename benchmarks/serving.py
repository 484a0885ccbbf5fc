"""Streams text in each protocol: throughput beside the engine's own, and waits at three rates."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.protocols import PROTOCOLS, Protocol, Usage, completions
from benchmarks.server import Server, serving
from benchmarks.table import read
from benchmarks.tokenizer import write_tokenizer
from benchmarks.workloads import SETTINGS, WORKLOADS, Workload
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve

ARRIVALS = "arrivals"
PARTS = [*PROTOCOLS, ARRIVALS]
LOADS = (0.25, 0.5, 0.8)  # the rates of requests, as shares of that at full throughput
ARRIVAL_SECONDS = 30  # at a low rate, only the requests that come within about so long are sent


@asynccontextmanager
async def started(model: Path, settings: dict[str, Any], vocab_size: int) -> AsyncIterator[Server]:
    """Serves with the made-up tokenizer, in which a chat can be given an exact length."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        settings = settings | {"tokenizer": str(write_tokenizer(root / "tokenizer", vocab_size))}
        (flags := root / "flags.yaml").write_text(json.dumps(settings))
        async with serving(model, [f"--config={flags}"], root / "log", {}) as server:
            yield server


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
        if piece != (wanted := Usage(len(prompt), tokens)):
            raise RuntimeError(f"The stream ended with {piece!r}, and not with {wanted}")
        return times

    return await asyncio.gather(*map(one, prompts, work.outputs, delays))


async def throughput(server: Server, protocol: str, vocab_size: int) -> dict[str, float]:
    """Streams the `throughput` case. The server's CPU time leaves out its engine's process."""

    def clocks() -> np.ndarray:
        used = server.process.cpu_times()
        return np.array([time.perf_counter(), used.user + used.system, time.process_time()])

    work, stream = WORKLOADS["throughput"], PROTOCOLS[protocol]
    await run(server, stream, Workload(work.inputs[:4], [4] * len(work.inputs[:4])), vocab_size)
    before = clocks()
    times = await run(server, stream, work, vocab_size)
    wall, in_server, in_client = ((clocks() - before) / sum(work.outputs)).tolist()
    return {
        "output_tokens_per_s": 1 / wall,
        "server_us_per_token": 1e6 * in_server,
        "client_us_per_token": 1e6 * in_client,
        "tokens_per_chunk": sum(work.outputs) / sum(len(each) - 1 for each in times),
    }


async def print_throughputs(
    server: Server, protocols: list[str], vocab_size: int, own_rate: float
) -> None:
    columns = "Output tokens/s | Of the engine's own | CPU, us a token: server | client"
    print(f"| Protocol | {columns} | Tokens a chunk |\n| --- {'| --: ' * 5}|")
    for protocol in protocols:
        rate, *others = (await throughput(server, protocol, vocab_size)).values()
        cells = [protocol, f"{rate:,.0f}", f"{rate / own_rate:.3f}x"]
        print(f"| {' | '.join([*cells, *(f'{each:.1f}' for each in others)])} |", flush=True)


async def print_waits(server: Server, vocab_size: int, own_rate: float) -> None:
    work = WORKLOADS["throughput"]
    print("\n| HTTP requests/s | First token, ms: median | p99 | Between tokens: median | p99 |")
    print("| --: " * 5 + "|")
    for load in LOADS:
        rate = load * own_rate / float(np.mean(work.outputs))
        count = max(8, round(rate * ARRIVAL_SECONDS))
        some = Workload(work.inputs[:count], work.outputs[:count])
        waits = [np.diff(times) for times in await run(server, completions, some, vocab_size, rate)]
        kinds = ([each[0] for each in waits], np.concatenate([each[1:] for each in waits]))
        cells = [1e3 * np.percentile(kind, rank) for kind in kinds for rank in (50, 99)]
        print("| " + " | ".join(f"{cell:,.1f}" for cell in (rate, *cells)) + " |", flush=True)


async def measure(model: Path, settings: dict[str, Any], parts: list[str], own_rate: float) -> None:
    vocab_size = resolve(EngineOptions(model=str(model), load_format="dummy")).model.vocab_size
    async with started(model, settings, vocab_size) as server:
        if protocols := [part for part in parts if part in PROTOCOLS]:
            await print_throughputs(server, protocols, vocab_size, own_rate)
        if ARRIVALS in parts:
            await print_waits(server, vocab_size, own_rate)


def rate_in_one_process(model: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "benchmarks", str(model), "throughput", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    own = (each for each in read(run.stderr.splitlines()) if each["engine"] == "jaxllm")
    return next(each["output_tokens_per_s"] for each in own if each["case"] == "throughput")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with a config.json")
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)} (all)")
    add("--engine", default="{}", help="more arguments of the engine, as JSON")
    add("--own-rate", type=float, help="the `throughput` case's tokens/s, if it has been measured")
    args = parser.parse_intermixed_args()
    for part in set(args.parts) - set(PARTS):
        parser.error(f"unknown part {part!r}; choose from {', '.join(PARTS)}")
    own_rate = args.own_rate or rate_in_one_process(args.model, "--engine", args.engine)
    print(f"In one process, with no text: {own_rate:,.0f} output tokens/s.")
    print(f"The server and its client share {os.cpu_count()} cores.\n", flush=True)
    settings = SETTINGS | json.loads(args.engine)
    asyncio.run(measure(args.model, settings, args.parts or PARTS, own_rate))


if __name__ == "__main__":
    main()
