"""Allocates the KV cache's pages to sequences, and finds and caches their prefixes."""

from jaxllm.engine.kv_events import KVEventLog
from jaxllm.engine.pages import PagePool
from jaxllm.engine.routed_experts import RoutedExperts
from jaxllm.engine.sequence import Run, Sequence
from jaxllm.types.step import NO_PAGE, Capacity


class KVCacheManager:
    """Keeps each sequence's pages for every group of layers, all from one pool.

    A group with an attention window keeps only the pages inside it. Lists of pages are in rows of
    one page for each group, as `Capacity` describes.
    """

    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self.pool = pool
        self.events: KVEventLog | None = None
        self.routes = RoutedExperts(capacity, capacity.routes) if capacity.routes else None
        self._capacity, self._page_size, self._windows = (
            capacity,
            capacity.page_size,
            capacity.windows,
        )
        self._num_groups = len(self._windows)
        self._local = [group for group, window in enumerate(self._windows) if window]
        self._tags = [b"+" * group for group in range(self._num_groups)]  # to tell their keys apart

    @property
    def free_rows(self) -> int:
        return self.pool.num_free // self._num_groups

    def find(self, sequence: Sequence, rows: int) -> list[int]:
        """Return the pages of the sequence's longest cached prefix, of at most `rows` rows.

        A prefix is a hit if each group has the pages that are visible from its end.
        """
        if self.routes:
            rows = self.routes.count_cached(sequence, rows)
        found: list[list[int]] = []  # for each group so far
        while (group := len(found)) < self._num_groups:
            first, tag = self._first_row(group, rows * self._page_size), self._tags[group]
            keys = sequence.page_keys(first, rows)
            seen = self.pool.find((key + tag for key in keys) if tag else keys)
            # Any prefix that passes a missing page would see it. A shorter one sees earlier pages.
            if first + len(seen) < rows and self._windows[group]:
                del found[self._local[0] :]
            else:
                found.append([NO_PAGE] * first + seen)
            rows = first + len(seen)
        pages = [NO_PAGE] * (rows * self._num_groups)
        for group, column in enumerate(found):
            pages[group :: self._num_groups] = column[:rows]
        return pages if any(page != NO_PAGE for page in pages) else []

    def visible_after(self, rows: int) -> list[tuple[int, int]]:
        """Return the row and the group of each page that a hit of so many rows needs, in order."""
        firsts = [self._first_row(at, rows * self._page_size) for at in range(self._num_groups)]
        return [(row, at) for row in range(rows) for at, first in enumerate(firsts) if row >= first]

    def key_in(self, group: int, row_key: bytes) -> bytes:
        """Return the pool's key for one group's page of a row."""
        return row_key + self._tags[group]

    def cost(self, length: int, cached: list[int]) -> int:
        """Return the most free pages that a sequence needs to get from `cached` to `length`."""
        pages_for = self._capacity.pages_for
        if not cached:
            return pages_for(length)
        new = pages_for(length - len(cached) // self._num_groups * self._page_size)
        return min(pages_for(length), new + self.pool.count_free(self._held(cached)))

    def start(self, sequence: Sequence, slot: int, cached: list[int]) -> Run:
        """Take references to the `cached` pages, and return a run that starts after them."""
        self.pool.acquire(self._held(cached))
        rows = len(cached) // self._num_groups
        run = Run(
            sequence,
            slot,
            pages=list(cached),
            last_row=[],
            first_rows=[
                self._first_row(group, rows * self._page_size) for group in range(self._num_groups)
            ],
            num_cached_rows=rows,
            num_scheduled=rows * self._page_size,
        )
        if self.routes:
            self.routes.start(run)
        return run

    def grow(self, run: Run) -> None:
        """Allocate one more row of pages to the run."""
        run.last_row = [self.pool.allocate() for _ in self._windows]
        run.pages += run.last_row

    def reach(self, run: Run) -> int:
        """Return how many tokens the run could hold if it took every free page."""
        return (len(run.pages) // self._num_groups + self.free_rows) * self._page_size

    def extend(self, run: Run, end: int) -> list[int]:
        """Allocate pages for `end` tokens, and return those that the new tokens are written to."""
        self.grow_to(run, end)
        return run.pages[run.num_scheduled // self._page_size * self._num_groups :]

    def grow_to(self, run: Run, end: int) -> list[int]:
        """Allocate pages for `end` tokens, and return the new ones."""
        had = len(run.pages)
        for _ in range(had // self._num_groups, -(-end // self._page_size)):
            self.grow(run)
        return run.pages[had:]

    def trim(self, run: Run) -> None:
        """Free the pages that hold only rejected draft tokens."""
        kept = -(-(run.num_scheduled + run.slack) // self._page_size) * self._num_groups
        self.pool.release(run.pages[kept:])
        del run.pages[kept:]
        run.last_row = run.pages[-self._num_groups :]

    def cache(self, run: Run, num_tokens: int) -> None:
        """Add the full pages of the run's first `num_tokens` tokens to the prefix cache."""
        keys = run.sequence.page_keys(run.num_cached_rows, num_tokens // self._page_size)
        for row, key in enumerate(keys, run.num_cached_rows):
            if self.routes:
                self.routes.cache(run, row, key, is_new=not self.pool.find([key]))
            for group, tag in enumerate(self._tags):
                page = run.pages[row * self._num_groups + group]
                if page != NO_PAGE and self.pool.cache(page, key + tag) and self.events:
                    self.events.computed(key + tag, run.sequence, row, group)
            run.num_cached_rows = row + 1

    def free_outside_windows(self, run: Run) -> None:
        """Release the pages that have left their group's window. Cached ones can still be hit."""
        for group in self._local:
            old, new = run.first_rows[group], self._first_row(group, run.num_scheduled)
            if old < new:
                unseen = slice(
                    old * self._num_groups + group, new * self._num_groups, self._num_groups
                )
                self.pool.release(run.pages[unseen])
                run.pages[unseen] = [NO_PAGE] * (new - old)
                run.first_rows[group] = new

    def uncache(self, run: Run) -> None:
        """Remove the run's pages from the prefix cache."""
        self.pool.uncache(self._held(run.pages))

    def uncache_all(self) -> None:
        if self.events:
            self.events.cleared()
        if self.routes:
            self.routes.clear()
        self.pool.uncache_all()

    def release(self, run: Run) -> None:
        self.pool.release(self._held(run.pages))
        if self.routes:
            self.routes.release(run)

    def _first_row(self, group: int, position: int) -> int:
        window = self._windows[group]
        return window.first_visible(position) // self._page_size if window else 0

    def _held(self, pages: list[int]) -> list[int]:
        return [page for page in pages if page != NO_PAGE] if self._local else pages
