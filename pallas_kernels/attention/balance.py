"""Cuts long tasks into pieces and deals them to a kernel's programs, so that all end together."""

import heapq
from typing import NamedTuple

import numpy as np

from pallas_kernels.attention.schedule import MAX_WAVES, Kernel

# In the time of a tile of keys: starting a task, and merging a prefill kernel's partial results.
_TASK_COST, _MERGE_COST = 1, 4
_MERGES = 4  # of one token each, that a program makes in that time
_EVEN_ENOUGH = 1.1
# Decodes stay whole if none has more keys than so many times a wave's share.
_MAX_WHOLE_DECODE = 2


class Pieces(NamedTuple):
    """Pieces of tasks, the longest first. All are [pieces], and count tiles of keys."""

    tasks: np.ndarray  # the index of the task that each is a piece of
    ordinals: np.ndarray  # which piece
    begins: np.ndarray
    lengths: np.ndarray


def cut_decodes(
    kernel: Kernel, begins: np.ndarray, lengths: np.ndarray, parts_at_once: int
) -> Pieces:
    """Cuts long decode tasks, so that many programs are reading until the end."""
    total, splits = int(lengths.sum()), np.ones_like(lengths)
    if lengths.max(initial=0) * kernel.wave > _MAX_WHOLE_DECODE * total:
        splits = -(-lengths // -(-total // kernel.wave))
        # One program merges them, and more would keep it longer than they save.
        splits = np.minimum(splits, np.sqrt(lengths * parts_at_once).astype(splits.dtype))
    return _cut(begins, lengths, splits)


def cut_prefills(
    kernel: Kernel, begins: np.ndarray, lengths: np.ndarray, *, may_split: bool
) -> tuple[Pieces, list[int]]:
    """Cuts prefill tasks finer while that pays. Also returns each piece's successor, or 0."""
    total, best = int(lengths.sum()), _cut(begins, lengths, np.ones_like(lengths))
    good = _EVEN_ENOUGH * (total + _TASK_COST * len(lengths)) / kernel.wave + _MERGE_COST
    (least, successors), count = _deal(best, kernel.wave), len(lengths)
    for waves in range(1, MAX_WAVES + 1):
        if least <= good or not may_split:
            break
        splits = np.clip(lengths.astype(np.int64) * (waves * kernel.wave) // total, 1, lengths)
        if count < (count := int(splits.sum())):
            pieces = _cut(begins, lengths, splits)
            time, following = _deal(pieces, kernel.wave)
            time += _MERGE_COST + int((splits > 1).sum()) * kernel.tokens // (_MERGES * kernel.wave)
            if time < least:
                best, successors, least = pieces, following, time
    return best, successors


def _cut(begins: np.ndarray, lengths: np.ndarray, splits: np.ndarray) -> Pieces:
    tasks, ordinals = repeat_indices(splits)
    lengths, splits = lengths[tasks], splits[tasks]
    skipped = lengths * ordinals // splits
    begins, lengths = begins[tasks] + skipped, lengths * (ordinals + 1) // splits - skipped
    # Pieces that read the same keys start together, and so find them in the L2 cache.
    order = np.lexsort((begins, -lengths))
    return Pieces(tasks[order], ordinals[order], begins[order], lengths[order])


def _deal(pieces: Pieces, programs: int) -> tuple[int, list[int]]:
    """Gives each piece to the program that is free first. Returns the end time and successors."""
    costs = (pieces.lengths + _TASK_COST).tolist()
    free, successors = [*zip(costs, range(programs), strict=False)], [0] * len(costs)
    heapq.heapify(free)
    for piece in range(programs, len(costs)):
        time, last = free[0]
        successors[last] = piece
        heapq.heapreplace(free, (time + costs[piece], piece))
    return max(free, default=(0, 0))[0], successors


def repeat_indices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeats each index `counts` times. Returns the indices, and which repeat each one is."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]
