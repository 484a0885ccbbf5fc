"""A checkpoint's tensor, and views of one. Nothing is read until it is asked for."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxllm.types.errors import ConfigError

FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")
IN_MEMORY = Path("the given arrays")  # where messages would name a file
TRANSPOSED_ROWS = 128  # at a time, which stay in the processor's cache: five times as fast

_fetched = threading.local()


class Tensor(Protocol):
    @property
    def name(self) -> str: ...  # as the file spells it
    @property
    def file(self) -> Path: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray: ...


@dataclass(frozen=True)
class Computed:
    """A tensor whose values come from a function."""

    shape: tuple[int, ...]
    fetch: Callable[[], np.ndarray]
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    name: str = ""
    file: Path = IN_MEMORY

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return once(self.fetch)[index or ...]


def scalar(value: float) -> Tensor:
    return Computed((), lambda: np.array(value, np.float32))


@contextmanager
def fetching_once() -> Iterator[None]:
    """Make `once` keep its results on this thread, as a loader reads an array in many slices."""
    _fetched.results = {}
    try:
        yield
    finally:
        del _fetched.results


def once[T](fetch: Callable[[], T]) -> T:
    """Return `fetch()`, which is cached inside `fetching_once`."""
    results = getattr(_fetched, "results", {})
    if fetch not in results:
        results[fetch] = fetch()
    return results[fetch]


@dataclass(frozen=True)
class View:
    """The base of tensors that are derived from another."""

    stored: Tensor

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def file(self) -> Path:
        return self.stored.file

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        raise NotImplementedError

    def _ranges(self, index: tuple[slice, ...]) -> list[range]:
        whole = (slice(None),) * (len(self.shape) - len(index))
        return [range(size)[part] for size, part in zip(self.shape, index + whole, strict=True)]


@dataclass(frozen=True)
class Rows(View):
    """Consecutive entries along a tensor's first axis."""

    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.stored.shape[1:]

    def stored_index(self, index: tuple[slice, ...]) -> tuple[slice, ...]:
        rows = self.rows[index[0]] if index else self.rows
        return slice(rows.start, rows.stop), *index[1:]

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read(self.stored_index(index))


def split_rows(tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Cut a tensor along its first axis, or raise ConfigError if the sizes do not add up."""
    if tensor.shape[:1] != (sum(sizes),):
        raise misshapen(tensor, f"config.json implies {' + '.join(map(str, sizes))} rows")
    return [Rows(tensor, range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


class Transposed(View):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows, columns = (slice(each.start, each.stop, each.step) for each in self._ranges(index))
        stored = self.stored.read((columns, rows)).view(f"uint{8 * self.dtype.itemsize}")
        result = np.empty(stored.shape[::-1], stored.dtype)
        for start in range(0, len(stored), TRANSPOSED_ROWS):
            some = slice(start, start + TRANSPOSED_ROWS)
            result[:, some] = stored[some].T
        return result.view(self.dtype)


@dataclass(frozen=True)
class Widened(View):
    """A tensor in float32, with a constant added."""

    offset: float = 0.0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read(index).astype(self.dtype) + self.offset


def misshapen(tensor: Tensor, but: str) -> ConfigError:
    return ConfigError(
        f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but {but}. Check that "
        "config.json and the weights come from the same model."
    )
