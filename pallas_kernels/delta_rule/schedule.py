"""Where each sequence's recurrent state is read and written in a step, planned on the host.

A step's tokens are runs, one for each sequence, with the runs of one token first. The schedule is
int32 [tokens, COLUMNS], and all zeros is a step of padding.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

BLOCK = 64  # the most tokens that the chunked form takes at once
# Runs of up to so many are taken a token at a time. Draft tokens each have a snapshot, which would
# end a block.
SHORT = 16
NO_ROW = -1

# Of each token: its run's rows and length, its place in the run, and a row for the state after it.
SOURCE, TARGET, LENGTH, OFFSET, SNAPSHOT = range(5)
# A list of the blocks of the runs of more than SHORT tokens. A block never passes a snapshot.
BLOCK_START, BLOCK_SIZE = range(5, 7)
NUM_BLOCKS, NUM_RUNS = range(7, 9)  # in the first row: the counts of those blocks and runs
# From a run's first token on: a list of where its snapshots are, and that list's length.
SNAPSHOT_AFTER, NUM_SNAPSHOTS = range(9, 11)
# A list of the runs' first tokens: short runs, long ones, and then single tokens. Two counts of it.
RUN_START, NUM_SHORT_RUNS, NUM_ALL_RUNS = range(11, 14)
COLUMNS = 14


class Run(NamedTuple):
    """Consecutive tokens of one sequence. No other run may read or write a row that it writes."""

    length: int
    source: int  # the row with the state before it, or NO_ROW at the start of a sequence
    target: int  # the row for the state after it
    snapshots: Sequence[tuple[int, int]] = ()  # in order: after so many tokens, copy it to a row


def plan(runs: Sequence[Run], tokens: int) -> np.ndarray:
    """Return the schedule of these runs, padded to `tokens`."""
    table = np.zeros((tokens, COLUMNS), np.int32)
    singles = [
        (source, target, 1, 0, snapshots[0][1] if snapshots else NO_ROW)
        for length, source, target, snapshots in runs
        if length == 1
    ]
    first = len(singles)
    table[:first, :BLOCK_START] = np.reshape(singles, (first, BLOCK_START))
    blocks: list[tuple[int, int]] = []
    shorts: list[int] = []
    longs: list[int] = []
    for length, source, target, snapshots in runs[first:]:
        assert length > 1, "Runs of one token come first."
        own = table[first : first + length]
        own[:, :BLOCK_START] = source, target, length, 0, NO_ROW
        own[:, OFFSET] = np.arange(length)
        own[0, NUM_SNAPSHOTS] = len(snapshots)
        for number, (count, row) in enumerate(snapshots):
            own[number, SNAPSHOT_AFTER], own[count - 1, SNAPSHOT] = count, row
        if length > SHORT:
            for start, end in pairwise([0, *(count for count, _ in snapshots), length]):
                blocks += [(first + at, min(BLOCK, end - at)) for at in range(start, end, BLOCK)]
        (longs if length > SHORT else shorts).append(first)
        first += length
    table[: len(blocks), [BLOCK_START, BLOCK_SIZE]] = np.reshape(blocks, (-1, 2))
    table[0, [NUM_BLOCKS, NUM_RUNS]] = len(blocks), len(longs)
    table[: len(runs), RUN_START] = [*shorts, *longs, *range(len(singles))]
    table[0, [NUM_SHORT_RUNS, NUM_ALL_RUNS]] = len(shorts), len(runs)
    return table
