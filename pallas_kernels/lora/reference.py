"""LoRA's two products in XLA, a segment at a time."""

from collections.abc import Callable
from itertools import accumulate

import jax
import jax.numpy as jnp

from pallas_kernels.gate import Activation
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.lora_pool.adapters import ALIGNMENT, Adapters


def by_segment(
    inputs: jax.Array,
    adapters: Adapters,
    skip: int,
    width: int,
    product: Callable[..., jax.Array],
    shape: tuple[int, ...],
) -> jax.Array:
    """Each token's row of `product(inputs [tile, ...], matrices [max rank, width])`, or zeros."""
    lora_pool, segments = adapters.lora_pool, adapters.segments
    ranks = segments.ranks[adapters.place[1]]
    (adapted,) = jnp.nonzero(ranks, size=len(ranks))

    def add_segment(index: jax.Array, out: jax.Array) -> jax.Array:
        segment = adapted[index]
        tokens, (slot, expert) = (
            segments.tokens[segment],
            divmod(segments.slots[segment], adapters.experts),
        )
        column = adapters.place[0] * ALIGNMENT + expert * adapters.expert_columns + skip
        (matrices,) = jax.lax.dynamic_slice(
            lora_pool, (slot, 0 * slot, column), (1, lora_pool.shape[1], width)
        )
        matrices = jnp.where(jnp.arange(len(matrices))[:, None] < ranks[segment], matrices, 0)
        rows = inputs[tokens // (len(out) // len(inputs))]
        rows = product(rows.astype(jnp.float32), matrices.astype(jnp.float32))
        return out.at[tokens].set(rows, mode="drop", wrap_negative_indices=False)

    # Made like the pool, so that it varies over the mesh as the products do.
    zeros = jnp.zeros_like(lora_pool, jnp.float32, shape)
    return jax.lax.fori_loop(0, jnp.count_nonzero(ranks), add_segment, zeros)


def shrink(x: jax.Array, adapters: Adapters, rows: int) -> jax.Array:
    parts, width = len(adapters.outputs), adapters.inputs
    if adapters.first_input is not None:
        x = jax.lax.dynamic_slice_in_dim(x, adapters.first_input[0], width, axis=1)

    def product(tile: jax.Array, a: jax.Array) -> jax.Array:
        return jnp.einsum("ti,rpi->tpr", tile, a.reshape(-1, parts, width), precision="highest")

    shape = (rows, parts, adapters.lora_pool.shape[1])
    return by_segment(x, adapters, 0, parts * width, product, shape)[:, :, None]


def expand(y: jax.Array, low: jax.Array, adapters: Adapters, gate: Activation | None) -> jax.Array:
    def product(rows: jax.Array, b: jax.Array) -> jax.Array:
        parts = enumerate(jnp.split(b, list(accumulate(adapters.outputs[:-1])), axis=1))
        return jnp.hstack(
            [jnp.dot(rows[:, p, : len(b)], part, precision="highest") for p, part in parts]
        )

    skip, width = len(adapters.outputs) * adapters.inputs, sum(adapters.outputs)
    delta = by_segment(low.sum(axis=2), adapters, skip, width, product, (len(y), width))
    if adapters.first_output is not None:
        blank = jnp.zeros_like(delta, shape=y.shape)
        delta = jax.lax.dynamic_update_slice_in_dim(blank, delta, adapters.first_output[0], axis=1)
    return (apply_gate(y + delta, gate) if gate else y + delta).astype(y.dtype)
