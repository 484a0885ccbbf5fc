"""What both Triton forms of Mamba-2's scan share: their constants, and a token's step."""

import math
from typing import Any

import triton
import triton.language as tl

from pallas_kernels.delta_rule import heads
from pallas_kernels.delta_rule.heads import softplus
from pallas_kernels.delta_rule.operands import Sizes
from pallas_kernels.mamba.operands import StepLimits


def constants(sizes: Sizes, limits: StepLimits) -> dict[str, Any]:
    least, most = limits
    return heads.constants(sizes) | {
        "LEAST": least or None,
        "MOST": most if most < math.inf else None,
    }


@triton.jit
def steps_of(dt, step_biases, head, mask, LEAST: tl.constexpr, MOST: tl.constexpr):
    """Return the steps of the tokens whose values `dt` points at, or zero if masked."""
    steps = softplus(tl.load(dt, mask, 0.0).to(tl.float32) + tl.load(step_biases + head))
    if LEAST is not None:
        steps = tl.maximum(steps, LEAST, tl.PropagateNan.ALL)
    if MOST is not None:
        steps = tl.minimum(steps, MOST, tl.PropagateNan.ALL)
    return tl.where(mask, steps, 0.0)
