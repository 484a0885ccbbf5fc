"""Compiled programs on disk, so that a warm start neither traces nor compiles."""

import hashlib
import os
import pickle
import stat
import tempfile
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental import serialize_executable

from jaxllm import environment
from jaxllm.progress import log

MAX_UNUSED_SECONDS = 30 * 24 * 3600
_DIGEST_BYTES = 32
_ZLIB_HEADER = b"\x78\x01"  # at level 1
_PARTIAL = ".jaxllm-partial"


def default_folder() -> Path:
    return environment.cache_folder() / "executables"


class ExecutableCache:
    """Compiled programs on disk. An entry that cannot be read or written is compiled instead."""

    def __init__(self, folder: Path, fingerprint: str, devices: Sequence[jax.Device]) -> None:
        self._folder, self._fingerprint, self._devices = folder, fingerprint, devices
        self._readable = self._writable = False
        if environment.DISABLE_COMPILE_CACHE.is_on():
            return
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._readable = self._writable = _is_private(folder.stat())
        except OSError as error:
            self._stop_writing(error)
            return
        if self._readable:
            self._drop_unused()
        else:
            log.warning(
                "Ignoring the executable cache %s: it holds code, and others can write to it. "
                "Make it yours alone (chmod 700), or set JAXLLM_CACHE_DIR.",
                folder,
            )

    def load(self, name: str) -> jax.stages.Compiled | None:
        if not self._readable:
            return None
        path = self._path(name)
        try:
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    raise ValueError("others can write to it")
                digest, body = file.read(_DIGEST_BYTES), file.read()
            if digest != _digest(path, body):
                raise ValueError("its checksum is wrong")
            payload, in_tree, out_tree = pickle.loads(zlib.decompress(body))
            compiled = serialize_executable.deserialize_and_load(
                *(payload, in_tree, out_tree),
                backend=self._devices[0].client,
                execution_devices=self._devices,
            )
        except FileNotFoundError:
            return None
        except Exception as error:  # whatever is wrong with it, compiling is the cure
            log.warning("Rebuilding %s: %s.", path, error)
            return None
        with suppress(OSError):
            path.touch()
        return compiled

    def store(self, name: str, compiled: jax.stages.Compiled) -> None:
        if not self._writable:
            return
        path = self._path(name)
        body = zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), level=1)
        try:
            # Renamed when whole, so that a crash or a simultaneous start never shows half of it.
            with tempfile.NamedTemporaryFile(
                suffix=_PARTIAL, dir=self._folder, delete_on_close=False
            ) as file:
                file.write(_digest(path, body) + body)
                file.close()
                os.replace(file.name, path)
        except OSError as error:
            self._stop_writing(error)

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._fingerprint}-{name}"

    def _drop_unused(self) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                with suppress(OSError):  # another start may have deleted it
                    status = path.lstat()
                    unused = time.time() - status.st_mtime > MAX_UNUSED_SECONDS
                    if unused and stat.S_ISREG(status.st_mode) and _is_ours(path):
                        path.unlink()

    def _stop_writing(self, error: OSError) -> None:
        self._writable = False
        log.warning(
            "Cannot write to the executable cache %s (%s), so the next start will compile again. "
            "Make room there, or set JAXLLM_CACHE_DIR.",
            *(self._folder, error.strerror),
        )


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + body).digest()


def _is_ours(path: Path) -> bool:
    """Whether `store` wrote this file. The folder may hold a user's too, under any name."""
    if path.suffix == _PARTIAL:
        return True
    with path.open("rb") as file:
        digest, header = file.read(_DIGEST_BYTES), file.read(len(_ZLIB_HEADER))
        return header == _ZLIB_HEADER and digest == _digest(path, header + file.read())


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
