"""What the kernels for one token and for many have in common."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from pallas_kernels.fp8 import Fp8
from pallas_kernels.gate import Activation, count_parts
from pallas_kernels.gate.triton import bounded, damping, squared_relu


class Fused(NamedTuple):
    """What surrounds a product, in the order in which it applies."""

    norm: jax.Array | None = None  # [in]
    eps: float = 0.0
    routing_weights: jax.Array | None = None  # float32, one for each pair
    bias: jax.Array | None = None  # [weight rows], or [experts, weight rows]
    gate: Activation | None = None
    residual: jax.Array | None = None


class Shape(NamedTuple):
    """A weight, as it is compiled into a kernel."""

    inputs: int
    outputs: int  # after the gate, if there is one
    parts: int  # 2 with a gate
    gate: Activation | None
    group: int | None = None  # inputs under one scale
    scale_rows: int = 1  # outputs under one scale
    scale_height: int = 0
    scale_width: int = 0


def shape_of(shape: tuple[int, ...], gate: Activation | None) -> Shape:
    *_, out, width = shape
    parts = count_parts(gate)
    return Shape(width, out // parts, parts, gate)


def unpack(
    weight: jax.Array | Fp8, gate: Activation | None
) -> tuple[jax.Array, jax.Array | None, Shape]:
    size = shape_of(weight.shape, gate)[:4]
    if not isinstance(weight, Fp8):
        return weight, None, Shape(*size)
    group = weight.group if weight.scales.shape[-1] > 1 else None
    return weight.values, weight.scales, Shape(*size, group, weight.rows, *weight.scales.shape[-2:])


@triton.jit
def weight_row(lanes, SHAPE: tl.constexpr):
    """Returns each lane's row. Gate and up rows alternate, so that one product gives both.

    Rows past the end repeat the last one, so that loops need no masks for them.
    """
    return tl.minimum(lanes // SHAPE.parts, SHAPE.outputs - 1) + lanes % SHAPE.parts * SHAPE.outputs


@triton.jit
def scales_of(scales, expert, rows, SHAPE: tl.constexpr):
    """Returns where the scales of these rows start."""
    return scales + (expert * SHAPE.scale_height + rows // SHAPE.scale_rows) * SHAPE.scale_width


@triton.jit
def bias_of(bias, expert, SHAPE: tl.constexpr):
    """Returns where an expert's bias starts. For -1, whose result is unused, it is the first's."""
    return bias + tl.maximum(expert, 0) * (SHAPE.parts * SHAPE.outputs)


@triton.jit
def summed_biases(bias, experts, routing_weights, rows, SHAPE: tl.constexpr, TERMS: tl.constexpr):
    """Returns float32 [rows]: the biases of one token's TERMS experts, weighted and added up."""
    total = tl.zeros(rows.shape, tl.float32)
    for term in tl.static_range(TERMS):
        expert = tl.load(experts + term)
        own = tl.load(bias_of(bias, expert, SHAPE) + rows, expert >= 0, 0.0).to(tl.float32)
        if routing_weights is not None:
            own *= tl.load(routing_weights + term)
        total += own
    return total


@triton.jit
def activate(y, bias, rows, SHAPE: tl.constexpr):
    """Applies the bias and the gate: y [tokens, weight rows] to [tokens, outputs]."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if SHAPE.parts == 2:
        gate, up = tl.split(y.reshape(y.shape[0], y.shape[1] // 2, 2))
        activation: tl.constexpr = SHAPE.gate  # Triton cannot pass on a bare string
        gate, up = bounded(gate, up, activation)
        y = gate * up / damping(gate, activation)
    elif SHAPE.gate is not None:
        y = squared_relu(y)
    return y
