"""Decides whether the KV cache's last pages, its tail, hold packed weights or keys and values."""

from jaxllm.engine.pages import PagePool
from jaxllm.progress import log
from jaxllm.types.step import Capacity

# The copy returns after so many steps that it would have made quicker, during which sequences held
# at most this fraction of the other pages. They would have saved far more than packing costs.
CALM_STEPS, CALM_FRACTION = 1024, 0.875


class TailPolicy:
    """Evicts the packed copy of the weights when pages run short, and restores it when load falls.

    A restore waits until no sequence uses a page of the tail.
    """

    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._pool, self._num_pages = pool, capacity.num_pages
        self._first_page = capacity.num_pages - capacity.tail_pages
        self._small_tokens = capacity.packed_tokens
        self._calm_steps = 0
        self._is_due = False
        self.copy_is_gone = False
        pool.reserve_from(self._first_page)

    def evict_packed(self) -> bool:
        """Give the tail's pages to the KV cache. Returns whether that freed any."""
        self._calm_steps = 0
        gained = self._pool.release_reserved()
        if gained and not self.copy_is_gone:
            self.copy_is_gone = True
            log.info("The packed weights give way to the KV cache, which needs their memory.")
        return gained > 0

    def find_room(self, pages: int) -> bool:
        """Return whether `pages` are free, evicting the packed copy only if that is enough."""
        pool = self._pool
        if pages > pool.num_free and (self.copy_is_gone or pages <= pool.num_unreferenced):
            self.evict_packed()
        return pages <= pool.num_free

    def count_step(self, tokens: int) -> None:
        """Count a step of `tokens` tokens toward restoring the packed copy."""
        if not self.copy_is_gone:
            return
        if self._num_pages - self._pool.num_unreferenced > CALM_FRACTION * self._first_page:
            self._calm_steps = 0
        elif tokens <= self._small_tokens:
            self._calm_steps += 1
            self._is_due = self._calm_steps == CALM_STEPS

    def request_restore(self) -> None:
        """Reserve the tail for the packed copy again. A shortage of pages cancels this."""
        self._pool.reserve_from(self._first_page)

    def restore_if_vacant(self) -> None:
        """Restore the packed copy if no sequence uses the tail.

        Call it before planning a step, since a step may read pages that it has released.
        """
        if self._is_due:  # only now that the last step has written the pages that this evicts
            self._is_due = False
            self.request_restore()
        if self.copy_is_gone and self._pool.num_reserved == self._num_pages - self._first_page:
            self.copy_is_gone = False
            log.info("The packed weights return, as the KV cache can spare their memory.")
