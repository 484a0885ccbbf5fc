"""A gated product of many tokens on Hopper, as a Pallas Mosaic GPU kernel.

cuBLAS would write the gate's and the up rows to memory, for another kernel to read again. Here they
meet in registers. Each multiprocessor keeps one block, which takes tile after tile. One of its
warpgroups copies, and two multiply. Two blocks form a cluster, and share each copy of the weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gate import Activation
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.mosaic import (
    COPIER_REGISTERS,
    MULTIPLIER_REGISTERS,
    MULTIPLIERS,
    ROWS,
    Ref,
    shared_tiles,
    wait_if,
)
from pallas_kernels.target import MOSAIC_TOKENS, Gpu

CLUSTER = 2
TOKENS, OUTPUTS, DEPTH = MULTIPLIERS * ROWS, 128, 64  # of a block's tile
STAGES = 4
BAND = 8  # clusters' tiles of tokens that run together, and stay in the L2 cache
# A smaller step gains only if its tiles keep so much of the GPU busy to the end.
MIN_EVEN_TOKENS, MIN_BUSY_SHARE = 1024, 0.92


class Shared(NamedTuple):
    inputs: Ref  # [STAGES, TOKENS, DEPTH]
    weights: Ref  # [STAGES, 2 * OUTPUTS, DEPTH], the gate's rows first
    filled: Ref
    used: Ref  # by the whole cluster
    results: Ref  # [MULTIPLIERS, ROWS, OUTPUTS]


def takes(x: jax.Array, weight: jax.Array, gpu: Gpu) -> bool:
    waves = len(x) // TOKENS * (len(weight) // (2 * OUTPUTS)) / gpu.multiprocessors
    is_even = len(x) >= MIN_EVEN_TOKENS and waves >= MIN_BUSY_SHARE * math.ceil(waves)
    return (
        x.dtype == weight.dtype
        and x.dtype.itemsize == 2
        and (is_even or len(x) >= MOSAIC_TOKENS)
        and len(x) % (CLUSTER * TOKENS) == len(weight) % (2 * OUTPUTS) == x.shape[1] % DEPTH == 0
    )


def gated_product(x: jax.Array, weight: jax.Array, gate: Activation, gpu: Gpu) -> jax.Array:
    """Returns the gated product [tokens, out] of x [tokens, in] and weight [2 * out, in]."""

    def gated_matmul(x: Ref, weight: Ref, out: Ref, shared: Shared) -> None:
        program, warpgroup = _Program(x, weight, out, shared, gate), lax.axis_index("warpgroup")
        pl.when(warpgroup == MULTIPLIERS)(program.copy)
        pl.when(warpgroup < MULTIPLIERS)(lambda: program.multiply(warpgroup))

    shared = Shared(
        shared_tiles((STAGES, TOKENS, DEPTH), x.dtype),
        shared_tiles((STAGES, 2 * OUTPUTS, DEPTH), x.dtype),
        plgpu.Barrier(num_arrivals=3, num_barriers=STAGES),
        plgpu.ClusterBarrier(
            collective_axes=("block",), num_barriers=STAGES, num_arrivals=MULTIPLIERS
        ),
        shared_tiles((MULTIPLIERS, ROWS, OUTPUTS), x.dtype),
    )
    return plgpu.kernel(
        gated_matmul,
        out_type=jax.ShapeDtypeStruct((len(x), len(weight) // 2), x.dtype),
        scratch_types=[shared],
        grid=(gpu.multiprocessors // CLUSTER,),
        grid_names=("cluster",),
        cluster=(CLUSTER,),
        cluster_names=("block",),
        num_threads=MULTIPLIERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(x, weight)


@dataclass(frozen=True)
class _Program:
    x: Ref
    weight: Ref
    out: Ref
    shared: Shared
    gate: Activation

    @property
    def steps(self) -> int:
        return self.x.shape[1] // DEPTH

    def _each_tile(self, visit: Callable[[jax.Array, jax.Array, jax.Array], None]) -> jax.Array:
        """Calls `visit(first token, first output, steps before)`. Returns the steps in all."""
        height, width = self.out.shape[0] // (CLUSTER * TOKENS), self.out.shape[1] // OUTPUTS
        cluster, clusters = lax.axis_index("cluster"), lax.axis_size("cluster")
        count = lax.div(height * width - cluster + clusters - 1, clusters)

        @pl.loop(0, count)
        def each(turn: jax.Array) -> None:
            tile = cluster + turn * clusters
            top, in_band = lax.div(tile, BAND * width) * BAND, lax.rem(tile, BAND * width)
            band = jnp.minimum(BAND, height - top)
            row = (top + lax.rem(in_band, band)) * CLUSTER + lax.axis_index("block")
            visit(row * TOKENS, lax.div(in_band, band) * OUTPUTS, turn * self.steps)

        return count * self.steps

    def copy(self) -> None:
        plgpu.set_max_registers(COPIER_REGISTERS, action="decrease")
        shared = self.shared

        def copy_tile(token: jax.Array, output: jax.Array, before: jax.Array) -> None:
            @pl.loop(0, self.steps)
            def copy_step(step: jax.Array) -> None:
                stage, columns = lax.rem(before + step, STAGES), pl.ds(step * DEPTH, DEPTH)
                wait_if(before + step >= STAGES, shared.used.at[stage])
                inputs, filled = self.x.at[pl.ds(token, TOKENS), columns], shared.filled.at[stage]
                plgpu.copy_gmem_to_smem(inputs, shared.inputs.at[stage], filled)
                for half in range(2):
                    plgpu.copy_gmem_to_smem(
                        self.weight.at[pl.ds(half * self.out.shape[1] + output, OUTPUTS), columns],
                        shared.weights.at[stage, pl.ds(half * OUTPUTS, OUTPUTS)],
                        filled,
                        collective_axes="block",
                    )

        steps = self._each_tile(copy_tile)
        for stage in range(STAGES):  # a block must outlive the other's last arrival here
            wait_if(steps > stage, shared.used.at[stage])

    def multiply(self, me: jax.Array) -> None:
        plgpu.set_max_registers(MULTIPLIER_REGISTERS, action="increase")
        shared = self.shared

        def release(step: jax.Array) -> None:
            plgpu.barrier_arrive(shared.used.at[lax.rem(step, STAGES)])

        def multiply_tile(token: jax.Array, output: jax.Array, before: jax.Array) -> None:
            def add_up(sums: Ref) -> jax.Array:
                @pl.loop(0, self.steps)
                def add_step(step: jax.Array) -> None:
                    stage = lax.rem(before + step, STAGES)
                    plgpu.barrier_wait(shared.filled.at[stage])
                    inputs = shared.inputs.at[stage, pl.ds(me * ROWS, ROWS)]
                    plgpu.wgmma(sums, inputs, shared.weights.at[stage].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: release(before + step - 1))

                return sums[...]

            y = pl.run_scoped(add_up, plgpu.ACC((ROWS, 2 * OUTPUTS), jnp.float32))
            release(before + self.steps - 1)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            shared.results[me] = apply_gate(y, self.gate).astype(self.out.dtype)
            plgpu.commit_smem()
            place = self.out.at[pl.ds(token + me * ROWS, ROWS), pl.ds(output, OUTPUTS)]
            plgpu.copy_smem_to_gmem(shared.results.at[me], place)

        self._each_tile(multiply_tile)
        plgpu.wait_smem_to_gmem(0)
