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
    elif batch_invariant.value:
        from pallas_kernels.delta_rule.in_order import all_runs

        gates = reference.steps_and_decays(inputs[:, -heads:], parameters, limits)
        y, memory = all_runs(
            *(inputs, gates, parameters, memory, schedule, gpu),
            delta=False,
            biases=parameters.biases,
            skips=parameters.skips,
        )
        y = y.reshape(len(y), -1)
    else:
        from pallas_kernels.mamba import chunked, one_token

        longer = None
        if len(inputs) > 1:
            longer, memory = chunked.longer_runs(*operands, limits, gpu)
        y, memory = one_token.single_tokens(
            inputs, parameters, memory, schedule, longer, limits, gpu
        )
    # XLA fuses this into the norm that follows.
    z = inputs[:, len(parameters.taps) : -heads].astype(jnp.float32)
    gated = y.astype(jnp.float32) * (jax.nn.silu(z) if gpu else in_blocks(jax.nn.silu, z))
    return jnp.where(schedule[:, LENGTH, None] > 0, gated, 0), memory
