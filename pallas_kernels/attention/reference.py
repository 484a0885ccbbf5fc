"""Paged attention in XLA. It loops over live tokens and pages only, so a CPU can serve with it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import fp8
from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.invariance import batch_invariant

QUERY_BLOCK = 16
KEY_BLOCK = 128

type Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum, sum and weighted values

_einsum = partial(jnp.einsum, precision="highest")


def first_visible(positions: jax.Array, window: int | None, chunked: bool) -> jax.Array:
    if window is None:
        return jnp.zeros_like(positions)
    return jnp.maximum(positions // window * window if chunked else positions - window + 1, 0)


def _attend(
    queries: jax.Array,
    firsts: jax.Array,
    lasts: jax.Array,
    cache: jax.Array,
    pages: jax.Array,
    sinks: jax.Array | None,
) -> jax.Array:
    """Attends with queries [tokens, kv_heads, group, dim] of the sequence that holds `pages`."""
    _, kv_heads, _, page_size, dim = cache.shape
    block = page_size * max(1, KEY_BLOCK // page_size)
    queries = queries.swapaxes(0, 1)

    def add_block(index: jax.Array, softmax: Softmax) -> Softmax:
        peak, total, values = softmax
        key_positions = index * block + jnp.arange(block)
        ids = pages.at[key_positions[::page_size] // page_size].get(mode="clip")
        entries = cache.at[ids].get(mode="clip").transpose(2, 1, 0, 3, 4)
        entries = fp8.widen(entries) if cache.dtype == jnp.uint8 else entries.astype(jnp.float32)
        k, v = entries.reshape(2, kv_heads, block, dim)
        visible = (firsts[:, None] <= key_positions) & (key_positions <= lasts[:, None])
        scores = jnp.where(visible[:, None], _einsum("htgd,hkd->htgk", queries, k), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, values * decay + _einsum("htgk,hkd->htgd", weights, v)

    first, last = firsts[0] // block, lasts.max() // block
    zeros = jnp.zeros_like(queries[..., :1])
    start = (zeros - 1e30, zeros, jnp.zeros_like(queries))
    if sinks is not None:  # as if a first key had this score, and a value of zero
        start = (zeros + sinks.reshape(kv_heads, 1, -1, 1), zeros + 1, start[2])
    _, total, values = jax.lax.fori_loop(first, last + 1, add_block, start)
    return (values / jnp.where(total == 0, 1, total)).swapaxes(0, 1)


def paged_attention(
    queries: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    cache_scales: jax.Array | None,
    sinks: jax.Array | None,
    scale: float,
    window: int | None,
    chunked: bool,
    dtype: DTypeLike,
) -> jax.Array:
    tokens, _, dim = queries.shape
    key_scale, value_scale = (1.0, 1.0) if cache_scales is None else cache_scales
    grouped = (
        scale * key_scale * queries.reshape(tokens, cache.shape[1], -1, dim).astype(jnp.float32)
    )

    block = QUERY_BLOCK if batch_invariant.value else min(tokens, QUERY_BLOCK)

    def add_run(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, out = state
        rows = start + jnp.arange(block)
        slot = batch.slots[start]
        mine = (rows < tokens) & (batch.slots[rows] == slot)
        positions = jnp.where(mine, batch.positions[rows], -1)
        firsts = first_visible(positions, window, chunked)
        lasts = positions if batch.horizons is None else jnp.where(mine, batch.horizons[rows], -1)
        run = _attend(grouped[rows], firsts, lasts, cache, batch.page_table[slot], sinks)
        return start + mine.sum(), out.at[rows].set(run, mode="drop")

    live = (batch.positions >= 0).sum()
    start = (jnp.zeros_like(live), jnp.zeros_like(grouped))
    _, out = jax.lax.while_loop(lambda state: state[0] < live, add_run, start)
    return (value_scale * out).reshape(queries.shape).astype(dtype)
