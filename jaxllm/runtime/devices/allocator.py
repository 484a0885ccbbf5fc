"""How device memory is obtained, measured and given back."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.devices import cgroup, cuda
from jaxllm.types.errors import JaxllmError

# Bytes and count: room for the inputs and results of the steps in flight, at any batch size.
_HOLES = ((512, 64), (4096, 32), (65536, 16), (1 << 19, 6))
SPACER_BYTES = sum(size * count for size, count in _HOLES)  # what `steady` keeps on a GPU
_LIMIT_MARGIN = 0.05  # JAX's limit is a little under the fraction that it was given
_LOWER_LIMITS = (
    "Lower --gpu-memory-utilization, which leaves more room beside the KV cache, or "
    "--max-num-batched-tokens, which makes steps smaller."
)


class Memory(NamedTuple):
    """Total and free bytes, on the device that has least."""

    total: int
    free: int


def configure() -> None:
    """Choose JAX's allocator. Call it before JAX starts, or that takes 75% of each GPU for good.

    The driver's pool takes only what is asked for, does not fragment, and can give memory back.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # A thread for each GPU then launches a step while Python prepares the next.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "1.0")


def measure(*stages: Layout) -> Memory:
    """Return the least total and free memory among these stages' devices on this host."""
    if stages[0].gpu is None:
        count = sum(len(stage.mesh.local_devices) for stage in stages)
        return Memory(*(size // count for size in measure_host()))
    for stage in stages:
        release(stage)
    return least(_measure_gpu(device) for stage in stages for device in _gpus(stage))


def least(memories: Iterable[Memory]) -> Memory:
    return Memory(*map(min, zip(*memories, strict=True)))


def measure_host() -> Memory:
    host = psutil.virtual_memory()
    return Memory(host.total, min([host.available, *cgroup.room()]))


def describe_limit(layout: Layout, wanted_fraction: float) -> str | None:
    """Return a warning with its cure if JAX may use much less of a GPU than is wanted, or None."""
    for device in _gpus(layout)[:1]:
        total = cuda.free_and_total_bytes(device.local_hardware_id)[1]
        fraction = ((device.memory_stats() or {}).get("bytes_limit") or total) / total
        if fraction < wanted_fraction - _LIMIT_MARGIN:
            return (
                f"JAX may use only {fraction:.0%} of each GPU, as it was started before jaxllm or "
                "was given that limit. For more, restart the process or the notebook's kernel, and "
                "either create the LLM before any other use of JAX, or first set "
                "XLA_PYTHON_CLIENT_PREALLOCATE=false and XLA_CLIENT_MEM_FRACTION=1.0."
            )
    return None


def steady(layout: Layout) -> list[jax.Array]:
    """Keep a program's activation memory at the same address in every step. Returns the spacers.

    If it moves, XLA rewrites every node of the CUDA graph, which takes longer than a decode step.
    It moves when a small input is carved from the block that it has just freed. So this leaves
    small holes for those, between spacers that the caller must keep.
    """
    blocks = []
    for device in _gpus(layout):
        cuda.keep_freed_memory(device.local_hardware_id)
        for size, count in _HOLES:
            blocks += [jax.device_put(np.zeros(size, np.uint8), device) for _ in range(2 * count)]
    return jax.block_until_ready(blocks)[::2]


def release(layout: Layout) -> None:
    """Hand what has been freed back to the driver, for other libraries and processes."""
    for device in _gpus(layout):
        cuda.release_freed_memory(device.local_hardware_id)


@contextmanager
def explain_exhaustion(kind: type[JaxllmError], cure: str = _LOWER_LIMITS) -> Iterator[None]:
    """Turn JAX's out-of-memory errors in the block into an error of this `kind`, with the cure."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either, by where it notices
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise
        raise kind(f"The device ran out of memory. {cure}") from error


def _gpus(layout: Layout) -> list[jax.Device]:
    return layout.mesh.local_devices if layout.gpu else []


def _measure_gpu(device: jax.Device) -> Memory:
    free, total = cuda.free_and_total_bytes(device.local_hardware_id)
    # If JAX was started before us, it has a pool of its own and a limit.
    stats = device.memory_stats() or {}
    used = stats.get("bytes_in_use", 0)
    free += max(0, stats.get("pool_bytes", 0) - used)
    return Memory(total, min(free, (stats.get("bytes_limit") or total) - used))
