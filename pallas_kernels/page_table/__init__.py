"""Writes the pages that a step's tokens name into the page tables of all KV cache groups."""

from collections.abc import Sequence

import jax

from pallas_kernels.page_table import reference
from pallas_kernels.target import Gpu


def record_pages(
    tables: Sequence[jax.Array],
    slots: jax.Array,
    positions: jax.Array,
    slot_mapping: jax.Array,
    *,
    shapes: Sequence[tuple[int, int]],
    page_size: int,
    gpu: Gpu | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the tables with the tokens' pages in them, and each group's slot mapping [tokens].

    Args:
        tables: for each group, int32 [slots, pages].
        slots: int32 [tokens]. That of padding is negative, and changes no table.
        positions: int32 [tokens].
        slot_mapping: int32 [tokens, pages in a row]: page * page_size + the offset in the row.
        shapes: for each group, how many of a row's pages it has, and how many pages its table
            sees in each of those.
    """
    arguments = (tables, slots, positions, slot_mapping, shapes, page_size)
    if gpu is None:
        return reference.record_pages(*arguments)
    from pallas_kernels.page_table import triton

    return triton.record_pages(*arguments, gpu)
