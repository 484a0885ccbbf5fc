"""Calls to the CUDA driver, to measure, copy and release GPU memory."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from jaxllm.types.errors import ConfigError

_RELEASE_THRESHOLD = 4  # CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
_PORTABLE = 1  # CU_MEMHOSTALLOC_PORTABLE
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_SLEEP_UNTIL_DONE = 1 | 2  # CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING
_LIBRARY = "libcuda.so.1"


@cache
def _driver(keep_gil: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if keep_gil else ctypes.CDLL)(_LIBRARY)


def _call(function: str, *arguments: Any, keep_gil: bool = False) -> None:
    if code := getattr(_driver(keep_gil), function)(*arguments):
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


def allocate_pinned(ordinal: int, size: int) -> int:
    """Return the address of page-locked host memory, which GPUs can copy without the CPU."""
    address = ctypes.c_void_p()
    with _pool(ordinal):
        _call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE)
    return address.value or 0


def free_pinned(ordinal: int, address: int) -> None:
    with _pool(ordinal):
        _call("cuMemFreeHost", ctypes.c_void_p(address))


class CopyStream:
    """A stream for copies in one direction, which neither waits for XLA's nor holds it up.

    Calls that return at once keep the GIL, as getting it back could take milliseconds.
    """

    def __init__(self, ordinal: int, *, to_host: bool) -> None:
        self._device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._stream = ctypes.c_void_p()
        self._function = "cuMemcpyDtoHAsync_v2" if to_host else "cuMemcpyHtoDAsync_v2"
        _call("cuDeviceGet", ctypes.byref(self._device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)
        with self._current():
            _call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)

    @contextmanager
    def copying(self, spans: Iterable[tuple[int, int, int]]) -> Iterator[None]:
        """Start a copy for each (target, source, bytes), and wait for them when the block ends."""
        event = ctypes.c_void_p()
        with self._current():
            for target, source, size in spans:
                ends = ctypes.c_uint64(target), ctypes.c_uint64(source)
                _call(self._function, *ends, ctypes.c_size_t(size), self._stream, keep_gil=True)
            _call("cuEventCreate", ctypes.byref(event), _SLEEP_UNTIL_DONE, keep_gil=True)
            _call("cuEventRecord", event, self._stream, keep_gil=True)
        try:
            yield
        finally:
            with self._current():
                _call("cuEventSynchronize", event)
                _call("cuEventDestroy_v2", event, keep_gil=True)

    def close(self) -> None:
        with self._current():
            _call("cuStreamDestroy_v2", self._stream)
        _call("cuDevicePrimaryCtxRelease_v2", self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context, keep_gil=True)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()), keep_gil=True)


def free_and_total_bytes(ordinal: int) -> tuple[int, int]:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _pool(ordinal):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value
