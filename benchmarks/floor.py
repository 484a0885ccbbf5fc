"""The least time that the hardware allows with plain weights, from their bytes and arithmetic."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.adapters import linear_shapes
from benchmarks.workloads import RANK, Workload
from jaxllm.config.names import TOWER
from jaxllm.layers.sharding import Axis, Layout
from jaxllm.layers.weight import named_weights
from jaxllm.models.llama import Llama
from jaxllm.runtime.xla import xla_options
from jaxllm.types.span import Span
from pallas_kernels.fp8 import Fp8


class Cost(NamedTuple):
    bytes: float
    products: float  # for each token. One in FP8 counts as half.


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def times(self, devices: int) -> "Ceilings":
        return Ceilings(devices * self.bytes_per_s, devices * self.flops_per_s)


def measure_ceilings(dtype: np.dtype) -> Ceilings:
    """The best of several large sums and matrix products on the first device."""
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


def least_seconds(model: Llama, layout: Layout, ceilings: Ceilings, work: Workload) -> float:
    """Prefill, then each decode step, each bound by the slower of its bytes and its arithmetic."""
    config = layout.model
    queries, keys = layout.size(Axis.QUERIES), layout.size(Axis.KEYS)
    shapes = linear_shapes(config).values()
    adapter = config.num_layers * RANK * sum(map(sum, shapes)) if work.adapters else 0
    head = config.vocab_size * config.hidden_size
    dense, experts = _costs(model, layout)
    share = config.moe.experts_per_token / config.moe.num_experts if config.moe else 0
    last_dense, last_experts = _costs(model, layout, f"model.layers.{config.num_layers - 1}.mlp.")
    spans = Counter(layer.span for layer in config.layers)

    def visible(positions: np.ndarray) -> int:
        """The keys that queries at these positions see, in all layers."""
        return sum(layers * visible_keys(span, positions) for span, layers in spans.items())

    def step(tokens: int, rows: int, keys_seen: int, keys_read: int) -> float:
        products = tokens * (dense.products + share * experts.products + adapter) + rows * head
        # Only the rows that are sampled need the last MLP.
        products -= (tokens - rows) * (last_dense.products + share * last_experts.products)
        read = (
            dense.bytes
            + (1 - (1 - share) ** tokens) * experts.bytes  # if tokens choose at random
            + (head + min(rows, work.adapters) * adapter) * layout.dtype.itemsize
            + 2 * keys * keys_read * layout.cache_dtype.itemsize
        )
        flops = 2 * (products + 2 * queries * keys_seen)
        return max(flops / ceilings.flops_per_s, read / ceilings.bytes_per_s)

    inputs, outputs = np.array(work.inputs), np.array(work.outputs)
    seconds = step(sum(work.inputs), len(inputs), sum(visible(np.arange(n)) for n in inputs), 0)
    for generated in range(1, outputs.max()):
        positions = inputs[outputs > generated] + generated - 1
        seconds += step(len(positions), len(positions), visible(positions), visible(positions))
    return seconds


def visible_keys(span: Span | None, positions: np.ndarray) -> int:
    firsts = sum(map(span.first_visible, positions.tolist())) if span else 0
    return int((positions + 1).sum()) - firsts


def _costs(model: Llama, layout: Layout, prefix: str = "") -> tuple[Cost, Cost]:
    """Of the matrices in the layers that every token takes, and of all the routed experts."""
    totals = np.zeros((2, 2))
    for weight, names in named_weights(model):
        if not names[0].startswith(prefix):
            continue
        fp8 = isinstance(weight.get_value(), Fp8)
        for axes, _ in weight.sources:
            if len(axes) > 1 and Axis.VOCAB not in axes and not names[0].startswith(TOWER):
                size = math.prod(map(layout.size, axes))
                cost = (size, size / 2) if fp8 else (size * layout.dtype.itemsize, size)
                totals[int(Axis.EXPERTS in axes)] += cost
    return Cost(*totals[0]), Cost(*totals[1])
