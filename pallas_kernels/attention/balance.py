"""Cuts long tasks into pieces and orders them, so that all of the GPU is busy until the end.

Times are in the time that one row takes for one key in a wide tile, as measured on an H100.
"""

import heapq
from typing import NamedTuple

import numpy as np

from pallas_kernels.attention.schedule import MAX_WAVES, ScheduleFormat

# Of a key in a narrow tile: for each byte of a value when all programs read, and when few do.
_READ_TIME, _MIN_NARROW_TIME = 70, 50
_WIDEN_TIME = 35  # of an FP8 key, for a wide tile
_START_TIME = 2**20  # of a task or a merge, times the head's size
_MERGE_TIME, _PART_TIME = 300, 96  # to merge a row, and to store and read each of its parts
_EVEN_ENOUGH = 1.1
# Decodes stay whole if none has more keys than so many times a wave's share.
_MAX_WHOLE_DECODE = 2


class Pieces(NamedTuple):
    """Pieces of tasks, the slowest first. All are [pieces], and count tiles of keys."""

    tasks: np.ndarray  # the index of the task that each is a piece of
    ordinals: np.ndarray  # which piece
    begins: np.ndarray
    lengths: np.ndarray


def cut_tasks(
    form: ScheduleFormat,
    begins: np.ndarray,
    lengths: np.ndarray,
    counts: np.ndarray,
    is_wide: np.ndarray,
) -> Pieces:
    """Cuts tasks of `counts` tokens and `lengths` tiles of keys. Like tasks are cut alike."""
    if form.invariant:
        return _whole(begins, lengths, lengths)
    if not is_wide.any():
        return _cut_narrow(form, begins, lengths)

    tile_times, start = _tile_times(form, lengths, is_wide), _START_TIME // form.heads.padded_dim
    times = lengths * tile_times
    best = _whole(begins, lengths, times)
    if times.max() <= start:  # a merge takes longer than cutting could save
        return best
    total, count = int(times.sum()), len(lengths)

    def end_of(pieces: Pieces) -> int:
        return _end_time((pieces.lengths * tile_times[pieces.tasks] + start).tolist(), form.wave)

    least, good = end_of(best), _EVEN_ENOUGH * (total + start * count) / form.wave + start
    for programs in range(form.wave // 2, MAX_WAVES * form.wave + 1, -(-form.wave // 2)):
        splits = np.clip(times * programs // total, 1, lengths)
        if least <= good or (splits - 1).sum() > max(form.wave, form.programs - len(lengths)):
            break
        if count < (count := int(splits.sum())):
            pieces = _cut(begins, lengths, splits, tile_times)
            merging = (counts * (_MERGE_TIME + splits * _PART_TIME))[splits > 1].sum()
            time = end_of(pieces) + start + int(merging) * form.heads.group // form.wave
            if time < least:
                best, least = pieces, time
    return best


def _cut_narrow(form: ScheduleFormat, begins: np.ndarray, lengths: np.ndarray) -> Pieces:
    """Cuts only outsized tasks: when some programs end, the others read that much faster."""
    total = int(lengths.sum())
    if lengths.max(initial=0) * form.wave <= _MAX_WHOLE_DECODE * total:
        return _whole(begins, lengths, lengths)
    splits = -(-lengths // -(-total // form.wave))
    # More would keep their merge longer than they save.
    splits = np.minimum(splits, np.sqrt(lengths * form.tiling.merge_parts).astype(splits.dtype))
    return _cut(begins, lengths, splits, np.ones_like(lengths))


def _tile_times(form: ScheduleFormat, lengths: np.ndarray, is_wide: np.ndarray) -> np.ndarray:
    """Returns each task's time for a tile. Narrow ones read faster while wide ones multiply."""
    narrow, wide, heads = form.tiling.narrow, form.tiling.wide, form.heads
    assert narrow and wide
    wide_time = wide.keys * (wide.rows + _WIDEN_TIME * heads.fp8)
    hidden = wide_time * int(lengths[is_wide].sum()) // max(1, int(lengths[~is_wide].sum()))
    read_time = narrow.keys * _READ_TIME * (1 if heads.fp8 else heads.itemsize)
    return np.where(is_wide, wide_time, max(narrow.keys * _MIN_NARROW_TIME, read_time - hidden))


def _whole(begins: np.ndarray, lengths: np.ndarray, times: np.ndarray) -> Pieces:
    order = _in_order(begins, times)
    return Pieces(order, np.zeros(len(order), int), begins[order], lengths[order])


def _cut(
    begins: np.ndarray, lengths: np.ndarray, splits: np.ndarray, tile_times: np.ndarray
) -> Pieces:
    tasks, ordinals = repeat_indices(splits)
    lengths, splits = lengths[tasks], splits[tasks]
    skipped = lengths * ordinals // splits
    begins, lengths = begins[tasks] + skipped, lengths * (ordinals + 1) // splits - skipped
    order = _in_order(begins, lengths * tile_times[tasks])
    return Pieces(tasks[order], ordinals[order], begins[order], lengths[order])


def _in_order(begins: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Sorts the slowest first. Those that read the same keys start together, for the L2 cache."""
    return np.lexsort((begins, -times))


def _end_time(times: list[int], at_once: int) -> int:
    """Returns when the last piece ends, if each starts as soon as there is room."""
    ends = times[:at_once]
    heapq.heapify(ends)
    for time in times[at_once:]:
        heapq.heapreplace(ends, ends[0] + time)
    return max(ends)


def repeat_indices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeats each index `counts` times. Returns the indices, and which repeat each one is."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]
