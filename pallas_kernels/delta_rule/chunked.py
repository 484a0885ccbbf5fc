"""The delta rule for runs of several tokens, a block at a time on tensor cores.

Within a block, what each token writes depends on the earlier ones: (I + A) D = B (V - G K S),
where S is the matrix before the block, B has the strengths, G the decays since the block's start,
and A[i, j] = B[i] G[i] / G[j] k[i] . k[j] for j < i. So D = U - W S, and neither U nor W depends on
S. One kernel computes those for all blocks at once. The other carries S through each run's blocks.
This is the form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule import schedule as columns_of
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
    gates_of,
    keep_inputs,
    silu,
)
from pallas_kernels.delta_rule.operands import Memory, Parameters, Sizes
from pallas_kernels.target import Gpu

BLOCK, LEVELS = tl.constexpr(columns_of.BLOCK), tl.constexpr(columns_of.BLOCK.bit_length() - 1)
BLOCK_START, BLOCK_SIZE = tl.constexpr(columns_of.BLOCK_START), tl.constexpr(columns_of.BLOCK_SIZE)
RUN_FIRST_BLOCK = tl.constexpr(columns_of.RUN_FIRST_BLOCK)
RUN_BLOCKS = tl.constexpr(columns_of.RUN_BLOCKS)
NUM_BLOCKS, NUM_RUNS = tl.constexpr(columns_of.NUM_BLOCKS), tl.constexpr(columns_of.NUM_RUNS)
SNAPSHOT_AFTER = tl.constexpr(columns_of.SNAPSHOT_AFTER)
NUM_SNAPSHOTS = tl.constexpr(columns_of.NUM_SNAPSHOTS)

SLICE = 32  # of a matrix's columns, which are independent. So one long run fills the GPU.
RUNS_AT_ONCE = 4  # programs loop over the others, as most steps have few and idle ones cost time


@triton.jit
def convolved(
    x, taps, channel, recent, offsets, real, has_past, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr, biases=None,
):  # fmt: skip
    """Return [BLOCK, TILE] for the tokens at `offsets` [BLOCK, 1] of the run that starts at x."""
    columns = tl.arange(0, TILE)[None, :]
    inside, y = real & (columns < DIM), tl.zeros([BLOCK, TILE], tl.float32)
    for tap in tl.range(TAPS, num_stages=1):
        at = offsets - (TAPS - 1) + tap
        new = tl.load(x + at.to(tl.int64) * STRIDE + channel + columns, inside & (at >= 0), 0.0)
        before = recent + (at + TAPS - 1) * WIDTH + columns
        inputs = tl.where(at >= 0, new, tl.load(before, inside & (at < 0) & has_past, 0.0))
        weights = tl.load(taps + (channel + columns) * TAPS + tap, columns < DIM, 0.0)
        y += inputs.to(tl.float32) * weights
    if biases is not None:
        y += tl.load(biases + channel + columns, columns < DIM, 0.0)
    return silu(y)


@triton.jit
def _inverse(lower, PRECISION: tl.constexpr):
    """Return the inverse of I + lower, by joining those of the blocks on its diagonal in pairs.

    A series in powers of `lower` takes as many products, but cancels badly if keys repeat.
    """
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0)
        joining = tl.dot(inverse, joining, input_precision=PRECISION)
        inverse -= tl.dot(joining, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def delta_rule_blocks(
    x, gates, taps, log_rates, step_biases, schedule, recent,
    queries, keys, erased, written, scores, decays,
    PRECISION: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    dtype: tl.constexpr = x.dtype.element_ty
    head = tl.program_id(0)
    q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    count = tl.load(schedule + NUM_BLOCKS)
    # Masks and addresses that were computed ahead of the loop would spill.
    for block in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        rows = tl.arange(0, BLOCK)
        i, j = rows[:, None], rows[None, :]
        start = tl.load(schedule + block * COLUMNS + BLOCK_START)
        size = tl.load(schedule + block * COLUMNS + BLOCK_SIZE)
        source = tl.load(schedule + start * COLUMNS + SOURCE)
        offset = tl.load(schedule + start * COLUMNS + OFFSET)
        run, at, real, past = (
            x + (start - offset).to(tl.int64) * STRIDE,
            offset + i,
            i < size,
            source >= 0,
        )
        old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
        places = (start + i).to(tl.int64) * HEADS + head
        key_cells = places * KEYS + tl.arange(0, KEYS)[None, :]

        strengths, logs = gates_of(
            gates, log_rates, step_biases, start + rows, head, rows < size, HEADS
        )
        total, since = tl.sum(logs), tl.cumsum(logs, 0)
        tl.store(decays + start * HEADS + head, tl.exp(total))

        k = convolved(run, taps, k_at, old + K, at, real, past, STRIDE, WIDTH, K, KEYS, TAPS)
        k *= tl.rsqrt(tl.sum(k * k, 1) + UNIT_EPS)[:, None]
        tl.store(keys + key_cells, k * tl.exp(total - since)[:, None], real)
        k = k.to(dtype)
        q = convolved(run, taps, q_at, old, at, real, past, STRIDE, WIDTH, K, KEYS, TAPS)
        q *= tl.rsqrt((tl.sum(q * q, 1) + UNIT_EPS) * K)[:, None]
        tl.store(queries + key_cells, q * tl.exp(since)[:, None], real)
        between = tl.where(i >= j, tl.exp(tl.minimum(since[:, None] - since[None, :], 0.0)), 0.0)
        seen = tl.dot(q.to(dtype), tl.trans(k), input_precision=PRECISION) * between
        tl.store(scores + places * BLOCK + j, seen, real)

        overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between
        solved = _inverse(tl.where(i > j, overlaps * strengths[:, None], 0.0), PRECISION)
        solved *= strengths[None, :]
        w = tl.dot((solved * tl.exp(since)[None, :]).to(dtype), k, input_precision=PRECISION)
        tl.store(erased + key_cells, w, real)
        v = convolved(run, taps, v_at, old + 2 * K, at, real, past, STRIDE, WIDTH, V, VALUES, TAPS)
        u = tl.dot(solved.to(dtype), v.to(dtype), input_precision=PRECISION)
        tl.store(written + places * VALUES + tl.arange(0, VALUES)[None, :], u, real)


@triton.jit
def delta_rule_runs(
    x, queries, keys, erased, written, scores, decays, schedule, recent, matrices, out,
    PRECISION: tl.constexpr, SLICE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = x.dtype.element_ty
    part, head = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    dims, values = tl.arange(0, KEYS), part * SLICE + tl.arange(0, SLICE)[None, :]
    cells = matrices + head * K * V + dims[:, None] * V + values
    inside = (dims[:, None] < K) & (values < V)
    for run in range(tl.program_id(2), tl.load(schedule + NUM_RUNS), tl.num_programs(2)):
        first_block = tl.load(schedule + run * COLUMNS + RUN_FIRST_BLOCK)
        end_block = first_block + tl.load(schedule + run * COLUMNS + RUN_BLOCKS)
        first = tl.load(schedule + first_block * COLUMNS + BLOCK_START)
        source = tl.load(schedule + first * COLUMNS + SOURCE)
        target = tl.load(schedule + first * COLUMNS + TARGET)
        matrix = tl.load(cells + source.to(tl.int64) * HEADS * K * V, inside & (source >= 0), 0.0)
        for block in range(first_block, end_block):
            start = tl.load(schedule + block * COLUMNS + BLOCK_START)
            size = tl.load(schedule + block * COLUMNS + BLOCK_SIZE)
            snapshot = tl.load(schedule + (start + size - 1) * COLUMNS + SNAPSHOT)
            real, places = i < size, (start + i).to(tl.int64) * HEADS + head
            key_cells, rounded = places * KEYS + dims[None, :], matrix.to(dtype)
            w = tl.load(erased + key_cells, real, 0.0)
            u = tl.load(written + places * VALUES + values, real, 0.0).to(tl.float32)
            deltas = (u - tl.dot(w, rounded, input_precision=PRECISION)).to(dtype)
            y = tl.dot(tl.load(queries + key_cells, real, 0.0), rounded, input_precision=PRECISION)
            seen = tl.load(scores + places * BLOCK + j, real, 0.0)
            y = tl.dot(seen, deltas, y, input_precision=PRECISION)
            tl.store(out + places * V + values, y, real & (values < V))
            k = tl.trans(tl.load(keys + key_cells, real, 0.0))
            matrix *= tl.load(decays + start * HEADS + head)
            matrix += tl.dot(k, deltas, input_precision=PRECISION)
            kept = cells + snapshot.to(tl.int64) * HEADS * K * V
            tl.store(kept, matrix, inside & (snapshot >= 0))
        tl.store(cells + target.to(tl.int64) * HEADS * K * V, matrix, inside)
        if part == 0:
            keep_run_inputs(
                x, schedule, recent, head, first, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES
            )


@triton.jit
def keep_run_inputs(
    x, schedule, recent, head, first, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    EXTRA: tl.constexpr = 0,
):  # fmt: skip
    """Write the convolution's inputs at each of a run's snapshots, and then at its end."""
    entry = schedule + first * COLUMNS
    source, length = tl.load(entry + SOURCE), tl.load(entry + LENGTH)
    own = x + first.to(tl.int64) * (2 * KEY_HEADS * K + 2 * HEADS * V + EXTRA)
    for index in tl.range(tl.load(entry + NUM_SNAPSHOTS), num_stages=1):
        count = tl.load(entry + index * COLUMNS + SNAPSHOT_AFTER)
        row = tl.load(entry + (count - 1) * COLUMNS + SNAPSHOT)
        keep_inputs(
            own, recent, head, source, row, count, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, EXTRA
        )
    row = tl.load(entry + TARGET)
    keep_inputs(
        own, recent, head, source, row, length, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, EXTRA
    )


def longer_runs(
    x: jax.Array,
    gates: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    gpu: Gpu,
) -> tuple[jax.Array, Memory]:
    """Return q @ S [tokens, value heads, value dim], unwritten for other tokens, and the memory."""
    sizes, is_wide = Sizes.of(parameters, memory), x.dtype == jnp.float32
    named = constants(sizes)
    named["PRECISION"] = "ieee" if is_wide else "tf32"
    tokens, heads = len(x), sizes.value_heads
    widths = [named["KEYS"]] * 3 + [named["VALUES"], columns_of.BLOCK]
    prepared = triton_launch.launch(
        delta_rule_blocks,
        *(x, gates, parameters.taps, parameters.log_rates, parameters.step_biases),
        *(schedule, memory.recent),
        outputs=[
            *(jax.ShapeDtypeStruct((tokens, heads, width), x.dtype) for width in widths),
            jax.ShapeDtypeStruct((tokens, heads), jnp.float32),
        ],
        grid=(heads, triton.cdiv(tokens, columns_of.BLOCK) + RUNS_AT_ONCE),
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        **named,
    )
    width = min(SLICE, named["VALUES"])
    y, *updated = triton_launch.launch(
        delta_rule_runs,
        *(x, *prepared, schedule),
        updates=memory,
        outputs=[jax.ShapeDtypeStruct((tokens, heads, sizes.value_dim), x.dtype)],
        grid=(triton.cdiv(sizes.value_dim, width), heads, min(RUNS_AT_ONCE, tokens // 2)),
        gpu=gpu,
        num_warps=8 if is_wide else 4,
        num_stages=3 if gpu.roomy and not is_wide else 1,
        SLICE=width,
        **named,
    )
    return y, Memory(*updated)
