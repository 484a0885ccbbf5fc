"""How the Mosaic kernel cuts a batch into blocks of tokens, and what it is told about each."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.batch import RaggedBatch
from pallas_kernels.attention.reference import first_visible
from pallas_kernels.mosaic import MULTIPLIERS, ROW_TILE, ROWS


class Blocks(NamedTuple):
    """The sizes of a block.

    A warpgroup's rows are its tokens, once for each of the block's query heads.
    """

    heads: int  # which share a KV head, and so read its pages once
    keys: int
    stages: int

    @property
    def tokens_each(self) -> int:
        return ROWS // self.heads

    @property
    def tokens(self) -> int:
        return MULTIPLIERS * self.tokens_each


def choose_blocks(group: int, dim: int) -> Blocks:
    """Chooses blocks with the most keys whose scores fit the registers beside the sums."""
    return Blocks(math.gcd(group, ROWS // ROW_TILE), 128 if dim <= 128 else 64, 2)


class Sight[T](NamedTuple):
    """For each token: its sequence, and the first and last key that it sees."""

    slots: T
    firsts: T
    lasts: T  # -1 for padding


def sight_of(batch: RaggedBatch, window: int | None, chunked: bool) -> Sight[jax.Array]:
    """Returns the keys that each token sees, as three arrays of int32 [tokens]."""
    lasts = batch.positions if batch.horizons is None else batch.horizons
    firsts = first_visible(batch.positions, window, chunked)
    return Sight(batch.slots, firsts, jnp.where(batch.positions < 0, -1, lasts))


def by_row(each: jax.Array, blocks: Blocks) -> jax.Array:
    """Repeats [tokens] for each head, to give [warpgroups of all blocks, ROWS]."""
    return jnp.tile(each.reshape(-1, blocks.tokens_each), (1, blocks.heads))


def run_ends(slots: jax.Array, blocks: Blocks) -> jax.Array:
    """Returns int32 [tokens]: where each token's sequence ends within its block."""
    slots = slots.reshape(-1, blocks.tokens)
    after = jnp.arange(1, slots.size + 1, dtype=jnp.int32).reshape(slots.shape)
    return jnp.where(slots[:, :, None] == slots[:, None], after[:, None], 0).max(axis=-1).ravel()
