"""The KV cache on the devices, and which part of it each layer uses."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxllm.config.layers import Mixer, PagedKV
from jaxllm.layers.groups import Group
from jaxllm.parallel.sharding import Axis, Layout
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.schedule import Schedule


class Paging(NamedTuple):
    """Where one layer writes a step's tokens, and finds those before them."""

    slot_mapping: jax.Array  # int32 [tokens]: page * page_size + offset; -1 for padding
    ragged: RaggedBatch


class Caches:
    """The cache while one step is traced. Layers take their array in turn, and put it back."""

    def __init__(
        self,
        arrays: list[jax.Array],
        groups: Sequence[Group],
        pagings: Sequence[Paging],
        schedules: Sequence[Schedule] | None,
    ) -> None:
        """`pagings` are by group, and `schedules`, which only a GPU needs, by layer."""
        self.arrays, self._schedules = list(arrays), schedules
        self._places = {
            layer: (array, paging)
            for group, paging in zip(groups, pagings, strict=True)
            for array, layer in enumerate(group.layers)
        }

    def take(self, layer: int) -> tuple[jax.Array, Paging]:
        array, paging = self._places[layer]
        if self._schedules is not None:
            paging = paging._replace(ragged=paging.ragged._replace(schedule=self._schedules[layer]))
        return self.arrays[array], paging

    def put(self, layer: int, array: jax.Array) -> None:
        self.arrays[self._places[layer][0]] = array


def abstract_cache(layout: Layout, num_pages: int, page_size: int) -> jax.ShapeDtypeStruct:
    """Return one array of the cache: [pages, kv_heads, 2, page_size, head_dim], sharded by heads.

    Any page can serve any layer, so all layers must declare the same heads.
    """
    states = (mixer.state for mixer in layout.model.specs(Mixer))
    [(heads, dim)] = {
        (state.num_heads, state.head_dim) for state in states if isinstance(state, PagedKV)
    }
    local_heads = layout.local_size(Axis.of_keys(heads, dim)) // dim
    return layout.array((num_pages, local_heads, 2, page_size, dim), layout.cache_dtype, split=1)
