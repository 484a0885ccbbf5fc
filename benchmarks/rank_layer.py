"""Times a layer of a decode step in the first rank's share of a model, beside its memory floor."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import jax

from benchmarks import floor
from benchmarks.engines import Jaxllm
from benchmarks.rank import TEXT_ONLY, as_first_of, bytes_read
from benchmarks.real_work import Client
from benchmarks.workloads import CONFIG_ONLY, Workload
from jaxllm.config.options import EngineOptions
from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.models.resolve import resolve
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.runtime import start
from jaxllm.runtime.devices.layouts import choose_layout

PAGE, STEPS = 16, 256


class Share(NamedTuple):
    engine: Jaxllm
    layout: Layout
    requests: int
    steps: int


@contextmanager
def _without_prefill() -> Iterator[None]:
    """Makes every prompt a hit in the prefix cache, on pages of its own that hold random values.

    With zeros, an indexer would choose neighbouring keys, which are cheaper to read.
    """
    create, find = start.create_executor, KVCacheManager.find

    @partial(jax.jit, donate_argnums=0, keep_unused=True)
    def noise_like(array: jax.Array, seed: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), array.shape).astype(array.dtype)

    def fill(arrays: list[jax.Array]) -> tuple[list[jax.Array], None]:
        return [jax.device_put(noise_like(x, n), x.sharding) for n, x in enumerate(arrays)], None

    def create_filled(*args: Any, **options: Any) -> Any:
        executor: Any = create(*args, **options)
        executor.stages[0].run_on("caches", fill)
        return executor

    def find_all(self: KVCacheManager, sequence: Any, rows: int) -> list[int]:
        if missing := sequence.page_keys(len(find(self, sequence, rows)), rows):
            pages = [self.pool.allocate() for _ in missing]
            for page, key in zip(pages, missing, strict=True):
                self.pool.cache(page, key)
            self.pool.release(pages)
        return find(self, sequence, rows)

    with (
        patch.object(start, "create_executor", create_filled),
        patch.object(KVCacheManager, "find", find_all),
    ):
        yield


def settings(layers: int, requests: int, length: int) -> dict[str, Any]:
    """Returns the arguments for layers that all have experts, and only the smallest programs."""
    return (CONFIG_ONLY | TEXT_ONLY) | {
        "hf_overrides": {"num_hidden_layers": layers, "first_k_dense_replace": 0},
        "max_model_len": length,
        "max_num_seqs": requests,
        "max_num_batched_tokens": max(PAGE, requests),
        "block_size": PAGE,
        "num_gpu_blocks_override": requests * (length // PAGE + 3),
        "packed_weights": "off",
    }


@contextmanager
def started(
    model: str,
    ranks: int,
    layers: int,
    requests: int,
    longest: int,
    engine: dict[str, Any],
    steps: int = STEPS,
) -> Iterator[Share]:
    """Starts the engine. Its patches hold for the whole process until it ends."""
    given = settings(layers, requests, longest + steps + 2 * PAGE) | engine | {"model": model}
    with as_first_of(ranks), _without_prefill():
        layout = choose_layout(resolve(EngineOptions.from_arguments(**given)))
        with closing(Jaxllm(given)) as llm:
            yield Share(llm, layout, requests, steps)


def floor_bytes(layout: Layout, work: Workload) -> tuple[float, float]:
    """Returns what a step reads for each layer, if tokens choose at random, and for the head."""
    model, hit = layout.model, 0.0
    if model.moe:
        missed = (1 - model.moe.experts_per_token / model.moe.num_experts) ** len(work.inputs)
        hit = layout.local_size(Axis.EXPERTS) * (1 - missed)
    head = layout.local_size(Axis.VOCAB) * model.hidden_size * layout.dtype.itemsize
    return (bytes_read(layout, work, hit) - head) / model.num_layers, head


def measure(share: Share, context: int, bytes_per_s: float) -> dict[str, float]:
    """The layers are charged with the whole step, less only the floor of the output head."""
    layout, count = share.layout, share.requests
    # Another rank's token would embed as zeros.
    client = Client(share.engine, f"{context}", layout.local_size(Axis.VOCAB), shrink=1)
    step_us = 1e3 * client.step_ms(client.prompts(count, context + 1), share.steps)
    work = Workload([context] * count, [share.steps] * count)
    layer_us, head_us = (1e6 * each / bytes_per_s for each in floor_bytes(layout, work))
    return {
        "context": context,
        "step_us": step_us,
        "layer_us": (step_us - head_us) / layout.model.num_layers,
        "layer_floor_us": layer_us,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rank_layer", description=__doc__)
    add = parser.add_argument
    add("model", help="a folder with a config.json")
    add("--ranks", type=int, default=8, help="the tensor parallel size")
    add("--layers", type=int, default=24, help="with too few, the host sets the pace")
    add("--requests", type=int, default=1)
    add("--contexts", type=int, nargs="+", default=[128], help="the tokens before each answer")
    add("--steps", type=int, default=STEPS, help="that are timed")
    add("--bytes-per-s", type=float, help="the device's bandwidth, if it has been measured")
    add("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    args = parser.parse_args(arguments)
    sizes = args.ranks, args.layers, args.requests, max(args.contexts)
    with started(args.model, *sizes, args.engine, args.steps) as share:
        bandwidth = args.bytes_per_s or floor.measure_ceilings(share.layout.dtype).bytes_per_s
        for context in args.contexts:
            print(json.dumps(measure(share, context, bandwidth)), flush=True)


if __name__ == "__main__":
    main()
