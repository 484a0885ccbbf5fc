"""What the chunked forms of the delta rule and Mamba-2 share: convolution, and a run's pieces."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule import schedule as columns_of
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    LENGTH,
    NUM_SHORT_RUNS,
    SNAPSHOT,
    SOURCE,
    TARGET,
    keep_inputs,
    silu,
)

BLOCK = tl.constexpr(columns_of.BLOCK)
BLOCK_START, BLOCK_SIZE = tl.constexpr(columns_of.BLOCK_START), tl.constexpr(columns_of.BLOCK_SIZE)
RUN_START = tl.constexpr(columns_of.RUN_START)
NUM_BLOCKS = tl.constexpr(columns_of.NUM_BLOCKS)
SNAPSHOT_AFTER = tl.constexpr(columns_of.SNAPSHOT_AFTER)
NUM_SNAPSHOTS = tl.constexpr(columns_of.NUM_SNAPSHOTS)

SLICE = 64  # of a matrix's columns, which are independent. It is the rows of a product on Hopper.
RUNS_AT_ONCE = 4  # programs loop over the others, as most steps have few and idle ones cost time


@triton.jit
def convolved(
    x, taps, channel, recent, offsets, real, has_past, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr, biases=None,
):  # fmt: skip
    """Return [BLOCK, TILE] for the tokens at `offsets` [BLOCK, 1] of the run that starts at x."""
    columns = tl.arange(0, TILE)[None, :]
    inside, y = real & (columns < DIM), tl.zeros([BLOCK, TILE], tl.float32)
    # All taps in one load. Tap by tap, every thread would gather its own from many cache lines.
    own, ages = tl.arange(0, TILE)[:, None], tl.arange(0, triton.next_power_of_2(TAPS))[None, :]
    weights = tl.load(taps + (channel + own) * TAPS + ages, (own < DIM) & (ages < TAPS), 0.0)
    for tap in tl.static_range(TAPS):
        at = offsets - (TAPS - 1) + tap
        new, old = x + channel + at.to(tl.int64) * STRIDE, recent + (offsets + tap) * WIDTH
        exists = inside & ((at >= 0) | has_past)
        inputs = tl.load(tl.where(at >= 0, new, old) + columns, exists, 0.0)
        y += inputs.to(tl.float32) * tl.sum(tl.where(ages == tap, weights, 0.0), 1)[None, :]
    if biases is not None:
        y += tl.load(biases + channel + columns, columns < DIM, 0.0)
    return silu(y)


@triton.jit
def first_token_of(schedule, run):
    """Return the first token of one of the long runs."""
    return tl.load(schedule + (tl.load(schedule + NUM_SHORT_RUNS) + run) * COLUMNS + RUN_START)


@triton.jit
def end_of_piece(entry, piece):
    """Return a run's tokens up to a snapshot, and its row. After the last, those of its end."""
    is_snapshot = piece < tl.load(entry + NUM_SNAPSHOTS)
    count = tl.load(entry + tl.where(is_snapshot, piece * COLUMNS + SNAPSHOT_AFTER, LENGTH))
    return count, tl.load(entry + tl.where(is_snapshot, (count - 1) * COLUMNS + SNAPSHOT, TARGET))


@triton.jit
def keep_run_inputs(
    x, schedule, recent, head, first, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    EXTRA: tl.constexpr = 0,
):  # fmt: skip
    """Write the convolution's inputs at each of a run's snapshots, and then at its end."""
    entry = schedule + first * COLUMNS
    source = tl.load(entry + SOURCE)
    own = x + first.to(tl.int64) * (2 * KEY_HEADS * K + 2 * HEADS * V + EXTRA)
    for piece in tl.range(tl.load(entry + NUM_SNAPSHOTS) + 1, num_stages=1):
        count, row = end_of_piece(entry, piece)
        keep_inputs(
            own, recent, head, source, row, count, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, EXTRA
        )
