"""Calls a Triton kernel from JAX, inside or outside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from triton._utils import canonicalize_dtype

from pallas_kernels.target import Gpu
from pallas_kernels.triton_call import Buffer, Call, primitive
from pallas_kernels.triton_ptx import Source


def launch(
    kernel: Any,
    *inputs: jax.Array | tuple[jax.Array, ...] | int | None,
    updates: Sequence[jax.Array | tuple[jax.Array, ...]] = (),
    outputs: Sequence[jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...]] = (),
    grid: tuple[int, ...],
    gpu: Gpu,
    num_warps: int = 4,
    num_stages: int = 3,
    max_registers: int | None = None,
    **named: Any,
) -> list[jax.Array]:
    """Run `kernel(*inputs, *updates, *outputs)`. Returns the outputs, then the arrays updated.

    The outputs go to the parameters that `named` leaves over. A tuple is one parameter, but
    is returned flat.
    """
    operands = [leaf for leaf in jax.tree.leaves((inputs, updates)) if not isinstance(leaf, int)]
    new, updated = jax.tree.leaves(outputs), jax.tree.leaves(updates)
    buffers = iter(map(Buffer, range(len(operands) + len(new))))
    values: list[Buffer | int] = []

    def describe(value: Any) -> str:
        if isinstance(value, int):
            values.append(value)
            return "i32"
        values.append(next(buffers))
        return "*" + canonicalize_dtype(np.dtype(value.dtype).name)

    unnamed = [name for name in kernel.arg_names if name not in named]
    arguments = named | dict(zip(unnamed, (*inputs, *updates, *outputs), strict=True))
    types, constants = [], []
    for name in kernel.arg_names:
        value = arguments[name]
        # Triton itself makes a constant of a 1.
        if name in named or value is None or (isinstance(value, int) and value == 1):
            types.append((name, "constexpr"))
            constants.append((name, value))
        else:
            types.append((name, jax.tree.map(describe, value)))

    options = (gpu.compute_capability, num_warps, num_stages, max_registers)
    first_update = len(operands) - len(updated)
    call = Call(
        Source(kernel, tuple(types), tuple(constants), repr(constants), *options),
        tuple(values),
        tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in new + updated),
        tuple((first_update + i, len(new) + i) for i in range(len(updated))),
        (*map(int, grid), 1, 1)[:3],
    )
    # A custom call claims that its result is the same on every device. Saying that it varies
    # like its operands makes a forgotten all-reduce a type error.
    axes = tuple({axis for operand in operands for axis in jax.typeof(operand).mat.varying})
    return [jax.lax.pcast(y, axes, to="varying") for y in primitive.bind(*operands, call=call)]
