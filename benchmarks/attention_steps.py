"""Steps of attention alone at a model's shapes: their inputs, their floor, and their time."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runtime.compile.buckets import bucket_for, token_buckets
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.devices import cuda
from pallas_kernels.attention import RaggedBatch, paged_attention, schedule_format
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import Schedule, ScheduleFormat
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.target import Gpu

BYTES_PER_S, FLOPS_PER_S = 3.19e12, 600e12  # the most that an H100 has been seen to reach
PAGE, MAX_SEQUENCES, MAX_LENGTH, MAX_TOKENS = 16, 1024, 131_072, 8192
MAX_REQUESTS = 256
LAYERS = 16  # in one program, each with a cache of its own, so that the L2 cache keeps little
SECONDS = 0.02  # for each of three timings
BUCKETS = token_buckets(MAX_TOKENS, on_gpu=True)


class Request(NamedTuple):
    cached: int
    new: int = 1
    common: int = 0  # first tokens in the pages of the request before


class Step(NamedTuple):
    requests: list[Request]  # in the order that the engine gives them
    window: int | None = None
    fp8: bool = False

    @property
    def bucket(self) -> int:
        return bucket_for(sum(each.new for each in self.requests), BUCKETS)

    def floor(self, heads: Heads) -> float:
        """Returns the seconds to read each distinct key and value once or, if more, to multiply."""
        sight, keys, pairs, read_from = Sight(self.window), 0, 0, 0
        for cached, new, common in self.requests:
            positions = cached + np.arange(new)
            firsts = sight.first_keys(positions)
            pairs += int((positions + 1 - firsts).sum())
            keys += cached + new - firsts[0] - max(0, common - max(firsts[0], read_from))
            read_from = min(firsts[0], read_from) if common else firsts[0]
        size = keys * heads.kv_heads * 2 * heads.dim * (1 if self.fp8 else heads.itemsize)
        flops = 4 * pairs * heads.kv_heads * heads.group * heads.dim
        return max(size / BYTES_PER_S, flops / FLOPS_PER_S)


class Timer:
    """Holds caches of `tokens` in 16 bits, and of twice as many in FP8, with pages in no order."""

    def __init__(self, heads: Heads, gpu: Gpu, tokens: int) -> None:
        self._heads, self._gpu, self._pages = heads, gpu, tokens // PAGE
        cuda.keep_freed_memory(0)  # as an engine does, or each timing would map its scratch again
        self._caches: dict[bool, list[jax.Array]] = {}
        self._programs: dict[tuple[ScheduleFormat, int | None], Any] = {}

    def compile(self, steps: Iterable[Step]) -> None:
        """Compiles the steps' programs on several threads."""
        wanted = {(self._format(step), step.window): step for step in steps}

        def compiled(step: Step) -> Any:
            inputs = self._inputs(step._replace(requests=[Request(0, step.bucket)]))
            function = jax.jit(partial(_attend, self._gpu, step.window))
            return function.lower(*inputs).compile(xla_options(on_gpu=True))

        new = {key: step for key, step in wanted.items() if key not in self._programs}
        for step in new.values():
            self._cache(step.fp8)
        with ThreadPoolExecutor() as pool:
            self._programs.update(zip(new, pool.map(compiled, new.values()), strict=True))

    def seconds(self, step: Step) -> float:
        """Returns the time of one layer, as the least of three timings."""
        self.compile([step])
        run = partial(self._programs[self._format(step), step.window], *self._inputs(step))

        def timed(runs: int) -> float:
            start = time.perf_counter()
            for _ in range(runs - 1):
                run()
            jax.block_until_ready(run())
            return (time.perf_counter() - start) / runs

        timed(1)
        runs = math.ceil(SECONDS / timed(1))
        return min(timed(runs) for _ in range(3)) / LAYERS

    def _format(self, step: Step) -> ScheduleFormat:
        sizes = {"max_sequences": MAX_SEQUENCES, "max_length": MAX_LENGTH, "page_size": PAGE}
        heads = self._heads._replace(fp8=step.fp8)
        return schedule_format(step.bucket, heads, self._gpu, invariant=False, **sizes)

    def _cache(self, fp8: bool) -> list[jax.Array]:
        if fp8 not in self._caches:
            shape = (self._pages * (1 + fp8), self._heads.kv_heads, 2, PAGE, self._heads.dim)
            draw = jax.jit(partial(_random_cache, shape, fp8))
            self._caches[fp8] = [draw(seed) for seed in range(LAYERS)]
        return self._caches[fp8]

    def _inputs(self, step: Step) -> tuple[Any, ...]:
        starts, counts, common = np.array(step.requests).T
        caches, runs = self._cache(step.fp8), np.arange(len(starts))
        free = np.random.default_rng(0).permutation(len(caches[0]))
        table = np.zeros((MAX_REQUESTS, MAX_LENGTH // PAGE), np.int32)
        for slot, (cached, new, shared) in enumerate(step.requests):
            first, end = shared // PAGE, -(-(cached + new) // PAGE)
            table[slot, :first] = table[slot - 1, :first]
            table[slot, first:end], free = free[: end - first], free[end - first :]
        positions = np.concatenate([cached + np.arange(new) for cached, new, _ in step.requests])
        slots, positions = (
            np.pad(each, (0, step.bucket - len(each)), constant_values=-1).astype(np.int32)
            for each in (runs.repeat(counts), positions)
        )
        form = self._format(step)
        words = plan_attention(form, Runs(runs, starts, counts, common), Sight(step.window))
        batch = RaggedBatch(slots, positions, table, Schedule.of(words, form))  # type: ignore[arg-type]
        shape = (step.bucket, self._heads.kv_heads * self._heads.group, self._heads.dim)
        queries = np.random.default_rng(0).standard_normal((1, *shape[1:]), np.float32)
        queries = np.broadcast_to(queries.astype(np.float16 if step.fp8 else jnp.bfloat16), shape)
        scales = np.ones(2, np.float32) if step.fp8 else None
        return (*jax.device_put((queries, batch, scales)), caches)


def _random_cache(shape: tuple[int, ...], fp8: bool, seed: int) -> jax.Array:
    values = jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
    return values.astype(jnp.float8_e4m3fn).view(jnp.uint8) if fp8 else values


def _attend(
    gpu: Gpu,
    window: int | None,
    x: jax.Array,
    batch: RaggedBatch,
    scales: jax.Array | None,
    caches: list[jax.Array],
) -> jax.Array:
    """Runs attention once for each cache, with each result as the next queries."""
    # An average of values is small, and this scale brings its scores back to a real size.
    attend = partial(paged_attention, gpu=gpu, scale=0.5, window=window, cache_scales=scales)
    layer = jax.jit(attend)
    for cache in caches:
        x = layer(x, cache, batch)
    return x
