"""Gets each program's executable: from memory, from disk, or by compiling it."""

import hashlib
import os
import platform
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol

import jax
from jax.sharding import Mesh

from jaxllm import installation
from jaxllm.progress import phase
from jaxllm.runtime.compile.executable_cache import ExecutableCache, default_folder
from jaxllm.runtime.compile.xla import compile_program, xla_options

MAX_THREADS = 16
QUIET_SECONDS = 0.1  # a shorter wait is not worth a line in the log
_TOOLCHAIN = ("jax", "jaxlib", "flax", "triton", "jax-cuda12-pjrt", "jax-cuda13-pjrt")


class Traceable(Protocol):
    """Programs for one mesh, by name."""

    @property
    def mesh(self) -> Mesh: ...
    @property
    def facts(self) -> list[object]: ...
    def trace(self, name: str) -> jax.stages.Traced: ...


class Compiler:
    def __init__(self, programs: Traceable, *, cuda_graphs: bool) -> None:
        self._programs = programs
        devices = list(programs.mesh.devices.flat)
        self._options = xla_options(devices[0].platform != "cpu", cuda_graphs)
        self._cache = ExecutableCache(default_folder(), self._fingerprint(devices), devices)
        self._executables: dict[str, Future[jax.stages.Compiled]] = {}
        self._tracing = threading.Lock()

    def start(self, names: list[str]) -> list[Future[jax.stages.Compiled]]:
        """Start compiling these programs in the background, unless that has been done."""
        pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1), "jaxllm-compile")
        for name in names:
            if name not in self._executables:
                self._executables[name] = pool.submit(self._load_or_compile, name)
        pool.shutdown(wait=False)
        return [self._executables[name] for name in names]

    def __getitem__(self, name: str) -> jax.stages.Compiled:
        future = self._executables.get(name) or self.start([name])[0]
        if not future.done():
            _wait_for([future], f"Compiling {name}")
        return future.result()

    def close(self) -> None:
        running = [future for future in self._executables.values() if not future.cancel()]
        self._executables.clear()
        _wait_for(running, "Waiting for the compiler, which cannot be interrupted")

    def _load_or_compile(self, name: str) -> jax.stages.Compiled:
        return self._cache.load(name) or self._compile(name)

    def _compile(self, name: str) -> jax.stages.Compiled:
        with self._tracing:  # it holds the GIL, so threads would only slow each other down
            traced = self._programs.trace(name)
        compiled = compile_program(traced.lower(), self._options)
        # What JAX's own cache returns can be serialized again, but then lacks its kernels.
        if not jax.config.values["jax_compilation_cache_dir"]:
            self._cache.store(name, compiled)
        return compiled

    def _fingerprint(self, devices: list[jax.Device]) -> str:
        """Return a hash of everything that a program is made from."""
        facts = [
            # They differ if an upgrade came after the import. Then the modules in memory may be
            # any mix of the two, and no other process may use what they compile.
            _CODE_AT_IMPORT if _describe_code() == _CODE_AT_IMPORT else _THIS_PROCESS,
            *(*self._programs.facts, self._programs.mesh.shape, jax.process_index()),
            *(jax.process_count(), jax.process_count() > 1 and jax.local_device_count()),
            # XLA picks some collectives by whether their devices share a host.
            [(device.id, device.process_index, device.device_kind) for device in devices],
            *(devices[0].client.platform_version, _processor(), sys.version),
            *(self._options, os.environ.get("XLA_FLAGS"), jax.config.values["jax_enable_x64"]),
            jax.config.values["jax_default_matmul_precision"],
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _wait_for(futures: list[Future[jax.stages.Compiled]], doing: str) -> None:
    if wait(futures, timeout=QUIET_SECONDS).not_done:
        with phase(doing):
            wait(futures)


def _describe_code() -> str:
    return repr([installation.source_digest(), *map(installation.version_of, _TOOLCHAIN)])


def _processor() -> str:
    """Describe this CPU, for the cache's key.

    CPU programs use every instruction of the machine that compiled them.
    """
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.platform()


_CODE_AT_IMPORT, _THIS_PROCESS = _describe_code(), os.urandom(16)
