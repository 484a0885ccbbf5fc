"""Times jaxllm in a process of its own, and prints a JSON line for each case, as the peer does."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from benchmarks import floor
from benchmarks.adapters import write_adapter
from benchmarks.figures import figures
from benchmarks.workloads import ADAPTERS, RANK, SETTINGS, WORKLOADS, Workload
from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.config.engine import resolve
from jaxllm.config.options import EngineOptions
from jaxllm.models.llama import Llama
from jaxllm.runtime.devices import choose_layout

PEER_SETTINGS = SETTINGS | {"load_format": "dummy", "skip_tokenizer_init": True}
LORA_SETTINGS = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}
SHORT_SECONDS = 5.0  # a shorter run is the median of three


def generate(llm: LLM, vocab_size: int, adapters: list[LoRARequest], work: Workload) -> float:
    """Seconds around `LLM.generate`, which fails if any logit is not finite."""
    rng = np.random.default_rng(1)
    prompts: list[Any] = [
        {"prompt_token_ids": rng.integers(0, vocab_size, length).tolist()} for length in work.inputs
    ]
    common: dict[str, Any] = {"temperature": work.temperature, "top_p": work.top_p}
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False, **common)
        for length in work.outputs
    ]
    turns = [adapters[i % work.adapters] for i in range(len(prompts))] if work.adapters else None
    start = time.perf_counter()
    results = llm.generate(prompts, params, lora_request=turns, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(result.outputs[0].token_ids) for result in results] != work.outputs:
        raise RuntimeError("jaxllm did not return the tokens that were asked for")
    return seconds


def timed(run: Callable[[Workload], float], work: Workload) -> float:
    run(work._replace(outputs=[max(1, length // 32) for length in work.outputs]))
    first = run(work)
    return statistics.median([first, run(work), run(work)]) if first < SHORT_SECONDS else first


def main(model: str, engine: str, *cases: str) -> None:
    settings: dict[str, Any] = (
        PEER_SETTINGS | (LORA_SETTINGS if "lora" in cases else {}) | json.loads(engine)
    )
    config = resolve(EngineOptions.from_arguments(model=model, **settings))
    events: list[str] = []

    def report(source: str, case: str, values: dict[str, Any]) -> None:
        print(json.dumps({"engine": source, "case": case} | values), flush=True)

    with LLM(model, **settings) as llm, tempfile.TemporaryDirectory() as root:
        numbers = range(1, ADAPTERS + 1) if "lora" in cases else []
        adapters = [write_adapter(Path(root), number, config.model) for number in numbers]
        run = partial(generate, llm, config.model.vocab_size, adapters)
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, duration_secs, **_: events.append(event)
        )
        for case in cases:
            if case == "startup":
                run(WORKLOADS[case])
                report("jaxllm", case, {"seconds": time.time() - psutil.Process().create_time()})
            else:
                report("jaxllm", case, figures(case, partial(timed, run)))
    compiled = sum("backend_compile" in name for name in events)

    layout = choose_layout(config)
    ceilings = floor.measure_ceilings(layout.dtype)
    device = layout.mesh.devices.flat[0].device_kind
    report("jaxllm", "run", {"device": device, "compiled": compiled} | ceilings._asdict())
    for case in set(cases) - {"startup"}:
        seconds = partial(
            floor.least_seconds, Llama(layout), layout, ceilings.times(layout.mesh.size)
        )
        report("floor", case, figures(case, seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
