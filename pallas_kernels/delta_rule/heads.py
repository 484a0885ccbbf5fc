"""What both Triton forms of the delta rule share: a value head's addresses, and its gates."""

from typing import Any

import triton
import triton.language as tl

from pallas_kernels.delta_rule import operands, schedule

COLUMNS, UNIT_EPS = tl.constexpr(schedule.COLUMNS), tl.constexpr(operands.UNIT_EPS)
SOURCE, TARGET = tl.constexpr(schedule.SOURCE), tl.constexpr(schedule.TARGET)
LENGTH, OFFSET = tl.constexpr(schedule.LENGTH), tl.constexpr(schedule.OFFSET)
SNAPSHOT, NUM_RUNS = tl.constexpr(schedule.SNAPSHOT), tl.constexpr(schedule.NUM_RUNS)
NUM_SHORT_RUNS = tl.constexpr(schedule.NUM_SHORT_RUNS)
NUM_ALL_RUNS = tl.constexpr(schedule.NUM_ALL_RUNS)
# For a token at a time. With more threads than channels, Triton convolves again for each layout.
WARPS = 4


def constants(sizes: operands.Sizes) -> dict[str, Any]:
    """Return the sizes that every kernel takes. KEYS and VALUES are the widths of tiles."""
    return {
        "KEY_HEADS": sizes.key_heads,
        "HEADS": sizes.value_heads,
        "K": sizes.key_dim,
        "V": sizes.value_dim,
        "TAPS": sizes.taps,
        "KEYS": max(16, triton.next_power_of_2(sizes.key_dim)),
        "VALUES": max(16, triton.next_power_of_2(sizes.value_dim)),
    }


@triton.jit
def channels_of(
    head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr
):
    """Return the columns of x at which a value head's q, k and v start."""
    q = head // (HEADS // KEY_HEADS) * K
    return q, q + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    # 1 + small loses the digits of the slowest heads' rates, so those take the series.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def gates_of(gates, log_rates, step_biases, tokens, head, mask, HEADS: tl.constexpr):
    """Return how strongly tokens write, and the log of their decay. Both are zero if masked."""
    own = gates + tokens * 2 * HEADS + head
    strength = tl.sigmoid(tl.load(own, mask, 0.0).to(tl.float32))
    step = tl.load(own + HEADS, mask, 0.0).to(tl.float32) + tl.load(step_biases + head)
    step = softplus(step)
    log_decay = -tl.exp(tl.load(log_rates + head)) * step
    return tl.where(mask, strength, 0.0), tl.where(mask, log_decay, 0.0)


@triton.jit
def last_inputs(
    x, recent, count, has_past, STRIDE: tl.constexpr, RECENT_STRIDE: tl.constexpr,
    DIM: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Return [ROWS, TILE]: the TAPS - 1 inputs up to the end of a run's first `count` tokens.

    `x` points at the run's first token, and `recent` at the inputs from before it.
    """
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    at, inside = count - (TAPS - 1) + rows, (rows < TAPS - 1) & (columns < DIM)
    new = tl.load(x + at.to(tl.int64) * STRIDE + columns, inside & (at >= 0), 0.0)
    before = recent + (at + TAPS - 1) * RECENT_STRIDE + columns
    return tl.where(at >= 0, new, tl.load(before, inside & (at < 0) & has_past, 0.0))


@triton.jit
def keep_inputs(x, recent, head, source, row, count, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
                K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr,
                VALUES: tl.constexpr, EXTRA: tl.constexpr = 0):  # fmt: skip
    """Write to `row` what the convolution needs after the first `count` tokens of the run at x.

    A token has EXTRA more values after its z.
    """
    STRIDE: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V + EXTRA
    WIDTH: tl.constexpr = 2 * K + V
    ROWS: tl.constexpr = triton.next_power_of_2(TAPS - 1)
    q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    old, past = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH, source >= 0
    q = last_inputs(x + q_at, old, count, past, STRIDE, WIDTH, K, KEYS, TAPS, ROWS)
    k = last_inputs(x + k_at, old + K, count, past, STRIDE, WIDTH, K, KEYS, TAPS, ROWS)
    v = last_inputs(x + v_at, old + 2 * K, count, past, STRIDE, WIDTH, V, VALUES, TAPS, ROWS)
    tl.debug_barrier()  # the row may be the source, which other threads are still reading
    rows = tl.arange(0, ROWS)[:, None]
    keys, values = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    new = recent + ((row.to(tl.int64) * HEADS + head) * (TAPS - 1) + rows) * WIDTH
    tl.store(new + keys, q, (rows < TAPS - 1) & (keys < K))
    tl.store(new + K + keys, k, (rows < TAPS - 1) & (keys < K))
    tl.store(new + 2 * K + values, v, (rows < TAPS - 1) & (values < V))
