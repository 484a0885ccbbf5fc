"""Sets a slot's page tables after a prefix hit. Otherwise each token names its own pages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import jax
import jax.numpy as jnp

from jaxllm.layers.groups import Group


def fill(
    tables: list[jax.Array], groups: Sequence[Group], slot: jax.Array, pages: jax.Array
) -> list[jax.Array]:
    """Return the tables with one slot's pages set, from pages [pages in a row, rows]."""
    filled = []
    for table, group, columns in zip(tables, groups, _columns(groups), strict=True):
        splits = group.shape.splits
        entries = pages[columns].T[..., None] * splits + jnp.arange(splits, dtype=pages.dtype)
        filled.append(table.at[slot].set(entries.ravel()))
    return filled


def _columns(groups: Sequence[Group]) -> list[slice]:
    """Return where each group's pages are in a row."""
    edges = accumulate((group.shape.pieces for group in groups), initial=0)
    return list(starmap(slice, pairwise(edges)))
