"""Chooses the devices and the data type, and never falls back to the CPU in silence."""

import importlib
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh

from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import count_gpus, has_nvidia_gpu
from jaxllm.config.ranks import count_ranks
from jaxllm.parallel.mesh import stage_meshes
from jaxllm.parallel.sharding import Layout
from jaxllm.progress import log, muted
from jaxllm.quantization.precision import gpu_dtype
from jaxllm.runtime.devices import allocator, nccl
from jaxllm.runtime.devices.describe import describe_back_ends, describe_types
from jaxllm.types.errors import ConfigError
from pallas_kernels.target import MIN_COMPUTE_CAPABILITY, Gpu

_VISIBLE = "jax_cuda_visible_devices"
_INSTALL = (
    'Install the CUDA extra from the checkout, `pip install ".[cuda13]"` (`cuda12` for a driver '
    "before 580), or set JAX_PLATFORMS=cpu to run on the CPU."
)
_MORE_GPUS = (
    "check CUDA_VISIBLE_DEVICES. For the GPUs of several hosts, add --nnodes, or "
    "--distributed-executor-backend ray."
)
_FREE_GPU = (
    "Another process fills the GPU. End it (`nvidia-smi` lists them), or choose another GPU with "
    "CUDA_VISIBLE_DEVICES."
)


def choose_layouts(config: EngineConfig) -> list[Layout]:
    """Return a layout of the whole model on each stage's mesh, from this host's devices."""
    options = config.options
    count, needed = options.devices_per_replica, options.num_devices
    open_only(needed)
    devices = start_jax(needed)
    gpu = describe_gpu(devices[0])
    if len(devices) < needed:
        raise ConfigError(
            f"{options.describe_devices()}, but JAX has {len(devices)} "
            f"{devices[0].device_kind} device(s). Lower it, or "
            + (_MORE_GPUS if gpu else f"start with JAX_NUM_CPU_DEVICES={needed}.")
            + " JAX opens its devices once, for the first model, so a notebook's kernel must be "
            "restarted."
        )
    first = config.replica * count if options.data_parallel_size > 1 else 0
    return layouts_on(devices[first:][:count], config, gpu)


def choose_layout(config: EngineConfig) -> Layout:
    return choose_layouts(config)[0]


def layouts_on(devices: list[jax.Device], config: EngineConfig, gpu: Gpu | None) -> list[Layout]:
    meshes = stage_meshes(devices, config.options.tensor_parallel_size)
    layout, count = lay_out(config, meshes[0], gpu), len(devices)
    if gpu:
        place = f"{count} x {devices[0].device_kind}"
    else:
        place = "the CPU" + (f", as {count} simulated devices" if count > 1 else "")
    log.info("Running in %s on %s. %s", describe_types(layout), place, describe_back_ends(layout))
    return [replace(layout, mesh=mesh) for mesh in meshes]


def lay_out(config: EngineConfig, mesh: Mesh, gpu: Gpu | None) -> Layout:
    modes = config.options.enable_expert_parallel, config.options.batch_invariant
    dtype, ranks = choose_dtype(config, gpu), count_ranks(config.options)
    layout = Layout(config.model, mesh, dtype, gpu, config.lora, *modes, ranks=ranks)
    return replace(layout, processed_logprobs=config.options.logprobs_mode == "processed_logprobs")


def open_only(count: int) -> None:
    """Make JAX open only these GPUs.

    JAX makes a context, which takes memory, on every GPU that it is not told to leave alone.
    """
    is_chosen = jax.config.values[_VISIBLE] != "all"
    if is_chosen or xla_bridge.backends_are_initialized() or _asked_for_cpu():
        return
    if count < (present := count_gpus()):
        log.info("JAX opens %d of the %d GPUs. This process cannot use the others.", count, present)
        jax.config.update(_VISIBLE, ",".join(map(str, range(count))))


def start_jax(count: int) -> list[jax.Device]:
    """Start JAX, and return this host's devices.

    On a CPU, `count` are simulated, unless it is too late for that.
    """
    allocator.configure()
    nccl.configure()
    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with suppress(RuntimeError):  # too late; the caller counts what there is
            jax.config.update("jax_num_cpu_devices", count)
    try:
        with muted("jax._src.xla_bridge", _is_about_absent_gpu):
            devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        is_full = "OUT_OF_MEMORY" in str(error) or "DEVICE_UNAVAILABLE" in str(error)
        cure = _FREE_GPU if is_full else _INSTALL
        raise ConfigError(f"JAX could not start: {error}. {cure}") from error
    if devices[0].platform == "cpu" and not _asked_for_cpu() and has_nvidia_gpu():
        raise ConfigError(f"This machine has an NVIDIA GPU that JAX cannot use. {_INSTALL}")
    return devices


def _asked_for_cpu() -> bool:
    return (jax.config.values["jax_platforms"] or "").startswith("cpu")


def _is_about_absent_gpu(message: str) -> bool:
    """Whether this is the harmless stack that JAX logs with the CUDA extra and no GPU."""
    return "xla_cuda" in message and not has_nvidia_gpu()


def describe_gpu(device: jax.Device) -> Gpu | None:
    if device.platform == "cpu":
        return None
    is_nvidia = "cuda" in device.client.platform_version.lower()
    capability = int(device.compute_capability.replace(".", "")) if is_nvidia else 0
    if capability < MIN_COMPUTE_CAPABILITY:
        raise ConfigError(
            f"jaxllm's kernels need an NVIDIA GPU from Ampere (sm_80) on, and this is a "
            f"{device.device_kind}. Set JAX_PLATFORMS=cpu to run on the CPU."
        )
    gpu = choose_kernels(capability, device.core_count)
    try:
        importlib.import_module("pallas_kernels.triton_launch")
        if gpu.mosaic:  # programs from the cache are never traced, but need Mosaic's runtime
            importlib.import_module("pallas_kernels.attention.mosaic")
    except ImportError as error:
        raise ConfigError(f"The GPU kernels cannot be imported: {error}. {_INSTALL}") from error
    return gpu


def choose_kernels(compute_capability: int, multiprocessors: int) -> Gpu:
    return Gpu(compute_capability, multiprocessors, mosaic=compute_capability == 90)


def choose_dtype(config: EngineConfig, gpu: Gpu | None) -> np.dtype:
    # XLA's 16-bit matrix products are many times slower on a CPU.
    if gpu is None and config.options.dtype == "auto":
        return jnp.dtype("float32")
    return jnp.dtype(gpu_dtype(config.model, config.options))
