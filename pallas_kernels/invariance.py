"""Batch invariance: a token's result is the same, bit for bit, whatever else its batch holds.

Like JAX's matmul precision, it is a setting of the trace: `with batch_invariant(True): ...`. Every
sum then has one order at every batch size. Kernels for a single token have their own, so the caller
must pad to `MIN_TOKENS`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MIN_TOKENS = 2
BLOCK = 16
RADIX = 16

batch_invariant = jax.make_user_context(False)


def in_blocks(function: Callable[..., jax.Array], *arrays: jax.Array | None) -> jax.Array:
    """Returns `function(*arrays)`, which must treat each row alone.

    XLA orders sums by shape. So for invariance, a reference takes rows in blocks of one size.
    """
    if not batch_invariant.value:
        return function(*arrays)
    rows = len(jax.tree.leaves(arrays)[0])

    def blocks(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -rows % BLOCK)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, BLOCK, *x.shape[1:])

    def apply(block: Any) -> jax.Array:  # a loop of one turn would be fused with its neighbours
        return jax.lax.optimization_barrier(function(*jax.lax.optimization_barrier(block)))

    y = jax.lax.map(apply, jax.tree.map(blocks, arrays))
    return y.reshape(-1, *y.shape[2:])[:rows]


def sum_in_order(x: jax.Array, axis: int) -> jax.Array:
    """Sums along an axis as a tree of plain additions, which no compiler may reorder."""
    x = jnp.moveaxis(x, axis, -1)
    while x.shape[-1] > RADIX:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % RADIX)])
        x = jax.lax.optimization_barrier(sum_in_order(x.reshape(*x.shape[:-1], RADIX, -1), -2))
    first, *others = jnp.unstack(x, axis=-1)
    return sum(others, first)
