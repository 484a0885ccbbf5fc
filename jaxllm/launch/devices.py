"""Gives each replica its own devices."""

import os
from dataclasses import replace
from typing import NamedTuple

from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import count_gpus
from jaxllm.config.options import EngineOptions
from jaxllm.types.errors import ConfigError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Assignment(NamedTuple):
    """The config and the environment of one replica's process."""

    config: EngineConfig
    environment: dict[str, str]  # what its process gets, over ours


def assign_devices(config: EngineConfig) -> list[Assignment]:
    """Give each replica's process only its own GPUs, since JAX takes memory on all that it sees."""
    options = config.options
    count, size = options.data_parallel_size, options.devices_per_replica
    if count == 1 or options.distributed_executor_backend == "ray":  # each reserves its own
        return [Assignment(replace(config, replica=replica), {}) for replica in range(count)]
    single = replace(options, data_parallel_size=1)
    alone = [replace(config, options=single, replica=replica) for replica in range(count)]
    gpus = _visible_gpus()
    if not gpus:  # a child runs on the CPU, or says why JAX cannot start
        return [Assignment(each, {}) for each in alone]
    if len(gpus) < count * size:
        raise ConfigError(_too_few(options, len(gpus)))
    return [
        Assignment(each, {_VISIBLE: ",".join(gpus[each.replica * size :][:size])}) for each in alone
    ]


def _visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if os.environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        return []
    count = count_gpus()
    if _VISIBLE in os.environ:  # the driver counts its entries up to the first that names no GPU
        return [name.strip() for name in os.environ[_VISIBLE].split(",")][:count]
    return [str(index) for index in range(count)]


def _too_few(options: EngineOptions, found: int) -> str:
    count, size = options.data_parallel_size, options.devices_per_replica
    where = (
        f"{_VISIBLE}={os.environ[_VISIBLE]} leaves" if _VISIBLE in os.environ else "this host has"
    )
    return (
        f"--data-parallel-size {count} needs {count * size} GPUs, {size} for each replica, but "
        f"{where} {found}. Lower it, or add --distributed-executor-backend ray for the GPUs of "
        "a cluster."
    )
