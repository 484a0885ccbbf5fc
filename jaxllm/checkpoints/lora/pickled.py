"""Finds the tensors in a file that torch.save wrote, without torch and without running any code.

The file is a zip archive: a pickle that describes the tensors, and an entry for each storage. The
pickle is interpreted here, since `pickle.Unpickler` can be made to exhaust memory or the stack
however few globals it is allowed.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from jaxllm.checkpoints.safetensors import StoredTensor
from jaxllm.config.settings import LFS_POINTER, lfs_pointer_error
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Tensor, View

MAX_PICKLE_BYTES = 4 << 20  # a tensor takes about 150
MAX_AXES = 8

_CONVERT = (
    "If you trust it, convert it: load it with PEFT, and call save_pretrained() to write "
    "adapter_model.safetensors."
)
_STORAGES = {
    "torch FloatStorage": np.dtype(np.float32),
    "torch DoubleStorage": np.dtype(np.float64),
    "torch HalfStorage": np.dtype(np.float16),
    "torch BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
}
_INTEGER_STORAGES = {
    "torch LongStorage": np.dtype(np.int64),
    "torch IntStorage": np.dtype(np.int32),
    "torch BoolStorage": np.dtype(np.bool_),
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a signature, then the lengths of two fields


@dataclass(frozen=True)
class _StridedTensor(View):
    """A view, such as a transpose, whose elements lie in `stored` but not in order."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self._elements[index].view(self.dtype)

    @cached_property
    def _elements(self) -> np.ndarray:
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        bits = self.stored.read().view(f"uint{8 * size}")
        return np.ndarray(self.shape, bits.dtype, bits, strides=strides).copy()


class _Refused(Exception):
    """The file may be valid, but it is more than a dictionary of float tensors."""


def read_pickled(path: Path, *, is_head: bool = False) -> dict[str, Tensor]:
    """Return the tensors by name. Only their descriptions are read, and all are checked.

    A draft head has tensors of integers too.
    """
    storages = _STORAGES | (_INTEGER_STORAGES if is_head else {})
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER.encode():
            raise lfs_pointer_error(path)
        try:
            if start.startswith(b"\x80"):
                raise _Refused("is a bare pickle, as torch wrote before version 1.6")
            archive = _Archive(path, file)
            tensors = _interpret(archive.description(), archive.storage, storages)
            if not isinstance(tensors, dict) or not all(map(_is_tensor, tensors.values())):
                raise _Refused("is not a dictionary of tensors")
        except _Refused as reason:
            way_out = "Use a copy in safetensors." if is_head else _CONVERT
            raise ConfigError(f"{path} {reason}, so it is refused. {way_out}") from None
        except (
            *(zipfile.BadZipFile, struct.error, EOFError, NotImplementedError, RuntimeError),
            *(ValueError, TypeError, LookupError, OverflowError, OSError),
        ):
            raise ConfigError(
                f"{path} is truncated or damaged, or was not written by torch.save. "
                "Download or copy it again."
            ) from None
    return tensors


class _Archive:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = file.seek(0, 2)
        self._zip = zipfile.ZipFile(file)
        # All are in one folder, which is named after the file as it was first saved.
        self._entries = {each.filename.partition("/")[2]: each for each in self._zip.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in self._entries.values()):
            raise _Refused("has been compressed")
        if "byteorder" in self._entries and self._read("byteorder") != b"little":
            raise _Refused("is big-endian")

    def description(self) -> bytes:
        return self._read("data.pkl")

    def storage(self, reference: Any) -> StoredTensor:
        kind, dtype, key, _device, count = reference
        _require(kind == "storage" and isinstance(dtype, np.dtype) and isinstance(key, str))
        entry = self._entries[f"data/{key}"]
        self._file.seek(entry.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        offset = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        _require(signature == b"PK\x03\x04" and _is_size(count))
        _require(count * dtype.itemsize == entry.file_size <= self._size - offset)
        return StoredTensor(shape=(count,), dtype=dtype, file=self._path, offset=offset)

    def _read(self, name: str) -> bytes:
        entry = self._entries[name]
        if max(entry.file_size, entry.compress_size) > MAX_PICKLE_BYTES:
            raise _Refused(f"has a {name} of over {MAX_PICKLE_BYTES >> 20} MiB")
        return self._zip.read(entry)


def _interpret(
    pickle: bytes, storage: Callable[[Any], StoredTensor], storages: dict[str, Any]
) -> Any:
    """Follow the few instructions that a dictionary of tensors needs."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks that marks have set aside
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(pickle):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE":
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop(stack, int(opcode.name[-1]))))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM":
                items = _pop(stack, 2)
                _set_items(stack[-1], items)
            case "SETITEMS":
                items, stack = stack, outer.pop()
                _set_items(stack[-1], items)
            case "BUILD":  # a state_dict's _metadata, which holds its modules' versions
                stack.pop()
                _require(isinstance(stack[-1], dict))
            case "GLOBAL":
                stack.append(_global(argument, storages))
            case "STACK_GLOBAL":
                stack.append(_global(" ".join(_pop(stack, 2)), storages))
            case "BINPERSID":
                stack.append(storage(stack.pop()))
            case "REDUCE":
                function, arguments = _pop(stack, 2)  # only `_global` yields anything callable
                _require(isinstance(arguments, tuple))
                stack.append(function(*arguments))
            case name:
                raise _Refused(f"holds more than tensors (the pickle instruction {name})")
    (result,) = stack
    return result


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _set_items(target: Any, items: list[Any]) -> None:
    _require(isinstance(target, dict))
    if not all(isinstance(key, str) for key in items[::2]):
        raise _Refused("is not a dictionary of named tensors")
    target.update(zip(items[::2], items[1::2], strict=True))


def _global(name: str, storages: dict[str, Any]) -> Any:
    match name:
        case "collections OrderedDict":
            return lambda: {}  # noqa: PIE807 (`dict` would take arguments, and hash them)
        case "torch._utils _rebuild_tensor_v2":
            return _tensor
        case "torch._utils _rebuild_parameter":
            return lambda tensor, _requires_grad, _hooks: tensor
        case _ if name in storages:
            return storages[name]
    raise _Refused(f"asks for {name[:100].replace(' ', '.')!r}, which float tensors do not need")


def _tensor(
    storage: Any, first: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> Tensor:
    _require(isinstance(storage, StoredTensor) and len(storage.shape) == 1)
    _require(isinstance(shape, tuple) and isinstance(strides, tuple))
    _require(len(shape) == len(strides) <= MAX_AXES)
    _require(all(map(_is_size, (first, *shape, *strides))))
    if flags:
        raise _Refused("holds a lazily negated tensor")
    tensor = replace(storage, shape=shape, offset=storage.offset + first * storage.dtype.itemsize)
    if 0 in shape:
        return tensor
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    _require(first + length <= storage.shape[0])
    if strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))):
        return tensor
    return _StridedTensor(replace(tensor, shape=(length,)), shape, strides)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor | _StridedTensor)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 48


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
