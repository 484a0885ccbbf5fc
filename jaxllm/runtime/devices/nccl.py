"""How NCCL is set up, and the scratch memory that it takes beside JAX's pool.

All collectives are NCCL's: `xla.py` says why. Its scratch belongs to the connections between GPUs,
so all programs share it. The sizes are those of NCCL 2.28's defaults on an NVSwitch, where it opens
the most channels.
"""

import os

from jaxllm.parallel.sharding import Layout

MIB = 2**20
_KERNEL_BYTES = 256 * MIB  # an estimate of its code and stacks
_CONNECTION_BYTES = 12 * MIB  # one channel to one peer: a buffer for each protocol, and its flags
_MULTICAST_BYTES = 2 * MIB  # one channel of one GPU, for sums within the switch


def configure() -> None:
    """Set NCCL's environment variables. Call it before the first collective."""
    # Registering a graph's buffers makes the ranks wait for each other while they record it. XLA
    # records again on just the ranks whose buffers moved, and those would wait for ever.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def scratch_bytes(layout: Layout) -> int:
    """Estimate the bytes that a stage's collectives take on each of its GPUs."""
    size, neighbours = layout.mesh.size, (not layout.is_first) + (not layout.is_last)
    if layout.gpu is None or (size == 1 and not neighbours):
        return 0
    capability = layout.gpu.compute_capability
    channels = 64 if capability >= 100 else 32
    peers = neighbours + min(2, size - 1)  # rings and trees reach the two nearest of a stage
    if layout.batch_invariant and size > 2:  # an all-to-all connects to every other, apart
        peers += size - 1
    multicast = size * channels // 2 * _MULTICAST_BYTES if capability >= 90 and size > 2 else 0
    return _KERNEL_BYTES + peers * channels * _CONNECTION_BYTES + multicast
