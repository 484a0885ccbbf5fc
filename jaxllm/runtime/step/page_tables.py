"""The groups' page tables on the devices. Each token names its pages, so no step sends one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import jax
import jax.numpy as jnp

from jaxllm.layers.groups import Group


def record(
    tables: list[jax.Array],
    groups: Sequence[Group],
    page_size: int,
    slots: jax.Array,
    positions: jax.Array,
    slot_mapping: jax.Array,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Return the tables with the tokens' pages in them, and each group's slot mapping [tokens].

    Args:
        slots: int32 [tokens]. That of padding is past the tables' end.
        slot_mapping: int32 [tokens, pages in a row]: page * page_size + the offset in the row.
    """
    updated, mappings = [], []
    for table, group, columns in zip(tables, groups, _columns(groups), strict=True):
        size, mapping = page_size // group.shape.pieces, slot_mapping[:, columns.start]
        if group.shape.pieces > 1:
            piece = positions[:, None] % page_size // size
            page = jnp.take_along_axis(slot_mapping[:, columns], piece, axis=1)[:, 0] // page_size
            mapping = jnp.where(mapping < 0, mapping, page * size + positions % size)
        size //= group.shape.splits
        updated.append(table.at[slots, positions // size].set(mapping // size, mode="drop"))
        mappings.append(mapping)
    return updated, mappings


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
