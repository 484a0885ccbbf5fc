"""The least time that the hardware allows, from the weights' stored bytes and their arithmetic."""

import json
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.adapters import linear_shapes
from benchmarks.engines import Batch, Engine, Tokens
from benchmarks.figures import figures
from benchmarks.measure import Job, report
from benchmarks.mixer_costs import MixerCosts
from benchmarks.real_work import REAL_WORK, Client
from benchmarks.workloads import RANK, Workload
from jaxllm.config.names import TOWER
from jaxllm.config.options import EngineOptions
from jaxllm.config.quantization import GroupScheme
from jaxllm.models.decoder import Model
from jaxllm.models.resolve import resolve
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import named_weights
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.devices.layouts import choose_layout


class Cost(NamedTuple):
    bytes: float
    products: float  # for each token. One in FP8 counts as half.


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def times(self, devices: int) -> "Ceilings":
        return Ceilings(devices * self.bytes_per_s, devices * self.flops_per_s)


def measure_ceilings(dtype: np.dtype) -> Ceilings:
    """Measures the first device's bandwidth and arithmetic rate, at their best."""
    on_gpu = jax.default_backend() == "gpu"
    side, blocks = (8192, 32) if on_gpu else (1024, 64)
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)

    def best(function: Callable[[jax.Array], jax.Array], x: jax.Array, calls: int = 8) -> float:
        run, times = jax.jit(function, compiler_options=xla_options(on_gpu)), []
        for _ in range(5):
            start = time.perf_counter()
            jax.block_until_ready([run(x) for _ in range(calls)])
            times.append((time.perf_counter() - start) / calls)
        return min(times)

    large = jnp.tile(matrix, (blocks, 1))
    bandwidth = large.nbytes / best(lambda x: x.sum(axis=1), large)
    return Ceilings(bandwidth, 2 * side**3 / best(lambda x: x @ x.T, matrix))


class Reuse(NamedTuple):
    """Tokens at the start of each prompt. A single number stands for all."""

    cached: np.ndarray | int = 0  # that need no computing
    shared: np.ndarray | int = 0  # whose keys a step also reads for an earlier request


def least_seconds(
    model: Model,
    layout: Layout,
    ceilings: Ceilings,
    work: Workload,
    reuse: Reuse | None = None,
    scores_prompts: bool = False,
) -> float:
    """Returns a workload's floor: each step takes the slower of its bytes and its arithmetic."""
    config = layout.model
    mixers = MixerCosts(layout, layout.size)
    shapes = linear_shapes(config).values()
    adapter = config.num_layers * RANK * sum(map(sum, shapes)) if work.adapters else 0
    head = config.vocab_size * config.hidden_size
    dense, experts = _costs(model, layout)
    share = config.moe.experts_per_token / config.moe.num_experts if config.moe else 0
    last_dense, last_experts = _costs(model, layout, f"model.layers.{config.num_layers - 1}.mlp.")

    def step(positions: np.ndarray, rows: int, sequences: int, key_bytes: int) -> float:
        tokens = len(positions)
        products = tokens * (dense.products + share * experts.products + adapter) + rows * head
        # Only the rows that are sampled need the last MLP.
        products -= (tokens - rows) * (last_dense.products + share * last_experts.products)
        read = (
            dense.bytes
            + (1 - (1 - share) ** tokens) * experts.bytes  # if tokens choose at random
            + (head + min(rows, work.adapters) * adapter) * layout.dtype.itemsize
            + key_bytes
            + sequences * mixers.state_bytes_on_a_device * layout.mesh.size
        )
        flops = 2 * (products + mixers.products(positions))
        return max(flops / ceilings.flops_per_s, read / ceilings.bytes_per_s)

    inputs, outputs = np.array(work.inputs), np.array(work.outputs)
    cached, shared = (np.broadcast_to(each, inputs.shape) for each in reuse or Reuse())
    new = np.concatenate([np.arange(*ends) for ends in zip(cached, inputs, strict=True)])
    rows = len(new) if scores_prompts else len(inputs)
    seconds = step(new, rows, len(inputs), mixers.key_bytes(cached - 1, shared))
    for generated in range(1, outputs.max()):
        running = outputs > generated
        positions = inputs[running] + generated - 1
        read = mixers.key_bytes(positions, shared[running])
        seconds += step(positions, len(positions), len(positions), read)
    return seconds


