"""Reads slices of a converted checkpoint's arrays, and checks every chunk that it reads.

The arrays are in Zarr 3, as Orbax keeps them. They are read here because a load through
TensorStore takes markedly more processor time: docs/convert.md has the figures.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import ml_dtypes
import numpy as np

from jaxllm.hub.manifest import WEIGHTS, Array, Manifest, damaged, unreadable
from jaxllm.types.tensor import Tensor

_CRC_BYTES = 4
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end with their own


class _Overlap(NamedTuple):
    """The intersection of one cell of a grid, such as a chunk, with the box that is read."""

    cell: tuple[int, ...]
    in_cell: tuple[slice, ...]
    in_box: tuple[slice, ...]


@dataclass(frozen=True, kw_only=True)
class OrbaxTensor:
    name: str
    file: Path  # the array's folder
    array: Array
    expert: int | None = None  # with this, it is `array[expert]`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[self.expert is not None :]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(ml_dtypes, self.array.dtype, self.array.dtype))

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Return `tensor[index]` as a new array. Several threads may read at once."""
        index += (slice(None),) * (len(self.shape) - len(index))
        wanted = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        if any(part.step != 1 for part in wanted):
            raise ValueError("Only consecutive elements can be read.")
        box = wanted if self.expert is None else [range(self.expert, self.expert + 1), *wanted]
        # Unsigned integers, because NumPy copies those without the GIL.
        result = np.empty([*map(len, box)], f"uint{8 * self.dtype.itemsize}")
        for shard in _overlaps(box, self.array.shard):
            path = self.file.joinpath("c", *map(str, shard.cell))
            part = result[shard.in_box] if box else result  # indexing would copy a scalar
            try:
                with FileIO(path) as file:
                    self._fill(part, file, shard.in_cell)
            except OSError as error:
                raise unreadable(path, error) from None
        return result.view(self.dtype).reshape([*map(len, wanted)])

    def _fill(self, out: np.ndarray, file: FileIO, box: tuple[slice, ...]) -> None:
        shape = self.array.chunk
        grid = [whole // part for whole, part in zip(self.array.shard, shape, strict=True)]
        places = _checked(file, 0, (*grid, 2), np.dtype("<u8"))  # each chunk's offset and length
        for chunk in _overlaps(box, shape):
            values = _checked(file, int(places[*chunk.cell, 0]), shape, out.dtype)
            out[chunk.in_box] = values[chunk.in_cell]


def converted_tensors(folder: Path) -> dict[str, Tensor]:
    """Check every file, and return the tensors by canonical name, one for each expert."""
    manifest = Manifest.read(folder)
    manifest.verify(folder, manifest.weight_files)
    tensors: dict[str, Tensor] = {}
    for stored, array in manifest.arrays.items():
        file = folder / WEIGHTS / stored
        for expert in range(array.shape[0]) if ".experts." in stored else [None]:
            name = stored.replace(".experts.", f".experts.{expert}.")
            tensors[name] = OrbaxTensor(name=name, file=file, array=array, expert=expert)
    return tensors


def _overlaps(box: Sequence[range | slice], cell: tuple[int, ...]) -> Iterator[_Overlap]:
    def along(start: int, stop: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        for origin in range(start - start % size, stop, size) if start < stop else ():
            low, high = max(start, origin), min(stop, origin + size)
            yield (
                origin // size,
                slice(low - origin, high - origin),
                slice(low - start, high - start),
            )

    axes = [along(part.start, part.stop, size) for part, size in zip(box, cell, strict=True)]
    for each in product(*axes):
        yield _Overlap(*zip(*each, strict=True)) if each else _Overlap((), (), ())


def _checked(file: FileIO, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    length = prod(shape) * dtype.itemsize + _CRC_BYTES
    data = os.pread(file.fileno(), length, offset)
    if len(data) != length or google_crc32c.value(data) != _CRC_RESIDUE:
        raise damaged(Path(file.name), f"is damaged: the chunk at byte {offset} fails its checksum")
    return np.ndarray(shape, dtype, data)
