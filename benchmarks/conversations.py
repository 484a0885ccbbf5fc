"""Conversations that take turns in a KV cache too small for them, with offload and without."""

from typing import Any

from benchmarks.real_work import Client, Figures
from benchmarks.workloads import shrunk

CASES = ("recompute", "offload")  # each has an engine of its own
COUNT, HISTORY, QUESTION, ANSWER, TURNS = 16, 24_000, 200, 64, 3
PAGE = 16


def longest(shrink: int) -> int:
    turn = shrunk(QUESTION, shrink) + shrunk(ANSWER, shrink)
    return shrunk(HISTORY, shrink) + (1 + TURNS) * turn


def settings(case: str, token_bytes: int, shrink: int) -> dict[str, Any]:
    """Returns the arguments for a cache that holds a third of them, and host memory for all."""
    cache = {
        "enable_prefix_caching": True,
        "max_model_len": longest(shrink) + 1,
        "block_size": PAGE,
        "num_gpu_blocks_override": COUNT * shrunk(HISTORY, shrink) // 3 // PAGE,
    }
    size = 1.05 * COUNT * longest(shrink) * token_bytes / 2**30
    return cache | ({"kv_offloading_size": size} if case == "offload" else {})


def take_turns(client: Client) -> Figures:
    """Each round asks all at once. The first computes the histories, and is not counted."""
    histories, turns = client.prompts(COUNT, HISTORY), []
    for _ in range(1 + TURNS):
        prompts = [history + client.prompt(QUESTION) for history in histories]
        turns.append(client.generate(prompts, ANSWER))
        histories = [asked + said for asked, said in zip(prompts, turns[-1].answers, strict=True)]
    yield "seconds", sum(turn.seconds for turn in turns[1:]) / TURNS
    yield "cached_tokens", sum(sum(turn.cached) for turn in turns[1:]) / (TURNS * COUNT)
