"""Writes tensors as an Orbax checkpoint, a few files at a time.

Orbax saves arrays that are all in memory at once. So it writes only its description of the tree
here, and the arrays go to TensorStore, its storage layer, piece by piece.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import orbax.checkpoint as ocp
import tensorstore

from jaxllm.hub.manifest import Array
from jaxllm.progress import muted
from jaxllm.types.tensor import Tensor

# A device's shard of a matrix is some of its rows or some of its columns, so a chunk is a tile.
CHUNK_COLUMNS = 256
CHUNK_BYTES = 128 << 10
SHARD_BYTES = 128 << 20
MAX_WRITERS = 4  # each holds a few copies of one shard

_CHECKSUMMED = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def write_orbax(
    folder: Path, tensors: Mapping[str, Tensor], advance: Callable[[int], object]
) -> dict[str, Array]:
    """Write the tensors strictly in order, and return how each is cut. Nothing is synced."""
    arrays = {name: _cut(tensor) for name, tensor in tensors.items()}
    _describe_tree(folder, arrays)
    threads = ThreadPoolExecutor(min(MAX_WRITERS, os.cpu_count() or 1), "jaxllm-write")
    try:
        for name, array in arrays.items():
            for size in _write(folder / name, tensors[name], array, threads):
                advance(size)
    finally:
        threads.shutdown(cancel_futures=True)
    return arrays


def _cut(tensor: Tensor) -> Array:
    shape, itemsize = tensor.shape, tensor.dtype.itemsize
    chunk = [1] * len(shape)  # of one expert
    if len(shape) > 1:
        chunk[-1] = _even_part(shape[-1], CHUNK_COLUMNS)
    if shape:
        rows = max(0, len(shape) - 2)
        chunk[rows] = _even_part(shape[rows], CHUNK_BYTES // (prod(chunk) * itemsize))
    shard = chunk.copy()
    for axis in reversed(range(len(shape))):
        count = -(-shape[axis] // chunk[axis])
        shard[axis] *= _even_part(count, SHARD_BYTES // (prod(shard) * itemsize))
    sizes = {"shape": shape, "shard": shard, "chunk": chunk}
    return msgspec.convert({"dtype": tensor.dtype.name} | sizes, Array)


def _even_part(size: int, most: int) -> int:
    """Return a part's size, up to `most`, that leaves the least padding in the last part."""
    parts = -(-size // max(1, most))
    return -(-size // parts)


class _WrittenLater(ocp.type_handlers.NumpyHandler):
    """Has Orbax record a leaf as a NumPy array, and write none of it."""

    async def serialize(self, *arguments: Any, **options: Any) -> list[Any]:
        return []


def _describe_tree(folder: Path, arrays: dict[str, Array]) -> None:
    registry = ocp.type_handlers.create_type_handler_registry((Array, _WrittenLater()))
    with muted("absl", lambda _: True):  # it warns of each feature that is not in use
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_zarr3=True, type_handler_registry=registry
        )
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, arrays)


def _write(
    folder: Path, tensor: Tensor, array: Array, threads: ThreadPoolExecutor
) -> Iterator[int]:
    """Write one array, and yield the size of each shard once it is written."""
    with _as_os_error():
        store = tensorstore.open(_spec(folder, array), create=True).result()

    def write(index: tuple[slice, ...]) -> int:
        values = tensor.read(index)
        with _as_os_error():
            store[index].write(values, can_reference_source_data_indefinitely=True).result()
        return values.nbytes

    axes = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(array.shape, array.shard, strict=True)
    ]
    return threads.map(write, product(*axes))


def _spec(folder: Path, array: Array) -> dict[str, Any]:
    chunks = {
        "chunk_shape": array.chunk,
        "codecs": _CHECKSUMMED,
        "index_codecs": _CHECKSUMMED,
        "index_location": "start",
    }
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder}/"},
        "context": {"file_io_sync": False},
        "store_data_equal_to_fill_value": True,  # or zeros could not be told from lost data
        "metadata": {
            "shape": array.shape,
            "data_type": array.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.shard}},
            "codecs": [{"name": "sharding_indexed", "configuration": chunks}],
        },
    }


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise OSError for the system's errors, which TensorStore reports as text."""
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise
