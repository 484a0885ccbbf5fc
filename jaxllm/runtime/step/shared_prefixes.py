"""Finds a step's sequences that begin with the same pages, so that attention reads those once."""

import numpy as np

from jaxllm.types.step import Admission, Capacity, Chunk
from pallas_kernels.attention.prefixes import MIN_SHARED_KEYS

_PAGE = np.dtype(np.int32)


class SharedPrefixes:
    """Follows the full pages of each slot's prompt, in a group of layers that keeps them all.

    Two running sequences hold the same page only if the prefix cache found their tokens equal up to
    its end. So then their keys are equal in every other group too.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._page_size, self._groups = capacity.page_size, len(capacity.windows)
        self._is_possible = capacity.windows[0] is None
        self._pages = [b""] * capacity.max_num_seqs
        self._prompt_rows = [0] * capacity.max_num_seqs
        self._with_hits: set[int] = set()
        # By slot: the pages that were last compared, its neighbour's and its own, and the result.
        self._compared: dict[int, tuple[bytes, bytes, int]] = {}

    def admit(self, admission: Admission) -> None:
        slot, cached = admission.slot, admission.cached_pages[:: self._groups]
        self._pages[slot] = np.array(cached, _PAGE).tobytes() if cached else b""
        self._prompt_rows[slot] = len(admission.request.prompt_token_ids) // self._page_size
        has_hit = self._is_possible and len(cached) * self._page_size >= MIN_SHARED_KEYS
        (self._with_hits.add if has_hit else self._with_hits.discard)(slot)

    def record(self, chunk: Chunk) -> None:
        """Note the prompt's pages that a chunk fills."""
        known, first = (
            len(self._pages[chunk.slot]) // _PAGE.itemsize,
            chunk.start // self._page_size,
        )
        end = (chunk.start + len(chunk.token_ids)) // self._page_size
        if known == first < (end := min(end, self._prompt_rows[chunk.slot])):
            filled = chunk.pages[: (end - first) * self._groups : self._groups]
            self._pages[chunk.slot] += np.array(filled, _PAGE).tobytes()

    def may_share(self, chunks: list[Chunk]) -> bool:
        hits = self._with_hits
        return bool(hits) and len(chunks) > 1 and not hits.isdisjoint(c.slot for c in chunks)

    def sort_key(self, chunk: Chunk) -> bytes:
        """Return a key that sorts sequences with a common prefix next to each other."""
        return self._pages[chunk.slot]

    def common_tokens(self, slots: list[int]) -> np.ndarray:
        """Return, for each slot, how many leading tokens share pages with the slot before it."""
        rows, before = [], b""
        for slot in slots:
            own, known = self._pages[slot], self._compared.get(slot)
            if known is None or known[0] is not before or known[1] is not own:
                known = self._compared[slot] = before, own, _count_equal_pages(before, own)
            rows.append(known[2])
            before = own
        return np.array(rows) * self._page_size


def _count_equal_pages(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // _PAGE.itemsize
    differ = np.frombuffer(one, _PAGE, count) != np.frombuffer(other, _PAGE, count)
    return int(differ.argmax()) if differ.any() else count
