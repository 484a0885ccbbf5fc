"""The batch sizes that get a program. A step is padded to the next one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def _sizes(limit: int, after: Callable[[int], int]) -> list[int]:
    sizes = [1]
    while sizes[-1] < limit:
        sizes.append(min(after(sizes[-1]), limit))
    return sizes


def token_buckets(limit: int, on_gpu: bool) -> list[int]:
    """Return the token counts that steps are padded to.

    On a GPU, padding is nearly free up to 64 tokens, and beyond 128 wastes under a fifth.
    """
    if not on_gpu:  # compiling is what a CPU's user waits for
        return _sizes(limit, lambda size: 4 * size)
    return _sizes(limit, lambda size: size + min(size, max(32, 1 << size.bit_length() >> 3)))


def row_buckets(limit: int, on_gpu: bool) -> list[int]:
    """Return the row counts that the output head is padded to.

    The head is bound by reading its weights, up to a few hundred rows.
    """
    return _sizes(limit, lambda size: 2 * size if on_gpu and size >= 16 else 4 * size)


def at_least(least: int, buckets: list[int]) -> list[int]:
    return [size for size in buckets if size >= least] or [least]


def bucket_for(count: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, count)]
