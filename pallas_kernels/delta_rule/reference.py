"""The gated delta rule in XLA, a token at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule.operands import UNIT_EPS, Memory, Parameters, Sizes
from pallas_kernels.delta_rule.schedule import LENGTH, OFFSET, SNAPSHOT, SOURCE, TARGET
from pallas_kernels.invariance import in_blocks
from pallas_kernels.norm import rms_norm
from pallas_kernels.target import Gpu


def gated_delta_rule(
    x: jax.Array,
    gates: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    eps: float,
) -> tuple[jax.Array, Memory]:
    sizes, channels = Sizes.of(parameters, memory), len(parameters.taps)
    taps = by_value_head(parameters.taps.T, sizes).swapaxes(0, 1)

    def advance(own: Memory, inputs: jax.Array, gates: jax.Array) -> tuple[Memory, jax.Array]:
        strength, decay = strengths_and_decays(gates, parameters)
        window = jnp.concatenate([own.recent, inputs[:, None]], axis=1)
        mixed = jax.nn.silu((window * taps).sum(axis=1))
        q, k, v = jnp.split(mixed, [sizes.key_dim, 2 * sizes.key_dim], axis=1)
        q, k = _unit(q)[:, :, None] * sizes.key_dim**-0.5, _unit(k)[:, :, None]
        matrix = own.matrices * decay[:, None, None]
        matrix += k * (strength[:, None] * (v - (k * matrix).sum(axis=1)))[:, None]
        return Memory(window[:, 1:], matrix), (q * matrix).sum(axis=1)

    tokens = by_value_head(x[:, :channels], sizes), gates
    heads, memory = scan_runs(advance, tokens, memory, schedule)
    return gated_norm(heads, x, parameters, schedule[:, LENGTH] > 0, eps), memory


def strengths_and_decays(gates: jax.Array, parameters: Parameters) -> tuple[jax.Array, jax.Array]:
    """Return both as float32 [..., value heads], from gates [..., all b and all a]."""
    strengths, steps = jnp.split(gates.astype(jnp.float32), 2, axis=-1)
    rates = jnp.exp(parameters.log_rates) * jax.nn.softplus(steps + parameters.step_biases)
    return jax.nn.sigmoid(strengths), jnp.exp(-rates)


def scan_runs(
    advance: Callable[..., tuple[Memory, jax.Array]],
    tokens: tuple[jax.Array, ...],
    memory: Memory,
    schedule: jax.Array,
) -> tuple[jax.Array, Memory]:
    """Return each token's output, and the memory with the rows written that the schedule names.

    `advance` takes one sequence's state and a row of each of `tokens`, and gives its next state.
    """
    rows = len(memory.matrices)

    def step(
        carried: tuple[Memory, Memory], token: tuple[jax.Array, ...]
    ) -> tuple[tuple[Memory, Memory], jax.Array]:
        (memory, own), (entry, *inputs) = carried, token
        source = entry[SOURCE]
        own = jax.lax.cond(
            entry[OFFSET] == 0,
            lambda: Memory(*(jnp.where(source < 0, 0, array[source]) for array in memory)),
            lambda: own,
        )
        own, output = advance(own, *inputs)
        is_last = entry[OFFSET] + 1 == entry[LENGTH]
        is_kept = (entry[LENGTH] > 0) & (entry[SNAPSHOT] >= 0)
        for writes, row in ((is_last, entry[TARGET]), (is_kept, entry[SNAPSHOT])):
            at = jnp.where(writes, row, rows)  # past the end, a write is dropped
            each = zip(memory, own, strict=True)
            memory = Memory(*(array.at[at].set(new, mode="drop") for array, new in each))
        return (memory, own), output

    blank = Memory(*(jnp.zeros_like(array[0]) for array in memory))
    (memory, _), outputs = jax.lax.scan(step, (memory, blank), (schedule, *tokens))
    return outputs, memory


def gated_norm(
    heads: jax.Array,
    x: jax.Array,
    parameters: Parameters,
    is_real: jax.Array,
    eps: float,
    gpu: Gpu | None = None,
) -> jax.Array:
    """Return rms_norm(heads) * silu(z) from heads [tokens, heads, dim], or zero if not real."""
    z = x[:, len(parameters.taps) :].reshape(heads.shape).astype(jnp.float32)
    y = rms_norm(heads.astype(jnp.float32), parameters.norm, eps, gpu=gpu)
    y *= jax.nn.silu(z) if gpu else in_blocks(jax.nn.silu, z)
    return jnp.where(is_real[:, None], y.reshape(len(x), -1), 0).astype(x.dtype)


def by_value_head(x: jax.Array, sizes: Sizes) -> jax.Array:
    """Regroup [n, all q, all k and all v] as [n, value heads, its q, k and v]."""
    width, group = sizes.key_heads * sizes.key_dim, sizes.value_heads // sizes.key_heads
    q, k, v = jnp.split(x, [width, 2 * width], axis=1)
    q, k = (each.reshape(len(x), -1, sizes.key_dim).repeat(group, axis=1) for each in (q, k))
    return jnp.concatenate([q, k, v.reshape(len(x), -1, sizes.value_dim)], axis=2)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + UNIT_EPS)
