"""Starts one engine, runs cases on it, and prints each figure as a JSON line at once.

`python -m benchmarks` runs this in a process for each engine. For vLLM it imports neither JAX nor
jaxllm, and keeps to the syntax of Python 3.10.
"""

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import conversations, drafts, embeddings
from benchmarks.engines import ENGINES, Engine, OfflineEngine
from benchmarks.figures import figures
from benchmarks.real_work import REAL_WORK, Client, Figures
from benchmarks.workloads import WORKLOADS, Workload

STARTS = ("startup", "restart", "coldstart")  # they differ in the settings and the compile cache
IMAGE = "image"
SHORT_SECONDS = 5.0  # a shorter run is the median of three


class Job(NamedTuple):
    engine: str
    settings: dict[str, Any]  # the arguments of LLM
    cases: list[str]
    vocab_size: int
    adapters: list[str]  # PEFT folders
    shrink: int


def run_workload(engine: Engine, vocab_size: int, work: Workload) -> float:
    """Runs a workload and returns its seconds. Every call has the same prompts, uncached."""
    engine.forget_prompts()
    rng = np.random.default_rng(1)
    prompts = [rng.integers(0, vocab_size, length).tolist() for length in work.inputs]
    sampling = {"temperature": work.temperature, "top_p": work.top_p, "adapters": work.adapters}
    return engine.generate(prompts, work.outputs, **sampling).seconds


def timed(run: Callable[[Workload], float], work: Workload) -> float:
    run(work._replace(outputs=[max(1, length // 32) for length in work.outputs]))
    first = run(work)
    return statistics.median([first, run(work), run(work)]) if first < SHORT_SECONDS else first


def report(case: str, values: dict[str, Any]) -> None:
    print(json.dumps({"case": case} | values), flush=True)


def case_figures(case: str, engine: OfflineEngine, job: Job) -> Figures:
    run = partial(run_workload, engine, job.vocab_size)
    if case in REAL_WORK:
        yield from REAL_WORK[case](Client(engine, case, job.vocab_size, job.shrink))
    elif case == embeddings.CASE:
        yield from embeddings.measure(engine, job.vocab_size, job.shrink)
    elif case in conversations.CASES:
        yield from conversations.take_turns(Client(engine, "turns", job.vocab_size, job.shrink))
    elif case in drafts.CASES:
        yield from drafts.measure(case, engine, run, timed, job.shrink)
    elif case == IMAGE:
        from benchmarks import image  # which imports jaxllm

        yield from image.measure(engine, job.settings, timed, job.shrink)
    else:
        yield from figures(case, partial(timed, run), job.shrink).items()


def main(job: Job) -> None:
    with closing(ENGINES[job.engine](job.settings, job.adapters)) as engine:
        if embeddings.CASE not in job.cases:
            run_workload(engine, job.vocab_size, WORKLOADS["startup"].shrunk(job.shrink))
        started = time.time() - psutil.Process().create_time()
        report("run", engine.facts())  # now too, in case the process does not get to its end
        for case in job.cases:
            if case in STARTS:
                report(case, {"seconds": started})
                continue
            try:
                for key, value in case_figures(case, engine, job):
                    report(case, {key: value})
            except Exception as error:
                traceback.print_exc()
                report(case, {"error": repr(error)[:300]})
        report("run", engine.facts())


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
