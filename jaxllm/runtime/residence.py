"""All that a model holds on its devices, and how that memory is lent out and taken back."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.checkpoints.load import weight_threads
from jaxllm.checkpoints.update import Update, reworded
from jaxllm.layers.packed import packed_copy
from jaxllm.runtime import allocator
from jaxllm.runtime.programs import Programs
from jaxllm.runtime.step import State
from jaxllm.runtime.weights import Weights, placed, to_parked
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.step import KV_CACHE, WEIGHTS
from pallas_kernels.packed import Packed

_EMPTY = State._make([None] * len(State._fields))
_FREE_SOME = "Delete the arrays that the trainer does not need now, and call {}() again."


class Residence:
    """The adapters' bank is part of the state, but sleeps and wakes with the weights.

    Packed copies are held only while the model can run, and are made again each time.
    """

    def __init__(self, programs: Programs, weights: Weights) -> None:
        self.weights, self.state = weights, _EMPTY
        self._abstract, self._layout = programs.state, programs.layout
        self._weight_bytes = sum(each.size * each.dtype.itemsize for each in programs.weights)
        self._cache_sleeps = False
        self._spacers: list[jax.Array] = []
        self.packed: dict[int, Packed] = {}
        self._abstract_packed = programs.packed

    def install(self, weights: Iterable[jax.Array], advance: Callable[[int], object]) -> None:
        self.weights.install(weights, advance)
        self.state = _EMPTY._replace(bank=zeros_for_abstract(self._abstract.bank))
        self._allocate_cache()

    def update(self, update: Update) -> None:
        """`resume` must follow, even if this fails."""
        model = self._layout.model
        # FP8 and experts need room to load, and packed copies go stale. The cache is void anyway.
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

    @property
    def bytes_to_park(self) -> int:
        """Of host memory. On a CPU, each weight is freed as it is copied."""
        return self._weight_bytes if self._layout.gpu and not self.weights.parked else 0

    def sleep(self, *, keep_weights: bool) -> None:
        self._cache_sleeps = True
        self._free_cache()
        if not keep_weights:
            self.weights.discard()
        self._park()

    def wake_up(self, tags: Collection[str]) -> None:
        with allocator.explain_exhaustion(RequestError, _FREE_SOME.format("wake_up")):
            if WEIGHTS in tags and self.weights.parked:
                try:
                    self.weights.unpark()
                    bank = jax.tree.map(placed, self.state.bank, self._abstract.bank)
                except BaseException:
                    self._park()
                    raise
                self.state = self.state._replace(bank=bank)
            if KV_CACHE in tags and not self._has_cache:
                self._allocate_cache()
                self._cache_sleeps = False
            elif self._has_cache:
                self._pack()

    def why_not_ready(self) -> str | None:
        asleep = [WEIGHTS] * self.weights.parked + [KV_CACHE] * self._cache_sleeps
        if asleep:
            return f"The model is asleep ({', '.join(asleep)}). Call wake_up() first."
        if lacking := self.weights.lacking():
            return (
                f"The model lacks {lacking}, after sleep(level=2) or an update that failed. Pass "
                "all of that to update_weights() first."
            )
        if not self._has_cache:
            return "The KV cache found no room after an update. Call wake_up()."
        if self._abstract_packed and not self.packed:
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

    def _park(self) -> None:
        self.weights.park()
        self.state = self.state._replace(bank=jax.tree.map(to_parked, self.state.bank))
        allocator.release(self._layout)

    def _pack(self) -> None:
        if not (self.packed or self.weights.parked or self.weights.lacking()):
            like, leaves = self._abstract_packed, self.weights.leaves
            with weight_threads() as threads:  # so that several shapes compile at once
                copies = threads.map(packed_copy, [leaves[i] for i in like], like.values())
                self.packed = jax.block_until_ready(dict(zip(like, copies, strict=True)))

    def _allocate_cache(self) -> None:
        try:
            self._pack()
            fresh = jax.block_until_ready(zeros_for_abstract(self._abstract._replace(bank=None)))
            self._spacers = allocator.steady(self._layout)
        except BaseException:  # whoever is short of memory gets the packed copies back
            self._free_cache()
            allocator.release(self._layout)
            raise
        self.state = fresh._replace(bank=self.state.bank)

    def _free_cache(self) -> None:
        with suppress(RuntimeError, ValueError):  # a step that failed has said so
            jax.block_until_ready(self.state)
        _delete((self.state._replace(bank=None), self._spacers, self.packed))
        self.packed = {}
        self.state, self._spacers = _EMPTY._replace(bank=self.state.bank), []


def zeros_for_abstract(arrays: Any) -> Any:
    def made(like: Any) -> Any:
        if isinstance(like, np.ndarray):
            return like
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)

    return jax.tree.map(made, arrays)


def _delete(arrays: Any) -> None:
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array):
            array.delete()
