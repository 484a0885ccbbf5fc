"""Calls to the CUDA driver, to measure, copy and release GPU memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxllm.types.errors import ConfigError

_RELEASE_THRESHOLD = 4  # CU_MEMPOOL_ATTR_RELEASE_THRESHOLD


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise ConfigError(
            f"The NVIDIA driver failed in {function} with error {code}. Check `nvidia-smi`."
        )


@contextmanager
def _pool(ordinal: int) -> Iterator[ctypes.c_void_p]:
    """Yield the memory pool that JAX allocates from, with its device current on this thread."""
    device, context, pool = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), device)
        yield pool
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)


def keep_freed_memory(ordinal: int) -> None:
    """Make the pool keep freed memory, or it would unmap and map activations in every step."""
    with _pool(ordinal) as pool:
        threshold = ctypes.c_uint64(2**64 - 1)
        _call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(threshold))


def release_freed_memory(ordinal: int) -> None:
    with _pool(ordinal) as pool:
        _call("cuCtxSynchronize")
        _call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))


def copy(ordinal: int, target: int, source: int, size: int) -> None:
    _write(ordinal, "cuMemcpyDtoD_v2", target, ctypes.c_uint64(source), size)


def zero(ordinal: int, target: int, size: int) -> None:
    _write(ordinal, "cuMemsetD8_v2", target, ctypes.c_ubyte(0), size)


def _write(ordinal: int, function: str, target: int, what: Any, size: int) -> None:
    """Write to device memory and wait for the default stream only: XLA may be capturing another."""
    with _pool(ordinal):
        _call(function, ctypes.c_uint64(target), what, ctypes.c_size_t(size))
        _call("cuStreamSynchronize", None)


def free_and_total_bytes(ordinal: int) -> tuple[int, int]:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _pool(ordinal):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value
