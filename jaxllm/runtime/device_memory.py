"""All that a model holds on its devices, and how that memory is freed and restored."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.checkpoints.load import weight_threads
from jaxllm.checkpoints.update import Update, reworded
from jaxllm.quantization.packed import compile_packing, packed_copy
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.devices import allocator
from jaxllm.runtime.step.functions import State
from jaxllm.runtime.tail import Tail, compile_fill
from jaxllm.runtime.weights import Weights, offloaded, placed
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.step import KV_CACHE, WEIGHTS
from pallas_kernels.packed import Packed

_EMPTY = State._make([None] * len(State._fields))
_FREE_SOME = "Delete the arrays that the trainer does not need now, and call {}() again."


class DeviceMemory:
    """Owns a stage's weights, packed copies and state, across sleep and updates.

    The LoRA pool is part of the state, but sleeps and wakes with the weights. Packed copies are
    held only while the model can run, and are made again each time. Those in the cache's tail are
    views, which stay while the copy is gone, and must not be read then.
    """

    def __init__(self, programs: Programs, weights: Weights) -> None:
        self.weights, self.state = weights, _EMPTY
        self._abstract, self._layout = programs.state, programs.layout
        self._abstract_weights = programs.weights
        self._weight_bytes = sum(each.size * each.dtype.itemsize for each in programs.weights)
        self._cache_sleeps = False
        self._spacers: list[jax.Array] = []
        self.packed: dict[int, Packed] = {}
        self._abstract_packed, self._in_tail = programs.packed, programs.packed_in_tail
        self._tail_pages, self._groups = programs.capacity.tail_pages, programs.groups
        self._tail: Tail | None = None
        self.copy_is_gone = False

    def install(self, weights: Iterable[jax.Array], advance: Callable[[int], object]) -> None:
        with weight_threads() as threads:
            compiling = [threads.submit(each) for each in self._compilations()]
            self.weights.install(weights, advance)
            for each in compiling:
                each.result()
        self.state = _EMPTY._replace(lora_pool=zeros_for_abstract(self._abstract.lora_pool))
        self._allocate_cache()

    def update(self, update: Update) -> None:
        """Load new weights. `resume` must follow, even if this fails."""
        model = self._layout.model
        # Quantizing and experts need room, and packed copies go stale. The cache is void anyway.
        if model.quantization or model.moe or self._abstract_packed:
            self._free_cache()
        with allocator.explain_exhaustion(RequestError, _FREE_SOME.format("update_weights")):
            try:
                self.weights.apply(update)
            except ConfigError as error:
                raise RequestError(
                    f"The update stopped part of the way. {reworded(error)}"
                ) from None

    def resume(self) -> None:
        with allocator.explain_exhaustion(RequestError, _FREE_SOME.format("update_weights")):
            if self._cache_sleeps:
                allocator.release(self._layout)
            elif not self._has_cache:
                self._allocate_cache()

    def hand_over_tail(self, copy_is_gone: bool) -> None:
        """Give the cache's last pages to keys and values, or back to the packed copies."""
        if self._tail is not None:
            jax.block_until_ready(self.state)
            self.check_tail()
            if copy_is_gone:
                self._tail.clear()
            else:
                self._fill(self._tail)
        self.copy_is_gone = copy_is_gone

    def check_tail(self) -> None:
        if self._tail is not None:
            self._tail.check(self.state.caches)

    @property
    def bytes_to_offload(self) -> int:
        """The host memory that offloading needs. On a CPU, each weight is freed as it is copied."""
        return self._weight_bytes if self._layout.gpu and not self.weights.is_offloaded else 0

    def sleep(self, *, keep_weights: bool) -> None:
        self._cache_sleeps = True
        self._free_cache()
        if not keep_weights:
            self.weights.discard()
        self._offload()

    def wake_up(self, tags: Collection[str]) -> None:
        with allocator.explain_exhaustion(RequestError, _FREE_SOME.format("wake_up")):
            if WEIGHTS in tags and self.weights.is_offloaded:
                try:
                    self.weights.reload()
                    lora_pool = jax.tree.map(placed, self.state.lora_pool, self._abstract.lora_pool)
                except BaseException:
                    self._offload()
                    raise
                self.state = self.state._replace(lora_pool=lora_pool)
            if KV_CACHE in tags and not self._has_cache:
                self._allocate_cache()
                self._cache_sleeps = False
            elif self._has_cache:
                self._pack_apart()
                self._pack_into_tail()

    def why_not_ready(self) -> str | None:
        asleep = [WEIGHTS] * self.weights.is_offloaded + [KV_CACHE] * self._cache_sleeps
        if asleep:
            return f"The model is asleep ({', '.join(asleep)}). Call wake_up() first."
        if lacking := self.weights.lacking():
            return (
                f"The model lacks {lacking}, after sleep(level=2) or an update that failed. Pass "
                "all of that to update_weights() first."
            )
        if not self._has_cache:
            return "The KV cache found no room after an update. Call wake_up()."
        if len(self.packed) < len(self._abstract_packed):
            return "The packed weights found no room on waking. Call wake_up() again."
        return None

    def close(self) -> None:
        self._free_cache()
        _delete(self.state)
        self.state = _EMPTY
        self.weights.close()
        allocator.release(self._layout)

    @property
    def _has_cache(self) -> bool:
        return self.state.caches is not None

    def _offload(self) -> None:
        self.weights.offload()
        self.state = self.state._replace(lora_pool=jax.tree.map(offloaded, self.state.lora_pool))
        allocator.release(self._layout)

    @property
    def _can_pack(self) -> bool:
        return not (self.weights.is_offloaded or self.weights.lacking())

    def _compilations(self) -> Iterator[Callable[[], object]]:
        """Yield what compiles each of the small programs that run once the weights are loaded."""
        copies = ((self._abstract_weights[i], like) for i, like in self._abstract_packed.items())
        for weight, like in dict.fromkeys(copies):
            yield partial(compile_packing, weight, like)
        for array in dict.fromkeys(jax.tree.leaves(self._abstract)):
            yield partial(_zeros_program, array)
        if self._in_tail:
            first_page = len(self._abstract.caches[0]) - self._tail_pages
            yield partial(compile_fill, self._abstract.page_tables, self._groups, first_page)

    def _pack_apart(self) -> None:
        """Make the copies that have memory of their own."""
        if self.packed or not self._can_pack:
            return
        apart = (index for index in self._abstract_packed if index not in self._in_tail)
        self.packed = jax.block_until_ready({index: self._pack(index) for index in apart})

    def _pack(self, index: int) -> Packed:
        weight: Any = self.weights.leaves[index]
        return packed_copy(weight, self._abstract_weights[index], self._abstract_packed[index])

    def _pack_into_tail(self) -> None:
        if self._in_tail and self._tail is None and self._can_pack:
            tail = Tail(self.state.caches, self._tail_pages, self._in_tail)
            try:
                self._fill(tail)
            except BaseException:
                _delete(tail.views)
                raise
            self._tail, self.packed = tail, self.packed | tail.views

    def _fill(self, tail: Tail) -> None:
        tables = tail.fill(self._pack, self.state.page_tables, self._groups)
        self.state = self.state._replace(page_tables=tables)

    def _allocate_cache(self) -> None:
        try:
            self._pack_apart()
            fresh = jax.block_until_ready(
                zeros_for_abstract(self._abstract._replace(lora_pool=None))
            )
            self.state = fresh._replace(lora_pool=self.state.lora_pool)
            self._pack_into_tail()
            self._spacers = allocator.steady(self._layout)
        except BaseException:  # whoever is short of memory gets the packed copies back
            self._free_cache()
            allocator.release(self._layout)
            raise

    def _free_cache(self) -> None:
        with suppress(RuntimeError, ValueError):  # a step that failed has said so
            jax.block_until_ready(self.state)
        _delete((self.packed, self.state._replace(lora_pool=None), self._spacers))  # views go first
        self.packed, self._tail, self.copy_is_gone = {}, None, False
        self.state, self._spacers = _EMPTY._replace(lora_pool=self.state.lora_pool), []


def zeros_for_abstract(arrays: Any) -> Any:
    def made(like: Any) -> Any:
        return like if isinstance(like, np.ndarray) else _zeros_program(like)()

    return jax.tree.map(made, arrays)


@lru_cache(256)
def _zeros_program(like: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    def zeros() -> jax.Array:
        return jnp.zeros(like.shape, like.dtype)

    return jax.jit(zeros, out_shardings=like.sharding).lower().compile()


def _delete(arrays: Any) -> None:
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array):
            array.delete()
