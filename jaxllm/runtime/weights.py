"""A running model's weights: on its devices, offloaded to the host, or waiting for new values."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoints.arrays import to_devices, to_host
from jaxllm.checkpoints.load import weight_threads
from jaxllm.checkpoints.update import Leaf, Piece, Update, pieces
from jaxllm.parallel.sharding import Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.registry import format_of


class _Entry(NamedTuple):
    weight: Weight
    names: list[str]
    leaves: list[int]  # the indices of its leaves among the model's
    trained: list[int]  # the same without scales from calibration, which no trainer gives back


class Weights:
    """Owns a stage's weights, as the model's leaves."""

    def __init__(self, model: nnx.Module, layout: Layout) -> None:
        self._layout = layout
        self._abstract = jax.tree.leaves(model)
        self.leaves: list[Leaf] = [None] * len(self._abstract)
        self.is_offloaded = False
        self._lacking: set[Piece] = set()
        self._entries = []
        places = iter(range(len(self.leaves)))
        for weight, names in named_weights(model):
            own = list(islice(places, len(jax.tree.leaves(weight))))
            spans = format_of(weight, names, layout).outputs_per_row(weight.get_value())
            trained = own[: len(spans)] if weight.sources[0].axes else []
            self._entries.append(_Entry(weight, names, own, trained))

    def install(self, leaves: Iterable[jax.Array], advance: Callable[[int], object]) -> None:
        for index, leaf in enumerate(leaves):
            self.leaves[index] = leaf
            advance(leaf.nbytes)

    def lacking(self) -> str | None:
        """Return the names of the tensors that have no values, for a message."""
        if not self._lacking:
            return None
        first = self._layout.model.names.spelled(*min(self._lacking))[0]
        return repr(first) + (f" and {more} more" if (more := len(self._lacking) - 1) else "")

    def offload(self) -> None:
        self.is_offloaded = True
        self._settle_all()

    def reload(self) -> None:
        self.is_offloaded = False
        self._settle_all()

    def discard(self) -> None:
        for entry in self._entries:
            self._lacking.update(pieces(entry.weight, entry.names, self._layout))
            self._drop(entry.trained)

    def apply(self, update: Update) -> None:
        """Load an update. After a failure all of it is lacking, as old and new must not mix."""
        altered = [entry for entry in self._entries if update.alters(entry.weight, entry.names)]
        self._lacking |= update.given
        with weight_threads() as threads:
            list(threads.map(partial(self._replace, update), altered))
        self._lacking -= update.given

    def close(self) -> None:
        self._drop(range(len(self.leaves)))

    def _replace(self, update: Update, entry: _Entry) -> None:
        # The old values leave the devices first, which have no room for both.
        if update.keeps_some(entry.weight, entry.names):
            for index in entry.trained:
                self.leaves[index] = offloaded(self.leaves[index])
        else:
            self._drop(entry.trained)
        old = [self.leaves[index] for index in entry.leaves]
        for index, leaf in zip(
            entry.leaves, update.load(entry.weight, entry.names, old), strict=True
        ):
            self.leaves[index] = leaf
            self._settle(index)

    def _settle_all(self) -> None:
        with weight_threads() as threads:
            list(threads.map(self._settle, range(len(self.leaves))))

    def _settle(self, index: int) -> None:
        """Move a leaf to the host if the weights are offloaded, and else to the devices."""
        leaf = self.leaves[index]
        self.leaves[index] = (
            offloaded(leaf) if self.is_offloaded else placed(leaf, self._abstract[index])
        )

    def _drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            leaf, self.leaves[index] = self.leaves[index], None
            if isinstance(leaf, jax.Array):
                leaf.delete()


def offloaded(leaf: Leaf) -> Leaf:
    """Move an array to the host."""
    if not isinstance(leaf, jax.Array):
        return leaf
    copy = to_host(leaf)
    leaf.delete()
    return copy


def placed(leaf: Leaf, like: jax.ShapeDtypeStruct) -> Leaf:
    """Move an array from the host to its devices."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    return to_devices(leaf, like.sharding).block_until_ready()
