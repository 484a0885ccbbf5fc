"""Finds the ranges of keys that adjacent sequences share, so that each is read once."""

from typing import NamedTuple

import numpy as np

# Fewer keys stay in the L2 cache anyway, and gain less than the partial results cost.
MIN_SHARED_KEYS = 256


class SharedRange(NamedTuple):
    first_run: int
    end_run: int
    first_key: int
    end_key: int


def shared_ranges(common: np.ndarray, levels: int) -> list[list[SharedRange]]:
    """Returns the prefix tree by level. Runs n - 1 and n share their first `common[n]` keys.

    A run is in at most one range of a level, and each of its ranges starts where its last ended.
    """
    tree: list[list[SharedRange]] = [[] for _ in range(levels)]
    lengths = common.tolist()
    pending = [(0, len(lengths), 0, 0)] if levels else []
    while pending:
        first, end, covered, level = pending.pop()
        length = min(lengths[first + 1 : end], default=0)
        if length >= covered + MIN_SHARED_KEYS:
            tree[level].append(SharedRange(first, end, covered, length))
            covered, level = length, level + 1
        if level < levels:
            cuts = [n for n in range(first + 1, end) if lengths[n] < covered + MIN_SHARED_KEYS]
            branches = zip([first, *cuts], [*cuts, end], strict=True)
            pending += [(a, b, covered, level) for a, b in branches if b - a > 1]
    return [ranges for ranges in tree if ranges]
