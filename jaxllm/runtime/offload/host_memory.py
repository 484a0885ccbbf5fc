"""What memory the host and its cgroup can give, and whether an offload size fits. No JAX."""

import psutil

from jaxllm.runtime.devices import cgroup
from jaxllm.types.errors import ConfigError

GIB = 2**30
SPARE_BYTES = GIB  # pinned memory never makes way, and the compiler and requests need some too


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *cgroup.room()])


def require(size: int, replicas: int = 1) -> None:
    """Raise ConfigError unless each replica can have so many bytes."""
    available = psutil.virtual_memory().available
    free = min([available, *cgroup.room()])
    if size * replicas <= free - SPARE_BYTES:
        return
    each = f" for each of {replicas} replicas" * (replicas > 1)
    owner = "this host has" if free == available else "the container's memory limit leaves"
    raise ConfigError(
        f"--kv-offloading-size needs {size / GIB:.2f} GiB of host memory{each}, and {owner} "
        f"{free / GIB:.2f} GiB free, of which {SPARE_BYTES / GIB:g} GiB must stay so. Lower it, or "
        f"{'free some memory' if free == available else 'raise that limit'}."
    )
