"""Reads slices of the tensors in a folder of safetensors files.

The safetensors library maps a whole file even for its header, which some file systems cannot do,
and copies under the GIL. Here msgspec parses the header, and positioned reads release the GIL and
go straight into a shard's buffer, so that threads load in parallel.
"""

import math
import mmap
import os
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from jaxllm.config.files import list_folder, weight_files
from jaxllm.config.settings import LFS_POINTER, lfs_pointer_error
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Rows, Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
CHUNK_BYTES = 4 << 20  # of whole rows at a time, when only some columns are wanted

_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "BOOL": np.bool_,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\n")  # torch.save, in its zip and older forms
_Size = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    name: str = ""
    shape: tuple[int, ...]
    dtype: np.dtype
    file: Path
    offset: int  # of its first byte in the file

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Return `tensor[index]` as a new array. Several threads may read at once."""
        wanted = np.broadcast_to(0, self.shape or (1,))[index].shape
        result = np.empty(wanted, self.dtype)
        self._read_into(result, index)
        return result.reshape(wanted if self.shape else ())

    def _read_into(self, out: np.ndarray, index: tuple[slice, ...]) -> None:
        shape = self.shape or (1,)
        rows, *columns = index or (slice(None),)
        start, stop, step = rows.indices(shape[0])
        if step != 1:
            raise ValueError("Only consecutive rows can be read.")
        # Unsigned integers, because NumPy copies those without the GIL.
        bits = out.view(f"uint{8 * self.dtype.itemsize}")
        row_bytes = math.prod(shape[1:]) * bits.itemsize
        whole_rows = out.shape[1:] == shape[1:] and all(part.step in (None, 1) for part in columns)
        try:
            with self.file.open("rb", buffering=0) as file:
                if whole_rows or not bits.size:
                    self._fill(bits, file, self.offset + start * row_bytes)
                else:
                    count = max(1, CHUNK_BYTES // row_bytes)
                    for first in range(0, stop - start, count):
                        offset = self.offset + (start + first) * row_bytes
                        self._fill_columns(bits[first : first + count], file, offset, columns)
        except OSError as error:
            raise _unreadable(self.file, error) from None

    def _fill_columns(
        self, array: np.ndarray, file: FileIO, offset: int, columns: list[slice]
    ) -> None:
        """Copy out of a short-lived mapping, which touches no other column.

        A system call for each row would take longer than reading every column.
        """
        shape = (len(array), *self.shape[1:])
        skip = offset % mmap.ALLOCATIONGRANULARITY
        if window := _map(file, offset - skip, skip + math.prod(shape) * array.itemsize):
            with window:
                array[:] = np.ndarray(shape, array.dtype, window, skip)[:, *columns]
        else:
            rows = np.empty(shape, array.dtype)
            self._fill(rows, file, offset)
            array[:] = rows[:, *columns]

    def _fill(self, array: np.ndarray, file: FileIO, offset: int) -> None:
        file.seek(offset)
        rest = array.reshape(-1).view(np.uint8).data
        while rest:
            count = file.readinto(rest)
            if not count:
                raise _damaged(self.file, "was cut short while it was being read")
            rest = rest[count:]


def read_into(out: np.ndarray, tensor: Tensor, index: tuple[slice, ...]) -> None:
    """Do `out[:] = tensor[index]`. A file's bytes go straight there if they need no change."""
    if isinstance(tensor, Rows):
        read_into(out, tensor.stored, tensor.stored_index(index))
    elif type(tensor) is StoredTensor and tensor.dtype == out.dtype and out.flags.c_contiguous:
        tensor._read_into(out, index)
    else:
        out[:] = tensor.read(index)


def _map(file: FileIO, offset: int, length: int) -> mmap.mmap | None:
    """Map a part of a file, or return None if it is better read or cannot be mapped."""
    if _is_only_on_disk(file, offset + length - 1):  # page faults would fetch it more slowly
        return None
    try:
        # This checks the file's size, where touching a page past its end would be a SIGBUS.
        return mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
    except (OSError, ValueError):  # a file system that cannot map, or a file cut short
        return None


def _is_only_on_disk(file: FileIO, offset: int) -> bool:
    """Whether the system says that this byte is not in its page cache. Not all of them can."""
    try:
        os.preadv(file.fileno(), [bytearray(1)], offset, getattr(os, "RWF_NOWAIT", 0))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Checkpoint:
    """The tensors of a model's folder by name. Only the headers are read, and all are checked."""

    def __init__(self, folder: Path | str) -> None:
        self.tensors = self._find_tensors(folder if isinstance(folder, Path) else Path(folder))

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for shard in weight_files(list_folder(folder), folder, str(folder)):
            for name, tensor in read_header(folder / shard).items():
                if other := tensors.get(name):
                    raise ConfigError(
                        f"The tensor {name!r} is in both {other.file} and {tensor.file}. "
                        "Keep the files of only one checkpoint in the folder."
                    )
                tensors[name] = tensor
        return tensors


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Size, _Size]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors by name, or raise ConfigError if it is not whole and well formed."""
    try:
        with path.open("rb") as file:
            file_size = file.seek(0, os.SEEK_END)
            file.seek(0)
            data_start = 8 + _header_size(path, file.read(32), file_size)
            file.seek(8)
            raw = msgspec.json.decode(file.read(data_start - 8), type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
    except OSError as error:
        raise _unreadable(path, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, f"has a damaged header ({error})") from None

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise ConfigError(
                f"{path} stores {name!r} as {entry.dtype!r}, which jaxllm does not read. "
                "Use the model's bfloat16, float16 or float32 weights."
            )
        dtype = np.dtype(_DTYPES[entry.dtype])
        start, end = end, end + math.prod(entry.shape) * dtype.itemsize
        if entry.data_offsets != (start, end):
            raise _damaged(path, f"has a damaged header (the shape or place of `{name}` is wrong)")
        tensors[name] = StoredTensor(
            name=name, shape=entry.shape, dtype=dtype, file=path, offset=data_start + start
        )
    if file_size != (expected := data_start + end):
        state = "is truncated" if file_size < expected else "is too long"
        raise _damaged(path, f"{state}: it has {file_size} bytes instead of {expected}")
    return tensors


def _header_size(path: Path, first_bytes: bytes, file_size: int) -> int:
    if first_bytes.startswith(LFS_POINTER.encode()):
        raise lfs_pointer_error(path)
    size = int.from_bytes(first_bytes[:8], "little")
    if size > MAX_HEADER_BYTES or first_bytes[8:9] not in (b"{", b""):
        if first_bytes.startswith(_PICKLE_STARTS):
            raise ConfigError(
                f"{path} is a pickle despite its name, and is refused because loading a pickle "
                "can run code. Save the weights with safetensors."
            )
        raise _damaged(path, "is not a safetensors file")
    if file_size < 8 + size:
        raise _damaged(path, f"is truncated: it ends inside its header, after {file_size} bytes")
    return size


def _unreadable(path: Path, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return ConfigError(f"The weights file {path} is missing. Download or copy it again.")
    return ConfigError(f"Cannot read {path}: {error.strerror}.")


def _damaged(path: Path, fault: str) -> ConfigError:
    # In the hub's cache the name is a link, and deleting only that would bring the damage back.
    target = path.resolve() if path.is_symlink() else "it"
    return ConfigError(f"{path} {fault}. Delete {target}, and download or copy it again.")
