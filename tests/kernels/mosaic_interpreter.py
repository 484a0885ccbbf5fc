"""Mosaic GPU kernels with no GPU: in JAX's interpreter, which checks barriers, and assembled."""

import os
import re
from contextlib import contextmanager
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxllm.config.gpus import GPUS
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.devices.absent import compile_only_devices
from pallas_kernels.attention.mosaic import kernel
from pallas_kernels.mosaic import COPIER_REGISTERS, MULTIPLIER_REGISTERS

_wgmma, _copy = plgpu.wgmma, plgpu.copy_gmem_to_smem


def _read(tile):
    """Read a tile as tensor cores do, but in a way that the race detector can see."""
    values = tile[...]
    plgpu.commit_smem()
    return values


def _watched_wgmma(sums, left, right):
    _read(left), _read(right)
    _wgmma(sums, left, right)


def _add_product(values, weights, tile):
    """The interpreter's tensor cores take no operand from registers."""
    return values + jnp.dot(weights, _read(tile), preferred_element_type=jnp.float32)


def _copy_alone(source, target, barrier, collective_axes=None):
    """The interpreter has no multicast, so each block of a cluster copies for itself."""
    _copy(source, target, barrier)


@contextmanager
def interpreted():
    with (
        patch.object(kernel, "add_product", _add_product),
        patch.object(plgpu, "wgmma", _watched_wgmma),
        patch.object(plgpu, "copy_gmem_to_smem", _copy_alone),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
    jax.effects_barrier()
    assert not gpu_callbacks.get_races().races_found


def assert_assembles(function, arrays, capfd):
    """Assert that the kernel assembles for an H100, with no spill and no serialized product."""
    on_h100 = jax.sharding.SingleDeviceSharding(*compile_only_devices(GPUS["h100"], 1))
    arrays = jax.tree.map(lambda array: array.update(sharding=on_h100), arrays)
    with patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        jax.jit(function).trace(**arrays).lower().compile(xla_options(on_gpu=True))
    report = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"]
    assert "Performance Loss" not in report
    # With fewer to start from, the warpgroups that ask for more would wait for ever.
    assert f"Used {(COPIER_REGISTERS + 2 * MULTIPLIER_REGISTERS) // 3} registers" in report