class IdealEngine(Engine):
    """Takes the least time. It never evicts a prefix, and a step reads a shared one once."""

    def __init__(self, seconds: Callable[[Workload, Reuse, bool], float]) -> None:
        self._seconds = seconds
        self._cache: list[np.ndarray] = []

    def generate(self, prompts: list[Tokens], lengths: list[int], **sampling: Any) -> Batch:
        samples = sampling.get("n", 1)
        arrays = [np.array(prompt) for prompt in prompts for _ in range(samples)]
        lengths = np.repeat(lengths, samples).tolist()
        shared = [_longest_prefix(each, arrays[:i]) for i, each in enumerate(arrays)]
        cached = [
            min(len(each) - 1, max(in_batch, _longest_prefix(each, self._cache)))
            for each, in_batch in zip(arrays, shared, strict=True)
        ]
        answers = [[0] * length for length in lengths]
        self._cache += map(np.append, arrays, answers)
        work = Workload(list(map(len, arrays)), lengths)
        reuse = Reuse(np.array(cached), np.array(shared))
        seconds = self._seconds(work, reuse, "prompt_logprobs" in sampling)
        return Batch(seconds, answers, cached[::samples])

    def forget_prompts(self) -> None:
        self._cache.clear()

    def stated_cache_tokens(self) -> int:
        raise NotImplementedError("The ideal engine's cache has no limit.")


def _longest_prefix(tokens: np.ndarray, others: list[np.ndarray]) -> int:
    def common(other: np.ndarray) -> int:
        return int(np.cumprod(tokens[: len(other)] == other[: len(tokens)]).sum())

    return max((common(other) for other in others if other[0] == tokens[0]), default=0)


def _costs(model: Model, layout: Layout, prefix: str = "") -> tuple[Cost, Cost]:
    """Returns the costs of the matrices that every token takes, and of all routed experts."""
    totals = np.zeros((2, 2))
    for weight, names in named_weights(model):
        # The parts of a projection that is stored fused all have its name and its whole size.
        for name, (axes, _) in dict(zip(names, weight.sources, strict=True)).items():
            is_matrix = len(axes) > 1 and Axis.VOCAB not in axes and not name.startswith(TOWER)
            if is_matrix and name.startswith(prefix):
                shape = [layout.size(axis) for axis in axes]
                totals[int(Axis.EXPERTS in axes)] += _cost(name, shape, layout)
    return Cost(*totals[0]), Cost(*totals[1])


def _cost(name: str, shape: list[int], layout: Layout) -> Cost:
    """Returns a tensor's cost by its bytes in the checkpoint, without the devices' padding."""
    quantization, size, itemsize = (
        layout.model.quantization,
        math.prod(shape),
        layout.dtype.itemsize,
    )
    scheme = quantization and quantization.scheme(name.removesuffix(".weight"))
    if scheme is None:
        return Cost(size * itemsize, size)
    if not isinstance(scheme, GroupScheme):
        return Cost(size, size / 2)
    groups = math.prod(shape[:-1]) * math.ceil(shape[-1] / (scheme.group or shape[-1]))
    scale_bytes = 1 if scheme.element.endswith("fp4") else itemsize
    return Cost((size + groups * scheme.zero_points) * scheme.bits / 8 + groups * scale_bytes, size)


def floors(case: str, layout: Layout, ceilings: Ceilings, shrink: int = 1) -> dict[str, float]:
    """Returns a case's figures at one device's `ceilings`."""
    seconds = partial(least_seconds, Model(layout), layout, ceilings.times(layout.mesh.size))
    if case not in REAL_WORK:
        return figures(case, seconds, shrink)
    client = Client(IdealEngine(seconds), case, layout.model.vocab_size, shrink)
    return dict(REAL_WORK[case](client))


def main(job: Job) -> None:
    layout = choose_layout(resolve(EngineOptions.from_arguments(**job.settings)))
    ceilings = measure_ceilings(layout.dtype)
    report("run", {"device": layout.mesh.devices.flat[0].device_kind} | ceilings._asdict())
    for case in job.cases:
        report(case, floors(case, layout, ceilings, job.shrink))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
