"""The last pages of the cache's arrays, where the layers' packed copies lie until they give way.

Programs update the cache in place, so its address stays, and are given views of it as weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.layers.groups import Group
from jaxllm.parallel.sharding import bytes_per_device
from jaxllm.runtime.devices import raw
from jaxllm.types.errors import EngineError
from pallas_kernels.packed import Packed

ALIGNMENT = 512  # bytes, as the driver aligns an array of its own


def layer_copies(model: Any, packed: Mapping[int, Packed]) -> dict[int, Packed]:
    """Return the layers' packed copies. The head's is too large, and is read in every step."""
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    return {index: copy for index, copy in packed.items() if ".layers" in paths[index]}


def pages_to_hold(sizes: Sequence[int], arrays: int, page_bytes: int) -> int:
    """Return the number of pages in a tail that has room for copies of so many bytes."""
    depths = [depth for _, depth in _arrange(sizes, arrays)]
    return -(-(max(depths) + ALIGNMENT) // page_bytes) if depths else 0


def _arrange(sizes: Sequence[int], arrays: int) -> list[tuple[int, int]]:
    """Return each copy's array, and how far before that array's last aligned byte it starts."""
    depths, places = [0] * arrays, {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        array = depths.index(min(depths))
        depths[array] += sizes[index] + -sizes[index] % ALIGNMENT
        places[index] = array, depths[array]
    return [places[index] for index in range(len(sizes))]


class Tail:
    """The tail of one allocation of a stage's cache. No step may run while it is written."""

    def __init__(self, caches: list[jax.Array], pages: int, copies: Mapping[int, Packed]) -> None:
        """`copies` are abstract, by the index of the weight among the model's leaves."""
        self._starts = list(map(raw.pointers_to, caches))
        self._first_page, size = len(caches[0]) - pages, bytes_per_device(caches[0])
        self._bytes = size // len(caches[0]) * pages
        self._offset, end = size - self._bytes, size - size % ALIGNMENT
        places = _arrange(list(map(bytes_per_device, copies.values())), len(caches))
        self.views: dict[int, Packed] = {}
        for (index, like), (array, depth) in zip(copies.items(), places, strict=True):
            assert end - depth >= self._offset
            pointers = [start.plus(end - depth) for start in self._starts[array]]
            words: Any = like.words
            self.views[index] = replace(like, words=raw.view(pointers, words))

    def check(self, caches: list[jax.Array]) -> None:
        """Raise EngineError if the cache is no longer where the views point."""
        if list(map(raw.pointers_to, caches)) != self._starts:
            raise EngineError(
                "The KV cache has moved, and left behind the packed weights that lay in it. Please "
                "report this, and meanwhile use --packed-weights off."
            )

    def fill(
        self, pack: Callable[[int], Packed], page_tables: list[jax.Array], groups: Sequence[Group]
    ) -> list[jax.Array]:
        """Pack each weight, by its index, into it. Return page tables that name none of its pages.

        Attention reads some pages that it then masks, and packed bits can look like NaN.
        """
        for index, view in self.views.items():  # in turn, as only activation memory is free
            copy = pack(index).words
            raw.copy(copy, view.words)
            copy.delete()
        return _below(page_tables, _limits(groups, self._first_page))

    def clear(self) -> None:
        """Zero the tail, as the cache's values must be finite even where nothing was written."""
        for starts in self._starts:
            for start in starts:
                raw.zero(start.plus(self._offset), self._bytes)


def compile_fill(page_tables: list[jax.Array], groups: Sequence[Group], first_page: int) -> None:
    """Compile what `Tail.fill` does to page tables like these, ahead of time."""
    _below.lower(page_tables, _limits(groups, first_page)).compile()


def _limits(groups: Sequence[Group], first_page: int) -> tuple[int, ...]:
    return tuple(first_page * group.shape.splits for group in groups)


@jax.jit(static_argnums=1, donate_argnums=0)
def _below(tables: list[jax.Array], limits: tuple[int, ...]) -> list[jax.Array]:
    return [jnp.where(table < limit, table, 0) for table, limit in zip(tables, limits, strict=True)]
