"""The pages of the KV cache: who holds them, and which tokens they are known to contain."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np


class PagePool:
    """Counts the holders of each page. A published page stays findable until it is reused."""

    def __init__(self, num_pages: int) -> None:
        # An array, as hundreds of sequences may let go of a long prefix at once.
        self._ref_counts = np.zeros(num_pages, np.int32)
        self._empty = list(reversed(range(num_pages)))  # free, and of no use to anyone
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but published, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._limit = num_pages  # pages from here on are neither handed out nor published
        self._reserved: list[int] = []  # those of them that nobody holds

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_reserved(self) -> int:
        return len(self._reserved)

    @property
    def num_unreferenced(self) -> int:
        return self.num_free + self.num_reserved

    def reserve_from(self, first: int) -> None:
        """Take the last pages out of use. Those that are held follow as they are given back."""
        self._limit = first
        self.uncache(range(first, len(self._ref_counts)))
        self._reserved += [page for page in self._empty if page >= first]
        self._empty = [page for page in self._empty if page < first]

    def release_reserved(self) -> int:
        """Returns how many pages that frees. They are taken after the other blank ones."""
        freed, self._reserved, self._limit = self._reserved, [], len(self._ref_counts)
        self._empty[:0] = freed
        return len(freed)

    def allocate(self) -> int:
        """Take a page to write to, evicting a published one only if no other is free."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Give back a sequence's pages. Its tail, useless without its head, is evicted first."""
        if not pages:
            return
        index = _as_index(pages)
        self._ref_counts[index] -= 1
        for page in reversed(self._unreferenced(index)):
            if page in self._key_of:
                self._evictable[page] = None
            else:
                (self._empty if page < self._limit else self._reserved).append(page)

    def cache(self, page: int, key: bytes) -> None:
        """Offer a full page, which will never be written again, to later sequences."""
        if page < self._limit and self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The published pages for the longest leading run of `keys`."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def count_free(self, pages: list[int]) -> int:
        """How many of these published pages nobody holds."""
        return len(self._unreferenced(_as_index(pages)))

    def acquire(self, pages: list[int]) -> None:
        """Hold published pages, to read only."""
        index = _as_index(pages)
        for page in self._unreferenced(index):
            del self._evictable[page]
        self._ref_counts[index] += 1

    def uncache(self, pages: Iterable[int]) -> None:
        """Stop offering these pages. Their holders keep them."""
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
            if page in self._evictable:
                del self._evictable[page]
                self._empty.append(page)

    def uncache_all(self) -> None:
        self.uncache(list(self._key_of))

    def _unreferenced(self, index: np.ndarray) -> list[int]:
        return index[self._ref_counts[index] == 0].tolist()


def _as_index(pages: list[int]) -> np.ndarray:
    return np.frombuffer(array("Q", pages), np.int64)  # three times as quick as np.array
