"""The GPUs that a deployment can be planned for, each in its SXM form, and those of this host."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

MAX_DEVICES = 16  # in one machine


class GpuModel(NamedTuple):
    compute_capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may use
    memory_bytes: int  # as CUDA reports it with ECC on, which is less than nvidia-smi's figure
    bytes_per_s: float  # peak
    flops_per_s: float  # peak, for dense 16-bit matrix products
    l2_bytes: int
    clock_ghz: float  # boosted
    nvlinks: int


GPUS = {
    "l4": GpuModel(89, 58, 101_376, 23_583_784_960, 0.300e12, 121e12, 48 << 20, 2.04, 0),
    "l40s": GpuModel(89, 142, 101_376, 47_670_000_000, 0.864e12, 362e12, 96 << 20, 2.52, 0),
    "a100-40gb": GpuModel(80, 108, 166_912, 42_298_834_944, 1.555e12, 312e12, 40 << 20, 1.41, 12),
    "a100-80gb": GpuModel(80, 108, 166_912, 85_100_068_864, 2.039e12, 312e12, 40 << 20, 1.41, 12),
    "h100": GpuModel(90, 132, 232_448, 85_017_493_504, 3.352e12, 990e12, 50 << 20, 1.98, 18),
    "h200": GpuModel(90, 132, 232_448, 150_100_000_000, 4.800e12, 990e12, 60 << 20, 1.98, 18),
    "b200": GpuModel(100, 148, 232_448, 191_502_876_672, 7.672e12, 2250e12, 126 << 20, 1.965, 18),
}


def has_nvidia_gpu() -> bool:
    """Return whether this host has an NVIDIA GPU that it may use, whether or not JAX finds it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def count_gpus() -> int:
    """Count GPUs through the driver, which unlike JAX takes no memory on them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if failed else count.value
