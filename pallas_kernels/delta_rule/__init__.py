"""The gated delta rule, with the short convolution before it and the gated norm after it."""

import jax

from pallas_kernels.delta_rule import reference
from pallas_kernels.delta_rule.operands import Memory, Parameters
from pallas_kernels.delta_rule.schedule import LENGTH
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu

__all__ = ["Memory", "Parameters", "gated_delta_rule"]


def gated_delta_rule(
    x: jax.Array,
    gates: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    *,
    gpu: Gpu | None,
    eps: float,
) -> tuple[jax.Array, Memory]:
    """Returns the heads' outputs [tokens, value heads * value dim], and the memory after them.

    q, k and v pass a causal convolution and SiLU, and q and k are scaled to unit length. Then each
    token updates each value head's matrix S, and reads it:

        S *= exp(-exp(log_rate) * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = rms_norm(q @ S / sqrt(key dim)) * silu(z)

    Args:
        x: [tokens, all q, all k, all v and all z]. Adjacent value heads share a key head.
        gates: [tokens, all b and all a], with one of each for a value head.
        schedule: from `schedule.plan`. Padding gives zeros.
    """
    if gpu is None:
        return reference.gated_delta_rule(x, gates, parameters, memory, schedule, eps)
    from pallas_kernels.delta_rule import chunked, in_order, one_token

    weights = in_order.Weights(parameters.taps, parameters.log_rates, parameters.step_biases)
    if batch_invariant.value:
        heads, memory = in_order.take_runs(x, gates, weights, memory, schedule, None, gpu)
        return reference.gated_norm(heads, x, parameters, schedule[:, LENGTH] > 0, eps, gpu), memory
    y = None
    if len(x) > 1:
        heads, memory = chunked.longer_runs(x, gates, parameters, memory, schedule, gpu)
        heads, memory = in_order.take_runs(x, gates, weights, memory, schedule, heads, gpu)
        y = reference.gated_norm(heads, x, parameters, schedule[:, LENGTH] > 1, eps)
    return one_token.single_tokens(x, gates, parameters, memory, schedule, y, eps, gpu)
