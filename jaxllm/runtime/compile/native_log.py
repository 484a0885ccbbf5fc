"""Keeps one message of a native library off standard error. XLA has only a level for all of them.

The C library's `stderr` stream is pointed at a filter. Python, its crash reports and child
processes write to the file descriptor, which stays as it is.
"""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

# A process, so that the last words of a fatal error still come out.
_FILTER = """
import os, sys
for line in sys.stdin.buffer:
    if sys.argv[1].encode() not in line:
        os.write(2, line)
"""
_STDERR, _UNBUFFERED = 2, 2

_lock, _active = threading.Lock(), ExitStack()
_users = 0


@contextmanager
def hiding(text: str) -> Iterator[None]:
    """Drop the lines that contain `text`. Blocks that overlap share the first one's filter."""
    global _users
    with _lock:
        if not _users:
            _active.enter_context(_filtered(text))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _active.close()


@contextmanager
def _filtered(text: str) -> Iterator[None]:
    stderr, (stream, descriptor) = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stderr"), _stream()
    command = [sys.executable, "-I", "-S", "-c", _FILTER, text]
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )
    assert child.stdin is not None
    with child.stdin:
        os.dup2(child.stdin.fileno(), descriptor, inheritable=False)
    original, stderr.value = stderr.value, stream
    try:
        yield
    finally:
        stderr.value = original
        os.dup2(_STDERR, descriptor, inheritable=False)
        # A process that was forked meanwhile holds the pipe open, so the filter may outlive this.
        threading.Thread(target=child.wait, name="jaxllm-log-filter", daemon=True).start()


@cache
def _stream() -> tuple[int, int]:
    """A C stream and its descriptor. It is never closed, as another thread may be writing to it."""
    libc, descriptor = ctypes.CDLL(None), os.dup(_STDERR)
    libc.fdopen.restype = ctypes.c_void_p
    stream = libc.fdopen(descriptor, b"w")
    libc.setvbuf(ctypes.c_void_p(stream), None, _UNBUFFERED, ctypes.c_size_t(0))
    return stream, descriptor
