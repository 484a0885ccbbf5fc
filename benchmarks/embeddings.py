"""The embed case: one batch of texts of 16 to 512 tokens, through a decoder or an encoder."""

import statistics

import numpy as np

from benchmarks.engines import OfflineEngine
from benchmarks.real_work import Figures
from benchmarks.workloads import shrunk

CASE = "embed"
TEXTS, SHORTEST, LONGEST = 4096, 16, 512


def settings(positions: int, shrink: int) -> dict[str, object]:
    # vLLM never finishes a decoder's text of exactly `max_model_len` that it has cut into chunks.
    return {"runner": "pooling", "max_model_len": min(positions, shrunk(LONGEST, shrink) + 1)}


def measure(engine: OfflineEngine, vocab_size: int, shrink: int) -> Figures:
    rng = np.random.default_rng(1)
    lengths = rng.integers(SHORTEST, LONGEST + 1, shrunk(TEXTS, shrink)).tolist()
    prompts = [rng.integers(0, vocab_size, shrunk(n, shrink)).tolist() for n in lengths]
    _, *seconds = (engine.embed(prompts) for _ in range(4))
    yield "input_tokens_per_s", sum(map(len, prompts)) / statistics.median(seconds)
