"""Mamba-2's scan in XLA, a token at a time."""

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule.operands import Memory, Sizes
from pallas_kernels.delta_rule.reference import by_value_head, scan_runs
from pallas_kernels.mamba.operands import Parameters, StepLimits


def selective_scan(
    inputs: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    limits: StepLimits,
) -> tuple[jax.Array, Memory]:
    """Return C @ S + skip * x, [tokens, heads * head dim], and the memory."""
    sizes, channels = Sizes.of(parameters, memory), len(parameters.taps)
    taps = by_value_head(parameters.taps.T, sizes).swapaxes(0, 1)
    biases = 0 if parameters.biases is None else by_value_head(parameters.biases[None], sizes)[0]

    def advance(own: Memory, new: jax.Array, dt: jax.Array) -> tuple[Memory, jax.Array]:
        step, decay = steps_and_decays(dt, parameters, limits)
        window = jnp.concatenate([own.recent, new[:, None]], axis=1)
        mixed = jax.nn.silu((window * taps).sum(axis=1) + biases)
        c, b, x = jnp.split(mixed, [sizes.key_dim, 2 * sizes.key_dim], axis=1)
        matrix = own.matrices * decay[:, None, None] + b[:, :, None] * (step[:, None] * x)[:, None]
        y = (c[:, :, None] * matrix).sum(axis=1) + parameters.skips[:, None] * x
        return Memory(window[:, 1:], matrix), y.ravel()

    tokens = by_value_head(inputs[:, :channels], sizes), inputs[:, -sizes.value_heads :]
    return scan_runs(advance, tokens, memory, schedule)


def steps_and_decays(
    dt: jax.Array, parameters: Parameters, limits: StepLimits
) -> tuple[jax.Array, jax.Array]:
    """Return both as float32 [..., heads], from dt [..., heads]."""
    steps = jnp.clip(jax.nn.softplus(dt.astype(jnp.float32) + parameters.step_biases), *limits)
    return steps, jnp.exp(-jnp.exp(parameters.log_rates) * steps)
