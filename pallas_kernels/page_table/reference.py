"""The page tables' update in XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def record_pages(
    tables: Sequence[jax.Array],
    slots: jax.Array,
    positions: jax.Array,
    slot_mapping: jax.Array,
    shapes: Sequence[tuple[int, int]],
    page_size: int,
) -> tuple[list[jax.Array], list[jax.Array]]:
    updated, mappings = [], []
    for table, (pieces, splits) in zip(tables, shapes, strict=True):
        own, slot_mapping = slot_mapping[:, :pieces], slot_mapping[:, pieces:]
        size, mapping = page_size // pieces, own[:, 0]
        if pieces > 1:
            piece = positions[:, None] % page_size // size
            page = jnp.take_along_axis(own, piece, axis=1)[:, 0] // page_size
            mapping = jnp.where(mapping < 0, mapping, page * size + positions % size)
        size //= splits
        rows = jnp.where(slots < 0, len(table), slots)  # a negative index would wrap
        updated.append(table.at[rows, positions // size].set(mapping // size, mode="drop"))
        mappings.append(mapping)
    return updated, mappings
