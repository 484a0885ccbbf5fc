"""Starts each replica in turn, runs the prompts through it, and then runs the reference."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from jaxllm.config.engine import EngineConfig
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.hub.adapter_files import stamp
from jaxllm.launch.executors import start_executor
from jaxllm.launch.labels import label_of, labelled
from jaxllm.progress import phase
from jaxllm.quantization.precision import gpu_dtype
from jaxllm.types.requests import AdapterRef
from jaxllm.verify.comparison import Comparison
from jaxllm.verify.deployment import Deployment, Trace
from jaxllm.verify.probes import PROSE, check_room, make_probes
from jaxllm.verify.reference.rounding import BITS, to_bits
from jaxllm.verify.reference.weights import MAX_THREADS, Weights
from jaxllm.verify.sources import open_adapter, open_weights
from jaxllm.verify.verdicts import Verdict


class Outcome(NamedTuple):
    """What `check` found in one replica."""

    dtype: str
    num_stages: int
    prompts: dict[str, int]  # the tokens that were compared, by the prompt's name
    verdicts: list[Verdict]  # up to the first that departs
    gaps: list[str]  # what these prompts could not reach
    pools: bool = False  # its head gives vectors, not logprobs

    @property
    def departure(self) -> Verdict | None:
        return self.verdicts[-1] if self.verdicts[-1].departs else None


class _Run(NamedTuple):
    traces: list[Trace]
    stage_starts: Sequence[int]
    max_model_len: int


def check(
    config: EngineConfig, adapters: Mapping[str, Path], prompt_length: int | None = None
) -> list[Outcome]:
    """Compare each replica with the reference, which starts only once the devices are free.

    `adapters` are folders, by name.
    """
    check_room(prompt_length, config.max_model_len)
    options, prose = config.options, None
    if not options.skip_tokenizer_init:
        with phase("Loading the tokenizer"):
            prose = Tokenizer(options).encode(PROSE, add_special_tokens=True)
    refs = [
        AdapterRef(name=name, folder=str(folder), stamp=stamp(folder), serial=serial)
        for serial, (name, folder) in enumerate(adapters.items())
    ]
    labels = [label_of(n, options.data_parallel_size) for n in range(options.data_parallel_size)]
    runs = []
    for replica, label in enumerate(labels):
        with labelled(label):
            runs.append(_run(replace(config, replica=replica), prose, refs, prompt_length))

    stored = open_weights(config)
    updates = {ref.name: open_adapter(ref, stored, options.max_lora_rank) for ref in refs}
    count, quiet = min(MAX_THREADS, os.cpu_count() or 1), partial(np.seterr, all="ignore")
    outcomes = []
    with (
        threadpool_limits(1, "blas"),  # or each of these threads would wait for all of BLAS's
        ThreadPoolExecutor(count, "jaxllm-check", quiet) as threads,
        np.errstate(all="ignore"),  # a value that is not finite is a finding
    ):
        for run, label in zip(runs, labels, strict=True):
            dtype = _dtype_of(config, run.traces)
            with labelled(label):
                outcomes.append(
                    _compare(Weights(stored, updates, BITS[dtype], threads), run, dtype)
                )
    return outcomes


def _run(
    config: EngineConfig, prose: list[int] | None, adapters: list[AdapterRef], length: int | None
) -> _Run:
    executor = start_executor(config, warm_up=False)
    capacity, traces = executor.capacity, []
    try:
        batches, step_tokens = make_probes(config, capacity, prose, adapters, length)
    except BaseException:
        executor.close()
        raise
    with (
        closing(Deployment(config, executor, step_tokens)) as deployment,
        phase("Running the prompts", len(batches), "batch") as advance,
    ):
        for batch in batches:
            traces += deployment.trace(batch)
            advance(1)
    return _Run(traces, capacity.stage_starts, capacity.max_model_len or config.max_model_len)


def _dtype_of(config: EngineConfig, traces: list[Trace]) -> str:
    """Return the type that the deployment ran in.

    What `auto` means depends on devices that may be another host's, but the values show it.
    """
    on_gpu = gpu_dtype(config.model, config.options)
    if config.options.dtype != "auto":
        return on_gpu
    outputs = np.stack([rows[-1] for rows in traces[0].residuals.values()])
    return on_gpu if np.array_equal(outputs, to_bits(outputs, BITS[on_gpu]), True) else "float32"


def _compare(weights: Weights, run: _Run, dtype: str) -> Outcome:
    model, comparison = weights.stored.model, Comparison(weights, run.traces, run.stage_starts)
    verdicts = []
    with phase("Running the reference", model.num_layers, "layer") as advance:
        for verdict in comparison.verdicts():
            verdicts.append(verdict)
            advance(verdict.part.kind == "layer")
            if verdict.departs:
                break
    prompts = {trace.probe.name: len(trace.residuals) for trace in run.traces}
    gaps = []
    if model.vision and not any(trace.probe.tiles for trace in run.traces):
        gaps.append("No image was checked, as its tokens do not fit in a request.")
    windows = [layer.window.size for layer in model.layers if layer.window]
    if windows and max(prompts.values()) <= max(windows) < run.max_model_len:
        gaps.append(
            f"No prompt is longer than the {max(windows):,} tokens that a local layer sees. "
            "--prompt-length can make one so."
        )
    if (reached := comparison.decoder.experts_reached) and min(reached) < 1:
        gaps.append(
            f"The prompts reached {int(100 * np.mean(reached))}% of the experts. "
            "A larger --prompt-length reaches more."
        )
    return Outcome(dtype, len(run.stage_starts), prompts, verdicts, gaps, model.pooler is not None)
