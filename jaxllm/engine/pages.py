"""The pool of KV cache pages: reference counts, the prefix cache's index, and LRU eviction."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable

import numpy as np

FEW_PAGES = 32  # which are counted sooner without NumPy


class PagePool:
    """Counts the references to each page. A cached page can be found until it is reallocated."""

    def __init__(self, num_pages: int) -> None:
        # An array, as hundreds of sequences may let go of a long prefix at once.
        self._ref_counts = np.zeros(num_pages, np.int32)
        self._empty = list(reversed(range(num_pages)))  # free and not cached
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._limit = num_pages  # pages from here on are neither allocated nor cached
        self._reserved: list[int] = []  # those of them with no reference
        # Each is called with a key as it enters or leaves the prefix cache.
        self.on_cached: Callable[[bytes], None] | None = None
        self.on_uncached: Callable[[bytes], None] | None = None

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_cached(self) -> int:
        return len(self._key_of)

    @property
    def num_reserved(self) -> int:
        return len(self._reserved)

    @property
    def num_unreferenced(self) -> int:
        return self.num_free + self.num_reserved

    def reserve_from(self, first: int) -> None:
        """Take the pages from `first` on out of use. Those in use follow as they are released."""
        self._limit = first
        self.uncache(range(first, len(self._ref_counts)))
        self._reserved += [page for page in self._empty if page >= first]
        self._empty = [page for page in self._empty if page < first]

    def release_reserved(self) -> int:
        """Return the reserved pages to use, after the other empty ones. Returns their number."""
        freed, self._reserved, self._limit = self._reserved, [], len(self._ref_counts)
        self._empty[:0] = freed
        return len(freed)

    def allocate(self) -> int:
        """Return a page to write to, evicting a cached one only if no other is free."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            self._drop_key(page)
        self._ref_counts[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each of a sequence's pages. Its last pages will be evicted first."""
        for page in reversed(self._add_references(pages, -1, report=0)):
            if page in self._key_of:
                self._evictable[page] = None
            else:
                (self._empty if page < self._limit else self._reserved).append(page)

    def cache(self, page: int, key: bytes) -> bool:
        """Cache a full page, which will never be written again. Returns whether its key is new."""
        if page >= self._limit or key in self._page_of:
            return False
        self._page_of[key], self._key_of[page] = page, key
        if self.on_cached:
            self.on_cached(key)
        return True

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the cached pages for the longest prefix of `keys`."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def keys_of(self, pages: list[int]) -> list[bytes]:
        return [self._key_of[page] for page in pages]

    def touch(self, page: int) -> None:
        """Make a cached page the last to be evicted."""
        if page in self._evictable:
            self._evictable.move_to_end(page)

    def count_free(self, pages: list[int]) -> int:
        """Count those of these cached pages that have no reference."""
        return len(self._add_references(pages, 0, report=0))

    def acquire(self, pages: list[int]) -> None:
        """Take a reference to each of these cached pages, for reading only."""
        for page in self._add_references(pages, 1, report=1):
            del self._evictable[page]

    def uncache(self, pages: Iterable[int]) -> None:
        """Remove these pages from the prefix cache. Sequences that use them keep them."""
        for page in pages:
            if page in self._key_of:
                self._drop_key(page)
            if page in self._evictable:
                del self._evictable[page]
                self._empty.append(page)

    def uncache_all(self) -> None:
        self.uncache(list(self._key_of))

    def _drop_key(self, page: int) -> None:
        del self._page_of[key := self._key_of.pop(page)]
        if self.on_uncached:
            self.on_uncached(key)

    def _add_references(self, pages: list[int], change: int, *, report: int) -> list[int]:
        """Change the counts of distinct pages, and return those that then have `report`."""
        if len(pages) <= FEW_PAGES:
            counts = self._ref_counts.data
            for page in pages:
                counts[page] += change
            return [page for page in pages if counts[page] == report]
        index = np.frombuffer(array("Q", pages), np.int64)  # three times as quick as np.array
        self._ref_counts[index] = changed = self._ref_counts[index] + change
        return index[changed == report].tolist()
