"""Decides whether the cache's last pages hold the packed weights, or keys and values."""

from jaxllm.engine.pages import PagePool
from jaxllm.progress import log
from jaxllm.types.step import Capacity

# The copy returns after so many steps that it would have made quicker, during which sequences held
# at most this share of the other pages. Those steps would have saved far more than packing costs.
CALM_STEPS, CALM_FRACTION = 1024, 0.875


class TailPolicy:
    """The copy is in place, or gone, or returning: then it waits for the tail's last holders."""

    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._pool, self._num_pages = pool, capacity.num_pages
        self._first_page = capacity.num_pages - capacity.tail_pages
        self._small_tokens = capacity.packed_tokens
        self._calm_steps = 0
        self.copy_is_gone = False
        pool.reserve_from(self._first_page)

    def evict_packed(self) -> bool:
        """For a sequence that is short of pages. Returns whether any more are now free."""
        self._calm_steps = 0
        gained = self._pool.release_reserved()
        if gained and not self.copy_is_gone:
            self.copy_is_gone = True
            log.info("The packed weights give way to the KV cache, which needs their memory.")
        return gained > 0

    def find_room(self, pages: int) -> bool:
        """Whether so many are free. The copy does not give way if that would not be enough."""
        pool = self._pool
        if pages > pool.num_free and (self.copy_is_gone or pages <= pool.num_unreferenced):
            self.evict_packed()
        return pages <= pool.num_free

    def count_step(self, tokens: int) -> None:
        if not self.copy_is_gone:
            return
        if self._num_pages - self._pool.num_unreferenced > CALM_FRACTION * self._first_page:
            self._calm_steps = 0
        elif tokens <= self._small_tokens:
            self._calm_steps += 1
            if self._calm_steps == CALM_STEPS:
                self.request_restore()

    def request_restore(self) -> None:
        """Have the copy return as soon as it can, unless pages run short before that."""
        self._pool.reserve_from(self._first_page)

    def restore_if_vacant(self) -> None:
        """Before a step is planned, since a step may read pages that it has given back."""
        if self.copy_is_gone and self._pool.num_reserved == self._num_pages - self._first_page:
            self.copy_is_gone = False
            log.info("The packed weights return, as the KV cache can spare their memory.")
