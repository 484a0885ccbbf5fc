"""How a flat batch of tokens maps to sequences and their pages."""

from typing import NamedTuple

import jax

from pallas_kernels.attention.schedule import Schedule


class RaggedBatch(NamedTuple):
    """A step's tokens, and where their sequences' pages are.

    A sequence's tokens are adjacent and in order. Padding is last, with slot and position -1.
    """

    slots: jax.Array  # int32 [tokens]: each token's row of the page table
    positions: jax.Array  # int32 [tokens]
    page_table: jax.Array  # int32 [slots, pages per sequence]
    schedule: Schedule | None  # for a GPU, planned for these tokens and the layer's window
    # int32 [tokens]: the last position that each token sees, if not its own. It is no earlier
    # than its own, is in the cache, and never decreases along a sequence. Padding may have any.
    horizons: jax.Array | None = None
