"""What the Mosaic GPU kernels share. In each block, two warpgroups multiply and a third copies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any

MULTIPLIERS = 2
ROWS = 64  # of one tensor-core product, and so of one warpgroup
ROW_TILE = 8  # shared memory is addressed in this many rows
SWIZZLE_BYTES = 128
# Of each thread. The three warpgroups have 504 between them.
COPIER_REGISTERS, MULTIPLIER_REGISTERS = 40, 232


def shared_tiles(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory, laid out as the tensor cores read it."""
    columns = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    tiling = plgpu.TilingTransform((ROW_TILE, columns))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def wait_if(condition: jax.Array, barrier: Ref) -> None:
    pl.when(condition)(lambda: plgpu.barrier_wait(barrier))
