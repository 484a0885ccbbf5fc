"""A recurrence a token at a time, for batch invariance. A program takes one head of one run.

The chunked forms round by where their blocks begin. Here every token takes the same instructions,
wherever its run was cut. It serves Mamba-2 too, whose tokens erase nothing.
"""

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    LENGTH,
    OFFSET,
    SNAPSHOT,
    SOURCE,
    TARGET,
    UNIT_EPS,
    channels_of,
    constants,
    keep_inputs,
    silu,
)
from pallas_kernels.delta_rule.operands import Convolving, Memory, Sizes
from pallas_kernels.target import Gpu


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
    x, strengths, decays, taps, biases, skips, schedule, recent, matrices, out,
    DELTA: tl.constexpr, EXTRA: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V + EXTRA
    WIDTH: tl.constexpr = 2 * K + V
    first, head = tl.program_id(0), tl.program_id(1)
    entry = schedule + first * COLUMNS
    length = tl.load(entry + LENGTH)
    if (length == 0) | (tl.load(entry + OFFSET) > 0):
        return
    source, target = tl.load(entry + SOURCE), tl.load(entry + TARGET)
    keys, values, past = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES), source >= 0
    cells = matrices + head * K * V + keys * V + values[None, :]
    inside = (keys < K) & (values[None, :] < V)
    matrix = tl.load(cells + source.to(tl.int64) * HEADS * K * V, inside & past, 0.0)
    run = x + first.to(tl.int64) * STRIDE
    old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
    q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    for at in tl.range(length, num_stages=1, loop_unroll_factor=1, disable_licm=True):
        place = (first + at).to(tl.int64) * HEADS + head
        q = _convolved(run, taps, biases, q_at, old, at, past, STRIDE, WIDTH, K, KEYS, TAPS)
        k = _convolved(run, taps, biases, k_at, old + K, at, past, STRIDE, WIDTH, K, KEYS, TAPS)
        v = _convolved(
            run, taps, biases, v_at, old + 2 * K, at, past, STRIDE, WIDTH, V, VALUES, TAPS
        )
        matrix *= tl.load(decays + place)
        if DELTA:
            q *= tl.rsqrt((tl.sum(q * q) + UNIT_EPS) * K)
            k *= tl.rsqrt(tl.sum(k * k) + UNIT_EPS)
            v -= tl.sum(k[:, None] * matrix, 0)
        matrix += k[:, None] * (tl.load(strengths + place) * v)[None, :]
        y = tl.sum(q[:, None] * matrix, 0)
        if skips is not None:
            y += tl.load(skips + head) * v
        tl.store(out + place * V + values, y, values < V)
        # A snapshot's row, and then the run's own after its last token.
        for turn in tl.range(1 + (at + 1 == length), num_stages=1):
            row = tl.where(turn == 0, tl.load(entry + at * COLUMNS + SNAPSHOT), target)
            if row >= 0:
                tl.store(cells + row.to(tl.int64) * HEADS * K * V, matrix, inside)
                keep_inputs(run, recent, head, source, row, at + 1,
                            KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, EXTRA)  # fmt: skip


def all_runs(
    x: jax.Array,
    gates: tuple[jax.Array, jax.Array],
    parameters: Convolving,
    memory: Memory,
    schedule: jax.Array,
    gpu: Gpu,
    *,
    delta: bool,
    biases: jax.Array | None = None,
    skips: jax.Array | None = None,
) -> tuple[jax.Array, Memory]:
    """Return q @ S + skips * v [tokens, value heads, value dim], unwritten for padding, and memory.

    Args:
        gates: float32 [tokens, value heads]: how strongly each token writes, and its decay.
        delta: q and k are scaled to unit length, and a token writes only what S lacks.
    """
    sizes = Sizes.of(parameters, memory)
    heads, dim = sizes.value_heads, sizes.value_dim
    y, *updated = triton_launch.launch(
        recur_in_order,
        *(x, *gates, parameters.taps, biases, skips, schedule),
        updates=memory,
        outputs=[jax.ShapeDtypeStruct((len(x), heads, dim), x.dtype)],
        grid=(len(x), heads),
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        DELTA=delta,
        EXTRA=x.shape[1] - len(parameters.taps) - heads * dim,
        **constants(sizes),
    )
    return y, Memory(*updated)
