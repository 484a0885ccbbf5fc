"""How far back a local attention layer sees."""

from math import gcd
from typing import NamedTuple


class AttentionWindow(NamedTuple):
    """A window of `size` keys up to the query's own or, if `chunked`, the query's own block."""

    size: int
    chunked: bool = False

    def first_visible(self, position: int) -> int:
        if self.chunked:
            return position - position % self.size
        return max(0, position - self.size + 1)

    def most_pages(self, page_size: int, ahead: int = 0) -> int:
        """Return the most pages that one query's keys, and `ahead` later tokens, can lie in."""
        worst_offset = page_size - (gcd(self.size, page_size) if self.chunked else 1)
        return -(-(worst_offset + self.size + ahead) // page_size)
