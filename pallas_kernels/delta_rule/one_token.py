"""The whole delta rule in one kernel, for runs of one token. A program takes one value head."""

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    LENGTH,
    SNAPSHOT,
    SOURCE,
    TARGET,
    UNIT_EPS,
    channels_of,
    constants,
    gates_of,
    keep_inputs,
    silu,
)
from pallas_kernels.delta_rule.operands import Memory, Parameters, Sizes
from pallas_kernels.target import Gpu

SLICE = 32  # of a matrix's columns. Several programs then fit in a multiprocessor's registers.


@triton.jit
def convolved(x, taps, channel, recent, has_past, WIDTH: tl.constexpr, DIM: tl.constexpr,
              TILE: tl.constexpr, TAPS: tl.constexpr, biases=None):  # fmt: skip
    columns = tl.arange(0, TILE)
    inside, own = columns < DIM, taps + (channel + columns) * TAPS
    y = tl.load(x + channel + columns, inside, 0.0).to(tl.float32)
    y *= tl.load(own + TAPS - 1, inside, 0.0)
    for tap in tl.static_range(TAPS - 1):
        before = tl.load(recent + tap * WIDTH + columns, inside & has_past, 0.0)
        y += before.to(tl.float32) * tl.load(own + tap, inside, 0.0)
    if biases is not None:
        y += tl.load(biases + channel + columns, inside, 0.0)
    return silu(y)


@triton.jit
def delta_rule_token(
    x, gates, taps, log_rates, step_biases, norm, schedule, recent, matrices, out,
    EPS: tl.constexpr, SLICE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * K + V
    head, token = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, KEYS), tl.arange(0, VALUES)
    entry, result = schedule + token * COLUMNS, out + (token * HEADS + head) * V + values
    length = tl.load(entry + LENGTH)
    if length == 0:
        tl.store(result, tl.zeros([VALUES], tl.float32), values < V)
    if length == 1:
        source, target = tl.load(entry + SOURCE), tl.load(entry + TARGET)
        snapshot, past = tl.load(entry + SNAPSHOT), source >= 0
        columns, readable = tl.arange(0, SLICE)[None, :], (keys[:, None] < K) & past
        cells = matrices + head * K * V + keys[:, None] * V + columns
        old_cells = cells + source.to(tl.int64) * HEADS * K * V
        coming = tl.load(old_cells, readable & (columns < V), 0.0)

        own = x + token * (2 * KEY_HEADS * K + 2 * HEADS * V)
        old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
        q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
        q = convolved(own, taps, q_at, old, past, WIDTH, K, KEYS, TAPS)
        k = convolved(own, taps, k_at, old + K, past, WIDTH, K, KEYS, TAPS)
        v = convolved(own, taps, v_at, old + 2 * K, past, WIDTH, V, VALUES, TAPS)
        z = tl.load(own + v_at + HEADS * V + values, values < V, 0.0).to(tl.float32)
        scales = tl.load(norm + values, values < V, 0.0).to(tl.float32)
        strength, log_decay = gates_of(gates, log_rates, step_biases, token, head, True, HEADS)
        q *= tl.rsqrt((tl.sum(q * q) + UNIT_EPS) * K)
        k *= tl.rsqrt(tl.sum(k * k) + UNIT_EPS)

        if snapshot >= 0:  # first, as the target may be the source
            keep_inputs(
                own, recent, head, source, snapshot, 1, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES
            )
        keep_inputs(
            own, recent, head, source, target, 1, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES
        )

        # A slice of the columns at a time, as they are independent, while the next one is read.
        parts = tl.arange(0, VALUES // SLICE)[:, None]
        v = tl.reshape(v, [VALUES // SLICE, SLICE])
        y = tl.zeros_like(v)
        for part in range(tl.cdiv(V, SLICE)):
            at = part * SLICE
            inside = (keys[:, None] < K) & (at + columns < V)
            matrix = coming * tl.exp(log_decay)
            coming = tl.load(old_cells + at + SLICE, readable & (at + SLICE + columns < V), 0.0)
            wanted = tl.sum(tl.where(parts == part, v, 0.0), 0)
            matrix += k[:, None] * (strength * (wanted - tl.sum(k[:, None] * matrix, 0)))[None, :]
            tl.store(cells + target.to(tl.int64) * HEADS * K * V + at, matrix, inside)
            if snapshot >= 0:
                tl.store(cells + snapshot.to(tl.int64) * HEADS * K * V + at, matrix, inside)
            y = tl.where(parts == part, tl.sum(q[:, None] * matrix, 0)[None, :], y)
        heads = tl.reshape(y, [VALUES])
        heads *= tl.rsqrt(tl.sum(heads * heads) / V + EPS)
        tl.store(result, heads * scales * silu(z), values < V)


def single_tokens(
    x: jax.Array,
    gates: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    y: jax.Array | None,
    eps: float,
    gpu: Gpu,
) -> tuple[jax.Array, Memory]:
    """Run the runs of one token. `y` has the other tokens' outputs, or is None if x is one."""
    sizes = Sizes.of(parameters, memory)
    named = constants(sizes)
    fresh = jax.ShapeDtypeStruct((len(x), sizes.value_heads * sizes.value_dim), x.dtype)
    results = triton_launch.launch(
        delta_rule_token,
        *(x, gates, *parameters, schedule),
        updates=[*memory] if y is None else [*memory, y],
        outputs=[fresh] if y is None else [],
        grid=(sizes.value_heads, min(len(x), len(memory.matrices))),  # each run has a row
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        EPS=eps,
        SLICE=min(SLICE, named["VALUES"]),
        **named,
    )
    y = results.pop(0 if y is None else -1)
    return y, Memory(*results)
