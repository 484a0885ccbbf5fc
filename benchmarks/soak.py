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
from benchmarks.pooling_traffic import PoolingTraffic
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
# By task: what makes the model do it, and the flags that it then takes.
POOLERS = {
    "embed": ({}, ["--convert=embed", *FLAGS[:3]]),
    "classify": (
        {"model_type": "bert", "num_labels": 1},
        ["--convert=classify", "--max-num-seqs=4", f"--max-num-batched-tokens={MAX_MODEL_LEN}"],
    ),
}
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


async def soak(root: Path, requests: int, seed: int, task: str = "generate") -> Report:
    changes, flags = POOLERS.get(task, ({}, FLAGS))
    (root / "config.json").write_text(json.dumps(CONFIG | changes))
    write_tokenizer(root, VOCAB_SIZE)
    model = resolve(EngineOptions(model=str(root), load_format="dummy")).model
    numbers = () if task in POOLERS else (1, 2, 3, 4)
    adapters = [Path(write_adapter(root, number, model).lora_path) for number in numbers]
    environment = {
        "JAXLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        # Empty, so that the start shows what compiling looks like.
        "JAXLLM_CACHE_DIR": str(root / "cache"),
        "JAX_LOG_COMPILES": "1",
    }
    async with serving(root, flags, root / "log", environment) as server:
        traffic, outcomes, resident = Traffic(server, adapters), Counter[str](), []
        for name, folder in zip(ADAPTER_NAMES, adapters, strict=False):
            await traffic.load(name, folder)
        sender = PoolingTraffic(server, embeds=task == "embed") if task in POOLERS else traffic

        async def client(numbers: Iterator[int]) -> None:
            for number in numbers:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    outcome = await sender.send(Random(f"{seed} {number}"))
                outcomes[outcome] += 1

        for first in range(ROUNDS):
            left = iter(range(first, requests, ROUNDS))
            await asyncio.gather(*(client(left) for _ in range(CLIENTS)))
            # Chance may give a short run no preemption.
            if sender is traffic and not (await _once_idle(server))[PREEMPTIONS]:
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
    parser.add_argument("--task", choices=["generate", *POOLERS], default="generate")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        report = asyncio.run(soak(Path(root), args.requests, args.seed, args.task))
    print(", ".join(f"{count:,} {name}" for name, count in report.outcomes.most_common()))
    print(f"Preemptions: {report.preemptions:,}. Every page returned after each round.")
    print("Resident MiB after each round:", *(size >> 20 for size in report.resident_bytes))
    sys.exit("\n".join(report.faults) or None)


if __name__ == "__main__":
    main()
