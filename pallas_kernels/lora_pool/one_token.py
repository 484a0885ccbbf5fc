"""An adapter for one token, inside the linear kernel, which is faster than a kernel of its own.

The first programs of the launch compute A x and post it to the mailbox. Each of the others streams
its rows of the weight meanwhile, then collects A x and multiplies it by its own columns of B.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pallas_kernels.lora_pool import segments
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.lora_pool.pool import BLOCK, Sizes, locate, look_up, sizes
from pallas_kernels.lora_pool.segments import RANK_BLOCK

_PENDING, _PARTS, _SPLITS = map(tl.constexpr, (segments.PENDING, segments.PARTS, segments.SPLITS))
_NAN_BITS = tl.constexpr(0x7FFFFFFF)
# GPUs start programs in order, but do not promise it. After this many looks at the mailbox, a
# program takes on the missing work itself, so no order can hang.
PATIENCE = 1000


class Tasks(NamedTuple):
    """How A x is divided among programs.

    A task is one split of the inputs, for one part and for every `rows`-th row of A.
    """

    total: int
    rows: int
    columns: int  # loaded at a time
    patience: int


def divide(adapters: Adapters) -> tuple[Sizes, Tasks]:
    columns = min(2048, triton.next_power_of_2(adapters.inputs))
    splits = min(segments.SPLITS, triton.cdiv(adapters.inputs, columns))
    rows = min(adapters.padded_rank, 4 * RANK_BLOCK)
    count = rows * len(adapters.outputs) * splits
    return sizes(adapters, splits), Tasks(count, rows, columns, PATIENCE)


@triton.jit
def find(mailbox, adapters, SIZES: tl.constexpr):
    """Returns the layer's first A, its rank, and its entries in the mailbox."""
    a, rank = locate(adapters, 0, 1, SIZES)
    return a, rank, mailbox + look_up(adapters[3] + 1) * (_PARTS * _SPLITS * SIZES.padded_rank)


@triton.jit
def post(task, x, norm, found, SIZES: tl.constexpr, TASKS: tl.constexpr):
    """Posts one task's part of A x. It applies the norm's weight, but not the norm's factor."""
    a, rank, slot_mapping = found
    part, split = task // TASKS.rows % SIZES.parts, task // TASKS.rows // SIZES.parts
    slot_mapping += (part * _SPLITS + split) * SIZES.padded_rank
    width: tl.constexpr = TASKS.columns
    for row in range(task % TASKS.rows, rank, TASKS.rows):
        pointers = a + tl.cast(row, tl.int64) * SIZES.lora_pool_columns + part * SIZES.inputs
        total = tl.zeros((width,), tl.float32)
        for start in range(0, SIZES.inputs, SIZES.splits * width):
            columns = start + split * width + tl.arange(0, width)
            inside = columns < SIZES.inputs
            inputs = tl.load(x + columns, inside, 0.0).to(tl.float32)
            if norm is not None:
                inputs *= tl.load(norm + columns, inside, 0.0).to(tl.float32)
            total += tl.load(pointers + columns, inside, 0.0).to(tl.float32) * inputs
        bits = tl.sum(total).to(tl.int32, bitcast=True)
        tl.atomic_xchg(
            slot_mapping + row, tl.where(bits == _PENDING, _NAN_BITS, bits), sem="relaxed"
        )


@triton.jit
def _lanes(block, SIZES: tl.constexpr):
    """Returns lane numbers.

    One for each thread, or Triton has every thread load them all and runs out of registers.
    """
    lanes = tl.arange(0, _SPLITS * BLOCK)[None, :]
    splits, rows = lanes // BLOCK, lanes % BLOCK + block
    return splits, rows, (splits < SIZES.splits) & (rows < SIZES.max_rank)


@triton.jit
def load_b(found, outputs, block, SIZES: tl.constexpr):
    """Loads a block of B's ranks for `outputs` [rows, 1], without waiting for the rank."""
    _, rows, live = _lanes(block, SIZES)
    b = found[0] + SIZES.parts * SIZES.inputs + outputs
    return tl.load(b + rows.to(tl.int64) * SIZES.lora_pool_columns, live, 0.0)


@triton.jit
def _fold(values, LANES: tl.constexpr):
    return tl.sum(values.reshape(values.shape[0], LANES, values.shape[1] // LANES), axis=2)


@triton.jit
def add_term(total, b, outputs, x, norm, found, SIZES: tl.constexpr, TASKS: tl.constexpr):
    """Adds B A x to `total` [rows, any], before its columns are summed. `b` is B's first block."""
    # Each thread adds up its own values first, so that one sum across threads serves both.
    lanes: tl.constexpr = min(total.shape[1], b.shape[1])
    total = _fold(total, lanes)
    part = tl.where(outputs < SIZES.first, 0, 1 + (outputs - SIZES.first) // SIZES.other)
    _, rank, first_cell = found
    for block in range(0, rank, BLOCK):
        splits, rows, live = _lanes(block, SIZES)
        slot_mapping = first_cell + (part * _SPLITS + splits) * SIZES.padded_rank + rows
        # An entry changes only once, so a cached copy is either right or pending.
        bits, looks = tl.load(slot_mapping, live, 0, eviction_policy="evict_last"), 0
        while tl.max((bits == _PENDING).to(tl.int32)) != 0:
            if looks >= TASKS.patience:
                post(looks % TASKS.total, x, norm, found, SIZES, TASKS)
            bits, looks = tl.load(slot_mapping, live, 0, volatile=True), looks + 1
        total += _fold(bits.to(tl.float32, bitcast=True) * b.to(tl.float32), lanes)
        if SIZES.max_rank > BLOCK and rank > block + BLOCK:
            b = load_b(found, outputs, block + BLOCK, SIZES)
    return total
