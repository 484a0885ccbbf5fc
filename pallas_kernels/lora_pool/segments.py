"""Groups a step's tokens by adapter, once for all layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.invariance import batch_invariant

RANK_BLOCK = 16  # kernels take this many ranks at a time, and stop at a segment's own
PARTS, SPLITS = 3, 8  # the most that a mailbox has room for
PENDING = -1  # the bits of a NaN


class Owners(NamedTuple):
    """Which adapter each token has, for layers that must group their own inputs."""

    slots: jax.Array  # int32 [tokens]: negative for none
    ranks: jax.Array  # int32 [layers, slots]


class Segments(NamedTuple):
    """Each segment is up to a tile of tokens that share an adapter, or have none."""

    tokens: jax.Array  # int32 [segments, tile]: filled from the left, and then -1
    slots: jax.Array  # int32 [segments]. In a layer of experts, slot * experts + expert.
    ranks: jax.Array  # int32 [layers, segments]: 0 where there is nothing to add
    # For one token: int32 [layers, PARTS, SPLITS, padded rank], the bits of A x in float32. It is
    # scratch that a layer's kernel writes unknown to XLA, so each layer may use it only once.
    # Clearing scratch for each kernel would cost as much as the kernel that this saves.
    mailbox: jax.Array | None


def padded(rank: int) -> int:
    return -(-rank // RANK_BLOCK) * RANK_BLOCK


def tile_for(tokens: int) -> int:
    return 16 if tokens <= 512 or batch_invariant.value else 64


def segment(slots: jax.Array, ranks: jax.Array, max_rank: int) -> Segments:
    """Groups tokens by their slots [tokens], negative for none. `ranks` is [layers, slots]."""
    count, tile, groups = len(slots), tile_for(len(slots)), ranks.shape[1] + 1
    if count == 1:
        tokens, owners = jnp.full((1, tile), -1, jnp.int32).at[0, 0].set(0), slots
    else:
        # A counting sort, in which each group starts a new tile.
        members = slots == jnp.arange(-1, groups - 1)[:, None]
        seen = jnp.cumsum(members, axis=1, dtype=jnp.int32)
        tiles = -(-seen[:, -1] // tile)
        starts = jnp.cumsum(tiles) - tiles
        places = jnp.where(members, starts[:, None] * tile + seen - 1, 0).sum(axis=0)
        most = min(groups, count) + max(0, count - groups) // tile
        tokens = jnp.full(most * tile, -1, jnp.int32)
        tokens = tokens.at[places].set(jnp.arange(count, dtype=jnp.int32), unique_indices=True)
        tokens = tokens.reshape(most, tile)
        owners = jnp.where(tokens[:, 0] < 0, -1, slots[tokens[:, 0]])
    safe = jnp.maximum(owners, 0)
    ranks = jnp.where(owners < 0, 0, ranks[:, safe])
    return Segments(tokens, safe, ranks, _mailbox(ranks, max_rank) if count == 1 else None)


def _mailbox(ranks: jax.Array, max_rank: int) -> jax.Array:
    """Returns a blank mailbox. It depends on ranks [layers, 1], so XLA remakes it in each step."""
    slot_mapping = jnp.where(jnp.arange(padded(max_rank)) < ranks, jnp.int32(PENDING), 0)
    return jnp.tile(slot_mapping[:, None, None], (1, PARTS, SPLITS, 1))
