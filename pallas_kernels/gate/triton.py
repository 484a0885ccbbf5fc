"""SwiGLU, its clamped form, GeGLU and the squared ReLU inside Triton kernels.

Each gated one is `gate * up / damping(gate)`, of the values that `bounded` returns.
"""

import math

import triton
import triton.language as tl

from pallas_kernels.gate import LIMIT, SLOPE

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_LIMIT, _SLOPE = tl.constexpr(LIMIT), tl.constexpr(SLOPE)


@triton.jit
def bounded(gate, up, ACTIVATION: tl.constexpr):
    """Returns the float32 gate and up as the activation takes them. A clamp hides no NaN."""
    if ACTIVATION == "clamped":
        gate = tl.minimum(gate, _LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1.0
    return gate, up


@triton.jit
def damping(gate, ACTIVATION: tl.constexpr):
    """What the activation divides a float32 gate by. Since 1 + tanh(z) = 2 sigmoid(2 z), GELU is
    SiLU with another exponent."""
    if ACTIVATION == "gelu_tanh":
        gate *= _GELU_SLOPE + (0.044715 * _GELU_SLOPE) * gate * gate
    elif ACTIVATION == "clamped":
        gate *= _SLOPE
    return 1.0 + tl.exp(-gate)


@triton.jit
def squared_relu(up):
    up = tl.maximum(up, 0.0, tl.PropagateNan.ALL)
    return up * up
