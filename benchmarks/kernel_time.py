"""Times a kernel on a GPU."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxllm.runtime.compile.xla import xla_options

SECONDS = 0.2  # three times for each figure: long enough to reach the GPU's power limit


def seconds_for_each(function: Callable[..., Any], shared: Any, cases: list[Any]) -> float:
    """Returns the time for one case. `function` runs them all, which hides the host's time."""
    run = jax.jit(function, compiler_options=xla_options(on_gpu=True))

    def timed(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs - 1):
            run(shared, cases)  # not kept, or the results would fill the GPU
        jax.block_until_ready(run(shared, cases))
        return (time.perf_counter() - start) / runs

    timed(1)
    runs = math.ceil(SECONDS / timed(4))
    return statistics.median(timed(runs) for _ in range(3)) / len(cases)
