"""The delta rule for runs of several tokens, a block at a time on tensor cores.

Within a block, what each token writes depends on the earlier ones: (I + A) D = B (V - G K S),
where S is the matrix before the block, B has the strengths, G the decays since the block's start,
and A[i, j] = B[i] G[i] / G[j] k[i] . k[j] for j < i. For all blocks at once, one kernel convolves,
and one inverts I + A, which does not depend on S. A third carries S through each run's blocks.
This is the form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule import schedule as columns_of
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    NUM_RUNS,
    OFFSET,
    SOURCE,
    UNIT_EPS,
    constants,
    gates_of,
)
from pallas_kernels.delta_rule.long_runs import (
    BLOCK,
    BLOCK_SIZE,
    BLOCK_START,
    NUM_BLOCKS,
    NUM_SNAPSHOTS,
    RUNS_AT_ONCE,
    SLICE,
    convolved,
    end_of_piece,
    first_token_of,
    keep_run_inputs,
)
from pallas_kernels.delta_rule.operands import Memory, Parameters, Sizes
from pallas_kernels.target import Gpu

LEVELS = tl.constexpr(columns_of.BLOCK.bit_length() - 1)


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
def delta_rule_inputs(
    x, taps, schedule, recent, units, values, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A program convolves one head's q or k, which become `units`, or one head's v."""
    STRIDE: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    index, count = tl.program_id(0), tl.load(schedule + NUM_BLOCKS)
    # Masks and addresses that were computed ahead of the loop would spill.
    for block in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        entry, rows = schedule + block * COLUMNS, tl.arange(0, BLOCK)[:, None]
        start, real = tl.load(entry + BLOCK_START), rows < tl.load(entry + BLOCK_SIZE)
        entry = schedule + start * COLUMNS
        source, offset = tl.load(entry + SOURCE).to(tl.int64), tl.load(entry + OFFSET)
        run, past = x + (start - offset).to(tl.int64) * STRIDE, source >= 0
        tokens, at = (start + rows).to(tl.int64), offset + rows
        if index < 2 * KEY_HEADS:
            head, is_key = index % KEY_HEADS * (HEADS // KEY_HEADS), index // KEY_HEADS
            old = recent + (source * HEADS + head) * (TAPS - 1) * WIDTH + is_key * K
            y = convolved(run, taps, index * K, old, at, real, past, STRIDE, WIDTH, K, KEYS, TAPS)
            y *= tl.rsqrt((tl.sum(y * y, 1) + UNIT_EPS) * tl.where(is_key == 1, 1, K))[:, None]
            dims = tl.arange(0, KEYS)[None, :]
            tl.store(units + (tokens * 2 * KEY_HEADS + index) * KEYS + dims, y, real)
        else:
            head = index - 2 * KEY_HEADS
            old = recent + (source * HEADS + head) * (TAPS - 1) * WIDTH + 2 * K
            v_at = 2 * KEY_HEADS * K + head * V
            v = convolved(run, taps, v_at, old, at, real, past, STRIDE, WIDTH, V, VALUES, TAPS)
            columns = tl.arange(0, VALUES)[None, :]
            tl.store(values + (tokens * HEADS + head) * VALUES + columns, v, real)


@triton.jit
def _queries_and_keys(units, tokens, real, head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
                      KEYS: tl.constexpr):  # fmt: skip
    """Return a value head's q and k [BLOCK, KEYS], for tokens [BLOCK, 1]."""
    own = units + (tokens * 2 * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEYS
    own += tl.arange(0, KEYS)[None, :]
    return tl.load(own, real, 0.0), tl.load(own + KEY_HEADS * KEYS, real, 0.0)


@triton.jit
def delta_rule_blocks(
    units, gates, log_rates, step_biases, schedule, solutions, scores, logs,
    PRECISION: tl.constexpr, TOKENS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """`solutions` get the inverse of I + A times B, and `logs` the log of G."""
    head, count = tl.program_id(0), tl.load(schedule + NUM_BLOCKS)
    for block in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        rows = tl.arange(0, BLOCK)
        i, j = rows[:, None], rows[None, :]
        start = tl.load(schedule + block * COLUMNS + BLOCK_START)
        size = tl.load(schedule + block * COLUMNS + BLOCK_SIZE)
        tokens, real = (start + i).to(tl.int64), i < size
        q, k = _queries_and_keys(units, tokens, real, head, KEY_HEADS, HEADS, KEYS)
        strengths, steps = gates_of(
            gates, log_rates, step_biases, start + rows, head, rows < size, HEADS
        )
        since = tl.cumsum(steps, 0)
        tl.store(logs + head * TOKENS + start + rows, since, rows < size)

        cells = (tokens * HEADS + head) * BLOCK + j
        between = tl.where(i >= j, tl.exp(tl.minimum(since[:, None] - since[None, :], 0.0)), 0.0)
        tl.store(scores + cells, tl.dot(q, k.T, input_precision=PRECISION) * between, real)
        overlaps = tl.dot(k, k.T, input_precision=PRECISION) * between
        solved = _inverse(tl.where(i > j, overlaps * strengths[:, None], 0.0), PRECISION)
        tl.store(solutions + cells, solved * strengths[None, :], real)


@triton.jit
def delta_rule_runs(
    x, units, values, solutions, scores, logs, schedule, recent, matrices, out,
    PRECISION: tl.constexpr, TOKENS: tl.constexpr, SLICE: tl.constexpr, STAGES: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A program takes a slice of a head's matrix.

    All is transposed, so that each product takes the last one's result from registers.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    part, head = tl.program_id(0), tl.program_id(1)
    runs = tl.load(schedule + NUM_RUNS)
    for run in tl.range(tl.program_id(2), runs, tl.num_programs(2), disable_licm=True):
        rows, columns = tl.arange(0, BLOCK), part * SLICE + tl.arange(0, SLICE)
        first = first_token_of(schedule, run)
        entry, begin = schedule + first * COLUMNS, first
        source = tl.load(entry + SOURCE)
        cells, inside = _slice_of(matrices, source, head, columns, HEADS, K, V, KEYS)
        matrix = tl.load(cells, inside & (source >= 0), 0.0)
        for piece in tl.range(tl.load(entry + NUM_SNAPSHOTS) + 1, disable_licm=True):
            count, row = end_of_piece(entry, piece)
            end = first + count
            for start in tl.range(begin, end, BLOCK, num_stages=STAGES):
                tokens, is_real = (start + rows[:, None]).to(tl.int64), start + rows < end
                own, real = tokens * HEADS + head, is_real[:, None]
                q, k = _queries_and_keys(units, tokens, real, head, KEY_HEADS, HEADS, KEYS)
                v = tl.load(values + own * VALUES + columns[None, :], real, 0.0)
                solved = tl.load(solutions + own * BLOCK + rows[None, :], real, 0.0)
                seen = tl.load(scores + own * BLOCK + rows[None, :], real, 0.0)
                since = tl.load(logs + head * TOKENS + start + rows, is_real, 0.0)[None, :]
                total = tl.load(logs + head * TOKENS + tl.minimum(start + BLOCK, end) - 1)

                rounded, decays = matrix.to(dtype), tl.exp(since)
                erased = (tl.dot(rounded, k.T, input_precision=PRECISION) * -decays).to(dtype)
                y = tl.dot(rounded, q.T, input_precision=PRECISION) * decays
                # Apart, as v then never passes through registers.
                deltas = tl.dot(v.T, solved.T, input_precision=PRECISION)
                deltas = tl.dot(erased, solved.T, deltas, input_precision=PRECISION)
                y = tl.dot(deltas.to(dtype), seen.T, y, input_precision=PRECISION)
                left = (deltas * tl.exp(total - since)).to(dtype)
                matrix = tl.dot(left, k, matrix * tl.exp(total), input_precision=PRECISION)
                tl.store(out + own * V + columns[None, :], y.to(dtype).T, real & (columns < V))
            cells, inside = _slice_of(matrices, row, head, columns, HEADS, K, V, KEYS)
            tl.store(cells, matrix, inside)
            begin = end
        if part == 0:
            keep_run_inputs(
                x, schedule, recent, head, first, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES
            )


@triton.jit
def _slice_of(matrices, row, head, columns, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
              KEYS: tl.constexpr):  # fmt: skip
    """Return pointers [columns, KEYS] into a head's matrix, and which of them are inside it."""
    dims = tl.arange(0, KEYS)[None, :]
    own = matrices + (row.to(tl.int64) * HEADS + head) * K * V
    return own + (dims * V + columns[:, None]), (dims < K) & (columns[:, None] < V)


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
    tokens, key_heads, heads = len(x), sizes.key_heads, sizes.value_heads
    products: dict[str, Any] = {"PRECISION": "ieee" if is_wide else "tf32", "TOKENS": tokens}
    blocks = triton.cdiv(tokens, columns_of.BLOCK) + RUNS_AT_ONCE
    units, values = triton_launch.launch(
        delta_rule_inputs,
        *(x, parameters.taps, schedule, memory.recent),
        outputs=[
            jax.ShapeDtypeStruct((tokens, 2 * key_heads, named["KEYS"]), x.dtype),
            jax.ShapeDtypeStruct((tokens, heads, named["VALUES"]), x.dtype),
        ],
        grid=(2 * key_heads + heads, blocks),
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        **named,
    )
    solved = triton_launch.launch(
        delta_rule_blocks,
        *(units, gates, parameters.log_rates, parameters.step_biases, schedule),
        outputs=[
            *[jax.ShapeDtypeStruct((tokens, heads, columns_of.BLOCK), x.dtype)] * 2,
            jax.ShapeDtypeStruct((heads, tokens), jnp.float32),
        ],
        grid=(heads, blocks),
        gpu=gpu,
        num_warps=8 if is_wide else 4,
        num_stages=1,
        **products | {name: named[name] for name in ("KEY_HEADS", "HEADS", "KEYS")},
    )
    width = min(SLICE // (2 if is_wide else 1), named["VALUES"])
    y, *updated = triton_launch.launch(
        delta_rule_runs,
        *(x, units, values, *solved, schedule),
        updates=memory,
        outputs=[jax.ShapeDtypeStruct((tokens, heads, sizes.value_dim), x.dtype)],
        grid=(triton.cdiv(sizes.value_dim, width), heads, min(RUNS_AT_ONCE, tokens // 2)),
        gpu=gpu,
        num_warps=4 if gpu.compute_capability == 90 and not is_wide else 8,  # or it would spill
        num_stages=1,
        SLICE=width,
        STAGES=3 if gpu.roomy and not is_wide else 1,
        **named | products,
    )
    return y, Memory(*updated)
