"""Mamba-2's selective scan, with the short convolution before it.

It is the delta rule's simpler relative: C, B and x take the places of q, k and v, and a token only
adds to the state. So the two share their `Memory`, their schedule and their convolution.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule.operands import Memory, Sizes
from pallas_kernels.delta_rule.schedule import LENGTH
from pallas_kernels.invariance import batch_invariant, in_blocks
from pallas_kernels.mamba import reference
from pallas_kernels.mamba.operands import Parameters, StepLimits
from pallas_kernels.target import Gpu

__all__ = ["Parameters", "selective_scan"]


def selective_scan(
    inputs: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    *,
    gpu: Gpu | None,
    limits: StepLimits,
) -> tuple[jax.Array, Memory]:
    """Returns the heads' gated outputs, float32 [tokens, heads * head dim], and the memory.

    C, B and x pass a causal convolution and SiLU. Then each token updates each head's matrix S,
    and reads it:

        step = clip(softplus(dt + step_bias), *limits)
        S = S * exp(-exp(log_rate) * step) + outer(B, step * x)
        output = (C @ S + skip * x) * silu(z)

    Args:
        inputs: [tokens, all C, all B, all x, all z and all dt]. Adjacent heads share C and B.
        schedule: from `delta_rule.schedule.plan`. Padding gives zeros.
    """
    operands = inputs, parameters, memory, schedule
    heads = Sizes.of(parameters, memory).value_heads
    if gpu is None:
        y, memory = reference.selective_scan(*operands, limits)
    else:
        y, memory = _on_a_gpu(*operands, limits, gpu)
    # XLA fuses this into the norm that follows.
    z = inputs[:, len(parameters.taps) : -heads].astype(jnp.float32)
    gated = y.astype(jnp.float32) * (jax.nn.silu(z) if gpu else in_blocks(jax.nn.silu, z))
    return jnp.where(schedule[:, LENGTH, None] > 0, gated, 0), memory


def _on_a_gpu(
    x: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    limits: StepLimits,
    gpu: Gpu,
) -> tuple[jax.Array, Memory]:
    from pallas_kernels.delta_rule import in_order
    from pallas_kernels.mamba import chunked, one_token

    weights, y = in_order.Weights(**parameters._asdict()), None
    if batch_invariant.value:
        y, memory = in_order.take_runs(x, None, weights, memory, schedule, None, gpu, limits)
        return y.reshape(len(x), -1), memory
    if len(x) > 1:
        y, memory = chunked.longer_runs(x, parameters, memory, schedule, limits, gpu)
        y, memory = in_order.take_runs(x, None, weights, memory, schedule, y, gpu, limits)
    return one_token.single_tokens(x, parameters, memory, schedule, y, limits, gpu)
