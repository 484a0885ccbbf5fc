"""Groups a layer's pairs of a token and an expert by the matrices that they take."""

import jax
import jax.numpy as jnp

from pallas_kernels.invariance import batch_invariant
from pallas_kernels.lora_pool.segments import Owners, Segments
from pallas_kernels.target import Gpu


def segment_pairs(owners: Owners, experts: jax.Array, held: int, gpu: Gpu | None) -> Segments:
    """Groups pairs into segments by adapter and expert.

    For experts [tokens, choices], each one of `held` or -1. Those of -1 may be left out.
    """
    slots, last = owners.slots[:, None], owners.ranks.shape[1] * held
    keys = jnp.where(experts < 0, -1, jnp.where(slots < 0, last, slots * held + experts)).ravel()
    tile = 16 if len(keys) <= 32 * held or batch_invariant.value else 64
    if len(experts) == 1:  # no two of its pairs share an expert
        pairs = jnp.where(jnp.arange(tile) == 0, jnp.arange(len(keys))[:, None], -1)
    elif gpu is None:
        pairs, keys = _group(keys, last + 1, tile)
    else:
        from pallas_kernels.moe.triton import group

        pairs, keys = group(keys, last + 1, tile, gpu)
    adapted = (pairs[:, 0] >= 0) & (keys >= 0) & (keys < last)
    ranks = jnp.where(adapted, owners.ranks.at[:, keys // held].get(mode="clip"), 0)
    return Segments(pairs.astype(jnp.int32), keys, ranks, None)


def _group(keys: jax.Array, groups: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Returns the pairs [tiles, tile], with each group in tiles of its own, and the tiles' keys."""
    count, order = len(keys), jnp.argsort(keys).astype(jnp.int32)
    most, ordered = min(count, count // tile + groups), keys[order]
    lanes = (jnp.arange(count) - jnp.searchsorted(ordered, ordered)) % tile
    tiles = jnp.where(ordered < 0, most, jnp.cumsum((lanes == 0) & (ordered >= 0)) - 1)
    pairs = jnp.full((most, tile), -1, jnp.int32).at[tiles, lanes].set(order, mode="drop")
    return pairs, keys[pairs[:, 0]]
