"""Times causal attention over prompts on a Hopper GPU, in Triton and in Mosaic GPU."""

import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernel_time import seconds_for_each
from jaxllm.config.engine import resolve
from jaxllm.config.options import EngineOptions
from jaxllm.runtime.devices import choose_layout
from pallas_kernels.attention import RaggedBatch, paged_attention
from pallas_kernels.target import Gpu

# Prompts in a step, and the tokens of each. Uneven ones straddle the kernels' blocks.
STEPS = ((1, 4096), (1, 8192), (8, 1024), (14, 571))
LAYERS = 4  # in one program


def batch_of(prompts: int, length: int, page_size: int) -> RaggedBatch:
    """Padded to a power of two, with pages in no order."""
    padding = (0, 2 ** (prompts * length - 1).bit_length() - prompts * length)
    slots, positions = np.divmod(np.arange(prompts * length), length)
    pages = np.random.default_rng(0).permutation(prompts * -(-length // page_size))
    each = (np.pad(x, padding, constant_values=-1) for x in (slots, positions))
    slots, positions, table = (jnp.int32(x) for x in (*each, pages.reshape(prompts, -1)))
    return RaggedBatch(slots, positions, table, jnp.zeros(1, jnp.int32))


def attend(gpu: Gpu, batch: RaggedBatch, layers: list[tuple[jax.Array, jax.Array]]) -> object:
    return [paged_attention(q, kv, batch, gpu=gpu, scale=q.shape[-1] ** -0.5) for q, kv in layers]


def main(folder: str) -> None:
    config = resolve(EngineOptions(model=folder, load_format="dummy"))
    layout, page_size = choose_layout(config), config.options.block_size
    if layout.gpu is None or layout.gpu.compute_capability != 90:
        sys.exit("This needs a Hopper GPU.")
    heads, kv_heads, dim = layout.model.num_heads, layout.model.num_kv_heads, layout.model.head_dim

    def normal(seed: int, *shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), shape, layout.dtype)

    print("| Prompts | Tokens each | Kernel | µs | TFLOP/s |\n| --: | --: | --- | --: | --: |")
    for prompts, length in STEPS:
        batch = batch_of(prompts, length, page_size)
        cache = (batch.page_table.size, kv_heads, 2, page_size, dim)
        layers = [
            (normal(2 * layer, len(batch.slots), heads, dim), normal(2 * layer + 1, *cache))
            for layer in range(LAYERS)
        ]
        flops = 2 * prompts * length * (length + 1) * heads * dim
        for name, mosaic in (("Triton", False), ("Mosaic GPU, where it applies", True)):
            gpu = replace(layout.gpu, mosaic=mosaic)
            seconds = seconds_for_each(partial(attend, gpu), batch, layers)
            figures = f"{1e6 * seconds:,.1f} | {flops / seconds / 1e12:,.0f}"
            print(f"| {prompts} | {length:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
