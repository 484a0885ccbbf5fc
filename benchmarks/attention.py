"""Times attention alone on an H100: over prompts, and over random mixes of lengths."""

import argparse
import sys

import numpy as np

from benchmarks.attention_steps import (
    MAX_LENGTH,
    MAX_REQUESTS,
    MAX_TOKENS,
    PAGE,
    Request,
    Step,
    Timer,
)
from jaxllm.config.layers import Attention
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve
from jaxllm.runtime.devices.layouts import choose_layout
from jaxllm.runtime.step.batching import MAX_SHORT_CHUNK
from jaxllm.runtime.step.schedules import heads_of
from pallas_kernels.attention.tiles import Heads

# Prompts in a step, and the tokens of each. Uneven ones straddle the kernels' blocks.
PROMPTS = ((1, 2048), (1, 4096), (1, 8192), (8, 1024), (14, 571))
CACHE_TOKENS = 400_000  # in 16 bits: about what an H100 holds beside Llama-3.1-8B
WINDOWS = (None, None, 4096)
LIMIT, ALLOWANCE = 1.5, 10e-6  # a layer should take at most LIMIT * its floor + ALLOWANCE seconds


def random_step(rng: np.random.Generator) -> Step:
    """Draws a step of decodes, which may share a prefix. Two in five also have a few chunks."""

    def between(least: float, most: float) -> int:
        return int(np.exp(rng.uniform(np.log(least), np.log(most + 1))))

    fp8, window = bool(rng.integers(2)), WINDOWS[rng.integers(len(WINDOWS))]
    while True:
        count, longest = between(1, MAX_REQUESTS), between(512, MAX_LENGTH - MAX_TOKENS)
        chunks = int(rng.integers(1, min(count, 3) + 1)) if rng.random() < 0.4 else 0
        lengths = [between(64, longest) for _ in range(count)]
        lengths[rng.integers(count)] = longest
        requests = [Request(length) for length in lengths[chunks:]]
        if rng.random() < 0.3:
            prefix, group = between(256, 16_384) // PAGE * PAGE, between(2, 256)
            requests = [
                Request(min(prefix + each.cached, MAX_LENGTH - 1), 1, prefix * bool(index % group))
                for index, each in enumerate(requests)
            ]
        most = (MAX_TOKENS - len(requests)) // max(chunks, 1)
        others = [Request(length, between(2, most)) for length in lengths[:chunks]]
        requests += sorted(others, key=lambda one: (one.new > MAX_SHORT_CHUNK, -sum(one)))
        held = sum(cached + new - common + PAGE for cached, new, common in requests)
        if held <= CACHE_TOKENS * (1 + fp8):
            return Step(requests, window, fp8)


def describe(step: Step) -> str:
    decodes = [each.cached for each in step.requests if each.new == 1]
    parts = [f"{len(decodes)} decodes of up to {max(decodes):,}"] if decodes else []
    if prefix := max(each.common for each in step.requests):
        parts.append(f"a prefix of {prefix:,}")
    parts += [f"{new:,} on {cached:,}" for cached, new, _ in step.requests if new > 1]
    return ", ".join(
        parts + [f"a window of {step.window}"] * bool(step.window) + ["FP8"] * step.fp8
    )


def time_prompts(timer: Timer, heads: Heads) -> None:
    steps = [Step([Request(0, length)] * count) for count, length in PROMPTS]
    timer.compile(steps)
    print("| Prompts | Tokens each | µs | TFLOP/s |\n| --: | --: | --: | --: |")
    for (count, length), step in zip(PROMPTS, steps, strict=True):
        flops = 2 * count * length * (length + 1) * heads.kv_heads * heads.group * heads.dim
        seconds = timer.seconds(step)
        print(f"| {count} | {length:,} | {1e6 * seconds:,.1f} | {flops / seconds / 1e12:,.0f} |")


def time_mixes(timer: Timer, heads: Heads, count: int, seed: int, shown: int) -> None:
    rng = np.random.default_rng(seed)
    steps = [random_step(rng) for _ in range(count)]
    timer.compile(steps)
    seconds = np.array([timer.seconds(step) for step in steps])
    floors = np.array([step.floor(heads) for step in steps])
    of_limit = seconds / (LIMIT * floors + ALLOWANCE)
    print(f"\n{(of_limit <= 1).sum()} of {count} mixes are within the limit. The worst:\n")
    print("| Mix | µs | Floor | Of the limit |\n| --- | --: | --: | --: |")
    for index in np.argsort(-of_limit)[:shown]:
        figures = f"{1e6 * seconds[index]:,.1f} | {1e6 * floors[index]:,.1f}"
        print(f"| {describe(steps[index])} | {figures} | {of_limit[index]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--mixes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=5, help="how many of the worst mixes to list")
    args = parser.parse_args()
    layout = choose_layout(resolve(EngineOptions(model=args.model, load_format="dummy")))
    if layout.gpu is None:
        sys.exit("This needs a GPU.")
    heads = heads_of(layout, layout.model.specs(Attention)[0])
    timer = Timer(heads, layout.gpu, CACHE_TOKENS)
    time_prompts(timer, heads)
    time_mixes(timer, heads, args.mixes, args.seed, args.show)


if __name__ == "__main__":
    main()
