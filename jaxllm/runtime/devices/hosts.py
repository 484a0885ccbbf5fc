"""Joins this host's devices with those of other hosts."""

import os
from functools import partial
from typing import NamedTuple

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from jaxllm.config.engine import EngineConfig
from jaxllm.parallel.sharding import Layout
from jaxllm.progress import phase
from jaxllm.runtime.devices.layouts import describe_gpu, layouts_on, open_only, start_jax
from jaxllm.types.errors import ConfigError

JOIN_SECONDS = 60
# When a host misses this, JAX aborts the healthy ones. The engine's own watch names the right one.
HEARTBEAT_SECONDS = 24 * 3600


class Membership(NamedTuple):
    coordinator: str  # the address of the first host, with a free port
    rank: int  # of this host
    device_counts: list[int]  # of each host
    ip: str


def join(config: EngineConfig, member: Membership) -> list[Layout]:
    """Join the other hosts, and return the whole model's layout on each stage's mesh.

    Every host must call this at the same time.
    """
    count = member.device_counts[member.rank]
    jax.config.update("jax_num_cpu_devices", count)
    open_only(count)
    if len(member.device_counts) > 1:
        # As in `xla_options`, for what is compiled without them: hosts differ in their programs.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}".rstrip()
        with phase(f"Connecting to {member.coordinator}"):
            _connect(member)
    with phase("Starting the devices"):
        local = start_jax(count)
    if len(local) != count:
        raise ConfigError(
            f"This host's share is {count} GPUs, but JAX finds {len(local)}. Check "
            "CUDA_VISIBLE_DEVICES there, and --nnodes or Ray's --num-gpus."
        )
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(kinds := {device.device_kind for device in devices}) > 1:
        raise ConfigError(f"The hosts' GPUs must be alike, and are: {', '.join(sorted(kinds))}.")
    return layouts_on(devices, config, describe_gpu(local[0]))


def _connect(member: Membership) -> None:
    jax.distributed.initialize(
        member.coordinator,
        len(member.device_counts),
        member.rank,
        cluster_detection_method="deactivate",  # it would ask a cloud's metadata server
        coordinator_bind_address=member.coordinator,
        initialization_timeout=JOIN_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    # Simulated devices would talk at the address of the host's name, perhaps on another network.
    client = distributed.global_state.client
    assert client is not None
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=member.ip)
    factory = partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
