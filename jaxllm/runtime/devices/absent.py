"""Lays a model out on GPUs that are not here. Programs for them compile, but cannot run."""

import importlib
from typing import Any

from jax.experimental import topologies
from jax.sharding import AbstractMesh

from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import GpuModel
from jaxllm.parallel.mesh import TENSOR
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.devices.layouts import choose_kernels, lay_out
from pallas_kernels.target import Gpu

_CUDA_VERSION = "13.0.0"  # decides what XLA may put in a CUDA graph


def abstract_layout(config: EngineConfig, gpu: Gpu | None) -> Layout:
    """Return a layout on no devices, which is enough to count bytes and to trace."""
    mesh: Any = AbstractMesh((config.options.tensor_parallel_size,), (TENSOR,))
    return lay_out(config, mesh, gpu)


def target_of(gpu: GpuModel) -> Gpu:
    return choose_kernels(gpu.compute_capability, gpu.multiprocessors)


def compile_only_devices(gpu: GpuModel, devices: int) -> list[Any]:
    """Return GPUs that can only be compiled for. Raises ImportError without the CUDA extra."""
    major, minor = divmod(gpu.compute_capability, 10)
    threads, fpus = 1536 if minor else 2048, 64 if gpu.compute_capability == 80 else 128
    description = f"""
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {gpu.multiprocessors} device_memory_size: {gpu.memory_bytes}
            memory_bandwidth: {int(gpu.bytes_per_s)}
            shared_memory_per_block_optin: {gpu.shared_bytes}
            shared_memory_per_core: {gpu.shared_bytes + 1024} shared_memory_per_block: 49152
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            fpus_per_core: {fpus} l2_cache_size: {gpu.l2_bytes} clock_rate_ghz: {gpu.clock_ghz}
            device_interconnect_info {{ active_links: {gpu.nvlinks} }}
            driver_version: "{_CUDA_VERSION}" runtime_version: "{_CUDA_VERSION}"
        }}
        platform_name: "CUDA"
    """
    importlib.import_module("pallas_kernels.triton_launch")
    try:
        topology = topologies.get_topology_desc(
            "absent", "cuda", target_config=description, topology=f"1x1x{devices}"
        )
    except RuntimeError as error:  # by the JAX version, not implemented or an unknown back end
        raise ImportError(f"JAX has no CUDA plugin that works: {error}") from error
    return topology.devices
