"""The least that a model's mixers read and multiply beside their weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxllm.config.latent import LatentAttention, SparseLatentAttention
from jaxllm.config.layers import Attention, Mixer
from jaxllm.layers.attention import head_axes
from jaxllm.layers.recurrent import abstract_memories
from jaxllm.parallel.sharding import Axis, Layout, bytes_per_device
from jaxllm.types.window import AttentionWindow


class _Keys(NamedTuple):
    """What a layer spends on each key that a query sees."""

    window: AttentionWindow | None
    elements: int  # that it reads from the cache
    products: int


class MixerCosts:
    """The costs on all devices, or on one if `size` is `Layout.local_size`."""

    def __init__(self, layout: Layout, size: Callable[[Axis], int]) -> None:
        mixers = (block.mixer for block in layout.model.layers)
        self._keys = Counter(each for mixer in mixers for each in _keys_of(mixer, size))
        self._itemsize = layout.cache_dtype.itemsize
        # A step reads and writes each of its sequences' recurrent state.
        self.state_bytes_on_a_device = 2 * bytes_per_device(abstract_memories(layout, 1))

    def key_bytes(self, positions: np.ndarray, skipped: np.ndarray | int = 0) -> int:
        """Returns the bytes that queries at `positions` read, apart from keys before `skipped`."""
        return self._itemsize * sum(
            layers * each.elements * visible_keys(each.window, positions, skipped)
            for each, layers in self._keys.items()
        )

    def products(self, positions: np.ndarray) -> int:
        return sum(
            layers * each.products * visible_keys(each.window, positions)
            for each, layers in self._keys.items()
        )


def visible_keys(
    span: AttentionWindow | None, positions: np.ndarray, skipped: np.ndarray | int = 0
) -> int:
    """Counts the keys that queries at `positions` see, apart from those before `skipped`."""
    firsts = [span.first_visible(each) for each in positions.tolist()] if span else 0
    return int((positions + 1 - np.maximum(firsts, skipped)).clip(0).sum())


def _keys_of(mixer: Mixer, size: Callable[[Axis], int]) -> Iterator[_Keys]:
    if isinstance(mixer, Attention):
        queries, keys = map(size, head_axes(mixer))
        yield _Keys(mixer.window, 2 * keys, 2 * queries)
    elif isinstance(mixer, LatentAttention):
        window, heads = None, size(Axis(mixer.num_heads, "tensor", unit=1))
        if isinstance(mixer, SparseLatentAttention):  # as many keys as a window of its top k has
            window, dim = AttentionWindow(mixer.indexer.top_k), mixer.indexer.head_dim
            yield _Keys(None, dim, mixer.indexer.num_heads * dim)
        width = mixer.key_dim + mixer.rotary_dim + mixer.value_dim  # the cheaper of its two forms
        yield _Keys(window, mixer.rank + mixer.rotary_dim, heads * width)
