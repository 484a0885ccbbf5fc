"""Stored tensors as the model wants to see them. Nothing is read until it is asked for."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from jaxllm.checkpoints.safetensors import StoredTensor
from jaxllm.types.tensor import Tensor, Transposed, View


class Deinterleaved(View):
    """A tensor's even rows, followed by its odd ones."""

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows, half = self._ranges(index)[0], self.shape[0] // 2
        even = slice(2 * rows.start, 2 * min(rows.stop, half))
        odd = slice(2 * max(rows.start - half, 0) + 1, 2 * (rows.stop - half))
        runs = [self._alternate(run, index[1:]) for run in (even, odd) if run.start < run.stop]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def _alternate(self, rows: slice, others: tuple[slice, ...]) -> np.ndarray:
        if isinstance(self.stored, Transposed):  # it can skip rows, and so transposes only half
            return self.stored.read((slice(rows.start, rows.stop, 2), *others))
        return self.stored.read((rows, *others))[::2]


class Column(View):
    """A vector as a matrix with one column."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stored.shape, 1

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read(index[:1])[:, None][:, *index[1:]]


@dataclass(frozen=True)
class Reshaped(View):
    new_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.new_shape

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read().reshape(self.shape)[index]


def flat(kernel: Tensor) -> Reshaped:
    """Return a convolution's kernel as a matrix, with a row for each output."""
    return Reshaped(kernel, (kernel.shape[0], prod(kernel.shape[1:])))


@dataclass(frozen=True)
class Experts(View):
    """A tensor for each expert, along a new first axis. `stored` is the first of them."""

    each: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.each), *self.stored.shape

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        experts, *rest = index or (slice(None),)
        return np.stack([tensor.read((*rest,)) for tensor in self.each[experts]])


def stack(tensors: list[Tensor]) -> Experts:
    return Experts(tensors[0], (*tensors,))


def unstack(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return each expert's tensor, or the one of a dense layer."""
    return tensor.each if isinstance(tensor, Experts) else (tensor,)


def entry(tensor: StoredTensor, number: int) -> StoredTensor:
    """Return `tensor[number]` as a matrix: a vector becomes a column."""
    shape = (*tensor.shape[1:], 1, 1)[:2]
    offset = tensor.offset + number * prod(shape) * tensor.dtype.itemsize
    return replace(tensor, name=f"{tensor.name}[{number}]", shape=shape, offset=offset)
