"""Sends mixed requests to a real server of a tiny model, which has too few pages and slots.

It fails unless every request ends as it should, every page returns, memory stays flat and nothing
compiles after the start.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.adapters import write_adapter
from benchmarks.server import Server, serving
from benchmarks.tokenizer import write_tokenizer
from benchmarks.traffic import ADAPTER_NAMES, MAX_MODEL_LEN, VOCAB_SIZE, Traffic
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve

CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_MODEL_LEN,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
FLAGS = ["--max-num-seqs=4", "--max-num-batched-tokens=16", "--num-gpu-blocks-override=9"]
FLAGS += ["--enable-lora", "--max-loras=2"]
CLIENTS, ROUNDS = 16, 10
WARM_ROUNDS = 3  # in which pools and caches fill
MAX_GROWTH_BYTES = 16 << 20  # in the rounds after those
PATIENCE_SECONDS = 120
COMPILED = "Finished XLA compilation"  # as JAX logs it
PREEMPTIONS = "vllm:num_preemptions_total"
HELD = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


@dataclass(frozen=True)
class Report:
    outcomes: Counter[str]
    preemptions: int
    resident_bytes: list[int]  # after each round
    faults: list[str]


async def soak(root: Path, requests: int, seed: int) -> Report:
    (root / "config.json").write_text(json.dumps(CONFIG))
    write_tokenizer(root, VOCAB_SIZE)
    model = resolve(EngineOptions(model=str(root), load_format="dummy")).model
    adapters = [Path(write_adapter(root, number, model).lora_path) for number in (1, 2, 3, 4)]
    environment = {
        "JAXLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        # Empty, so that the start shows what compiling looks like.
        "JAXLLM_CACHE_DIR": str(root / "cache"),
        "JAX_LOG_COMPILES": "1",
    }
    async with serving(root, FLAGS, root / "log", environment) as server:
        traffic, outcomes, resident = Traffic(server, adapters), Counter[str](), []
        for name, folder in zip(ADAPTER_NAMES, adapters, strict=False):
            await traffic.load(name, folder)

        async def client(numbers: Iterator[int]) -> None:
            for number in numbers:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    outcome = await traffic.send(Random(f"{seed} {number}"))
                outcomes[outcome] += 1

        for first in range(ROUNDS):
            numbers = iter(range(first, requests, ROUNDS))
            await asyncio.gather(*(client(numbers) for _ in range(CLIENTS)))
            if not (await _once_idle(server))[PREEMPTIONS]:  # chance may give a short run none
                await traffic.overfill()
            metrics = await _once_idle(server)
            resident.append(server.resident_bytes())
        start, _, serving_log = server.log.read_text().partition("Ready")
    checks = {
        "Memory grew.": resident[-1] - resident[WARM_ROUNDS - 1] > MAX_GROWTH_BYTES,
        "JAX's log no longer shows compiling.": COMPILED not in start,
        "A program compiled while serving.": COMPILED in serving_log,
        f"The log has an error:\n{serving_log[-3000:]}": "Traceback" in serving_log,
    }
    faults = [fault for fault, found in checks.items() if found]
    return Report(outcomes, int(metrics[PREEMPTIONS]), resident, faults)


async def _once_idle(server: Server) -> dict[str, float]:
    """An abort may still be on its way. A leak would make this time out."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while any(map((metrics := await server.metrics()).__getitem__, HELD)):
            await asyncio.sleep(0.05)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        report = asyncio.run(soak(Path(root), args.requests, args.seed))
    print(", ".join(f"{count:,} {name}" for name, count in report.outcomes.most_common()))
    print(f"Preemptions: {report.preemptions:,}. Every page returned after each round.")
    print("Resident MiB after each round:", *(size >> 20 for size in report.resident_bytes))
    sys.exit("\n".join(report.faults) or None)


if __name__ == "__main__":
    main()
