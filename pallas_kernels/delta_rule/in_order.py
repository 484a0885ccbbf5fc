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
    silu,
    softplus,
)
from pallas_kernels.delta_rule.one_token import store_inputs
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
def _rows(first, COUNT: tl.constexpr, ROW: tl.constexpr, COLUMN: tl.constexpr, mask,
          DIM: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    """Return COUNT vectors [TILE] of a matrix whose strides are ROW and COLUMN."""
    columns, rows = tl.arange(0, TILE), ()
    for row in tl.static_range(COUNT):
        one = tl.load(first + row * ROW + columns * COLUMN, (columns < DIM) & mask, 0.0)
        rows += (one,)  # type: ignore[assignment]
    return rows


@triton.jit
def _convolved(inputs, new, taps, biases, channel, DIM: tl.constexpr):
    """Return a token's channels, and the inputs that the next token needs, oldest first."""
    inputs += (new,)
    y = tl.zeros_like(taps[0])
    for tap in tl.static_range(len(taps)):
        y += inputs[tap].to(tl.float32) * taps[tap]
    if biases is not None:
        columns = tl.arange(0, y.shape[0])
        y += tl.load(biases + channel + columns, columns < DIM, 0.0)
    return silu(y), inputs[1:]


@triton.jit
def _token(
    x, gates, schedule, token, head, exists, STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Return a token's q, k and v before the convolution, its two gates, and its snapshot's row."""
    q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    own = x + tl.cast(token, tl.int64) * STRIDE
    keys, values = tl.arange(0, KEYS), tl.arange(0, VALUES)
    q = tl.load(own + q_at + keys, (keys < K) & exists, 0.0)
    k = tl.load(own + k_at + keys, (keys < K) & exists, 0.0)
    v = tl.load(own + v_at + values, (values < V) & exists, 0.0)
    if gates is None:
        a = tl.load(own + STRIDE - HEADS + head, exists, 0.0)
        b = a  # Mamba-2 has only the step
    else:
        b = tl.load(gates + token * 2 * HEADS + head, exists, 0.0)
        a = tl.load(gates + (token * 2 + 1) * HEADS + head, exists, 0.0)
    return q, k, v, b, a, tl.load(schedule + token * COLUMNS + SNAPSHOT, exists, 0)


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
        source, target = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + TARGET)
        end, past = first + tl.load(entry + LENGTH), source >= 0
        keys, values = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)
        cells = matrices + head * K * V + keys * V + values[None, :]
        inside = (keys < K) & (values[None, :] < V)
        matrix = tl.load(cells + source * HEADS * K * V, inside & past, 0.0)
        # No token waits for memory: these stay in registers, and the next token is read ahead.
        old = recent + (source * HEADS + head) * (TAPS - 1) * WIDTH
        qs = _rows(old, TAPS - 1, WIDTH, 1, past, K, KEYS)
        ks = _rows(old + K, TAPS - 1, WIDTH, 1, past, K, KEYS)
        vs = _rows(old + 2 * K, TAPS - 1, WIDTH, 1, past, V, VALUES)
        q_taps = _rows(taps + q_at * TAPS, TAPS, 1, TAPS, True, K, KEYS)
        k_taps = _rows(taps + k_at * TAPS, TAPS, 1, TAPS, True, K, KEYS)
        v_taps = _rows(taps + v_at * TAPS, TAPS, 1, TAPS, True, V, VALUES)
        rate, step_bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)
        ahead = _token(x, gates, schedule, first, head, first < end,
                       STRIDE, KEY_HEADS, HEADS, K, V, KEYS, VALUES)  # fmt: skip
        tl.debug_barrier()  # the target may be the source, which other threads are still reading
        for token in tl.range(first, end, num_stages=1, loop_unroll_factor=1, disable_licm=True):
            new_q, new_k, new_v, b, a, snapshot = ahead
            ahead = _token(x, gates, schedule, token + 1, head, token + 1 < end,
                           STRIDE, KEY_HEADS, HEADS, K, V, KEYS, VALUES)  # fmt: skip
            q, qs = _convolved(qs, new_q, q_taps, biases, q_at, K)
            k, ks = _convolved(ks, new_k, k_taps, biases, k_at, K)
            v, vs = _convolved(vs, new_v, v_taps, biases, v_at, V)
            step = softplus(a.to(tl.float32) + step_bias)
            if gates is not None:
                strength = tl.sigmoid(b.to(tl.float32))
                matrix *= tl.exp(-rate * step)
                q *= tl.rsqrt((tl.sum(q * q) + UNIT_EPS) * K)
                k *= tl.rsqrt(tl.sum(k * k) + UNIT_EPS)
                v -= tl.sum(k[:, None] * matrix, 0)
            else:
                strength = tl.clamp(step, LEAST, MOST, tl.PropagateNan.ALL)
                matrix *= tl.exp(-rate * strength)
            matrix += k[:, None] * (strength * v)[None, :]
            y = tl.sum(q[:, None] * matrix, 0)
            if skips is not None:
                y += tl.load(skips + head) * v
            tl.store(out + (tl.cast(token, tl.int64) * HEADS + head) * V + values, y, values < V)
            # A snapshot's row, and then the run's own after its last token.
            for turn in tl.range(1 + (token + 1 == end), num_stages=1):
                row = tl.where(turn == 0, snapshot, target).to(tl.int64)
                if row >= 0:
                    tl.store(cells + row * HEADS * K * V, matrix, inside)
                    new = recent + (row * HEADS + head) * (TAPS - 1) * WIDTH
                    store_inputs(new, qs, ks, vs, K, V)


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
