"""A recurrence a token at a time. A program takes one head of a run, with its matrix in registers.

It takes short runs, such as a token and its drafts. For batch invariance it takes all runs, since
the chunked forms round by where their blocks begin. It serves Mamba-2 too, which erases nothing.
"""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule import schedule as columns_of
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    LENGTH,
    SNAPSHOT,
    SOURCE,
    TARGET,
    UNIT_EPS,
    WARPS,
    channels_of,
    constants,
    gates_of,
    keep_inputs,
    silu,
    softplus,
)
from pallas_kernels.delta_rule.operands import Memory, Sizes
from pallas_kernels.target import Gpu

RUN_START = tl.constexpr(columns_of.RUN_START)
RUNS_AT_ONCE = 8  # programs loop over the others, as most steps have none and idle ones cost time


class Weights(NamedTuple):
    """All are float32. Those of the convolution are by channel, and the others by value head."""

    taps: jax.Array
    log_rates: jax.Array
    step_biases: jax.Array
    biases: jax.Array | None = None  # of the convolution
    skips: jax.Array | None = None  # how much of v passes by the state


@triton.jit
def _convolved(
    x, taps, biases, channel, recent, offset, has_past, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Return [TILE] for the token at `offset` of the run that starts at x."""
    columns, y = tl.arange(0, TILE), tl.zeros([TILE], tl.float32)
    inside = columns < DIM
    for tap in tl.static_range(TAPS):
        at = offset - (TAPS - 1) + tap
        new = tl.load(x + at.to(tl.int64) * STRIDE + channel + columns, inside & (at >= 0), 0.0)
        old = tl.load(recent + (offset + tap) * WIDTH + columns, inside & (at < 0) & has_past, 0.0)
        weights = tl.load(taps + (channel + columns) * TAPS + tap, inside, 0.0)
        y += tl.where(at >= 0, new, old).to(tl.float32) * weights
    if biases is not None:
        y += tl.load(biases + channel + columns, inside, 0.0)
    return silu(y)


@triton.jit
def recur_in_order(
    x, gates, taps, log_rates, step_biases, biases, skips, schedule, recent, matrices, out,
    COUNT: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr, EXTRA: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V + EXTRA
    WIDTH: tl.constexpr = 2 * K + V
    head, count = tl.program_id(0), tl.load(schedule + COUNT)
    q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        first = tl.load(schedule + index * COLUMNS + RUN_START)
        entry = schedule + first * COLUMNS
        source, target = tl.load(entry + SOURCE), tl.load(entry + TARGET)
        length, past = tl.load(entry + LENGTH), source >= 0
        keys, values = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)
        cells = matrices + head * K * V + keys * V + values[None, :]
        inside = (keys < K) & (values[None, :] < V)
        matrix = tl.load(cells + source.to(tl.int64) * HEADS * K * V, inside & past, 0.0)
        run = x + first.to(tl.int64) * STRIDE
        old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
        for at in tl.range(length, num_stages=1, loop_unroll_factor=1, disable_licm=True):
            token = (first + at).to(tl.int64)
            q = _convolved(run, taps, biases, q_at, old, at, past, STRIDE, WIDTH, K, KEYS, TAPS)
            k = _convolved(run, taps, biases, k_at, old + K, at, past, STRIDE, WIDTH, K, KEYS, TAPS)
            v = _convolved(
                run, taps, biases, v_at, old + 2 * K, at, past, STRIDE, WIDTH, V, VALUES, TAPS
            )
            if gates is not None:
                strength, decay = gates_of(gates, log_rates, step_biases, token, head, True, HEADS)
                matrix *= tl.exp(decay)
                q *= tl.rsqrt((tl.sum(q * q) + UNIT_EPS) * K)
                k *= tl.rsqrt(tl.sum(k * k) + UNIT_EPS)
                v -= tl.sum(k[:, None] * matrix, 0)
            else:
                dt = tl.load(x + (token + 1) * STRIDE - HEADS + head).to(tl.float32)
                step = softplus(dt + tl.load(step_biases + head))
                strength = tl.clamp(step, LEAST, MOST, tl.PropagateNan.ALL)
                matrix *= tl.exp(-tl.exp(tl.load(log_rates + head)) * strength)
            matrix += k[:, None] * (strength * v)[None, :]
            y = tl.sum(q[:, None] * matrix, 0)
            if skips is not None:
                y += tl.load(skips + head) * v
            tl.store(out + (token * HEADS + head) * V + values, y, values < V)
            # A snapshot's row, and then the run's own after its last token.
            for turn in tl.range(1 + (at + 1 == length), num_stages=1):
                row = tl.where(turn == 0, tl.load(entry + at * COLUMNS + SNAPSHOT), target)
                if row >= 0:
                    tl.store(cells + row.to(tl.int64) * HEADS * K * V, matrix, inside)
                    keep_inputs(run, recent, head, source, row, at + 1,
                                KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, EXTRA)  # fmt: skip


def take_runs(
    x: jax.Array,
    gates: jax.Array | None,
    weights: Weights,
    memory: Memory,
    schedule: jax.Array,
    y: jax.Array | None,
    gpu: Gpu,
    limits: tuple[float, float] = (0.0, 0.0),
) -> tuple[jax.Array, Memory]:
    """Return q @ S + skips * v [tokens, value heads, value dim], unwritten for padding, and memory.

    Args:
        gates: those of the delta rule. With None it is Mamba-2, whose steps are within `limits`.
        y: the long runs' outputs, to which those of the short ones are added. None takes all runs.
    """
    sizes = Sizes.of(weights, memory)
    heads, dim = sizes.value_heads, sizes.value_dim
    results = triton_launch.launch(
        recur_in_order,
        *(x, gates, *weights, schedule),
        updates=[*memory] if y is None else [*memory, y],
        outputs=[jax.ShapeDtypeStruct((len(x), heads, dim), x.dtype)] if y is None else [],
        grid=(heads, min(len(x), RUNS_AT_ONCE)),
        gpu=gpu,
        num_warps=WARPS,
        num_stages=1,
        COUNT=columns_of.NUM_ALL_RUNS if y is None else columns_of.NUM_SHORT_RUNS,
        LEAST=limits[0],
        MOST=limits[1],
        EXTRA=x.shape[1] - len(weights.taps) - heads * dim,
        **constants(sizes),
    )
    y = results.pop(0 if y is None else -1)
    return y, Memory(*results)
