"""The page tables' update in one kernel. XLA would take a copy and a scatter for each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.target import Gpu

TOKENS = tl.constexpr(128)  # for each program


@dataclass(frozen=True)  # Triton forgets the fields of a named tuple inside another tuple
class Group:
    column: int  # of its first page in a row
    width: int  # of its table
    page_size: int  # tokens in a row
    piece_size: int  # in each of its pages
    entry_size: int  # in what one entry of its table names


@triton.jit
def _floor_divide(x, DIVISOR: tl.constexpr):
    return tl.where(x < 0, x - DIVISOR + 1, x) // DIVISOR


@triton.jit
def page_table_write(
    places, num_tokens, tables, mappings, COLUMNS: tl.constexpr, GROUPS: tl.constexpr
):
    """A row of `places` has a token's slot, its position, and its slot mapping."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    own = places + tl.minimum(tokens, num_tokens - 1) * COLUMNS
    slots, positions = tl.load(own), tl.load(own + 1)
    found = ()  # all are read first, since no load may pass a store
    for index in tl.static_range(len(GROUPS)):
        found += (_mapping(own + 2, positions, GROUPS, index),)  # type: ignore[assignment]
    for index in tl.static_range(len(GROUPS)):
        tl.store(mappings[index] + tokens, found[index], tokens < num_tokens)
        _record(tables[index], slots, positions, found[index], GROUPS, index)


@triton.jit
def _mapping(slot_mapping, positions, GROUPS: tl.constexpr, INDEX: tl.constexpr):
    GROUP: tl.constexpr = GROUPS[INDEX]
    mapping = tl.load(slot_mapping + GROUP.column)
    if GROUP.piece_size < GROUP.page_size:
        offsets = tl.maximum(positions, 0) % GROUP.page_size
        piece = tl.load(slot_mapping + GROUP.column + offsets // GROUP.piece_size)
        start = _floor_divide(piece, GROUP.page_size) * GROUP.piece_size
        mapping = tl.where(mapping < 0, mapping, start + offsets % GROUP.piece_size)
    return mapping


@triton.jit
def _record(table, slots, positions, mapping, GROUPS: tl.constexpr, INDEX: tl.constexpr):
    GROUP: tl.constexpr = GROUPS[INDEX]
    entries = positions // GROUP.entry_size
    inside = (slots >= 0) & (positions >= 0) & (entries < GROUP.width)
    page = _floor_divide(mapping, GROUP.entry_size)
    tl.store(table + slots.to(tl.int64) * GROUP.width + entries, page, inside)


def record_pages(
    tables: Sequence[jax.Array],
    slots: jax.Array,
    positions: jax.Array,
    slot_mapping: jax.Array,
    shapes: Sequence[tuple[int, int]],
    page_size: int,
    gpu: Gpu,
) -> tuple[list[jax.Array], list[jax.Array]]:
    places = jnp.column_stack([slots, positions, slot_mapping])
    columns = accumulate((pieces for pieces, _ in shapes), initial=0)
    groups = tuple(
        Group(column, table.shape[1], page_size, page_size // pieces, page_size // pieces // splits)
        for table, (pieces, splits), column in zip(tables, shapes, columns, strict=False)
    )
    written = triton_launch.launch(
        page_table_write,
        *(places, len(places)),
        updates=[tuple(tables)],
        outputs=[(jax.ShapeDtypeStruct(slots.shape, jnp.int32),) * len(tables)],
        grid=(triton.cdiv(len(places), TOKENS.value),),
        gpu=gpu,
        COLUMNS=places.shape[1],
        GROUPS=groups,
    )
    return written[len(tables) :], written[: len(tables)]
