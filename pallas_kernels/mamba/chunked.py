"""Mamba-2's scan for runs of several tokens, a block at a time on tensor cores.

Within a block the scan is masked attention with no softmax: token i reads step[j] x[j] with the
weight C[i] . B[j], decayed from j to i. One kernel computes, for all blocks at once, what does not
depend on the state. The other carries the state through each run's blocks.
This is the form of Dao and Gu, "Transformers are SSMs" (2024).
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule import heads
from pallas_kernels.delta_rule.heads import COLUMNS, NUM_RUNS, OFFSET, SOURCE, channels_of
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
from pallas_kernels.delta_rule.operands import Memory, Sizes
from pallas_kernels.mamba.operands import Parameters, StepLimits
from pallas_kernels.mamba.steps import constants, steps_of
from pallas_kernels.target import Gpu


@triton.jit
def mamba_blocks(
    inputs, taps, biases, log_rates, step_biases, schedule, recent,
    cs, bs, xs, scores, steps, logs,
    PRECISION: tl.constexpr, TOKENS: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """The first programs each take a group's C and B, and the others a head's x and steps."""
    DT: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V
    STRIDE: tl.constexpr = DT + HEADS
    WIDTH: tl.constexpr = 2 * K + V
    index = tl.program_id(0)
    head = tl.where(index < KEY_HEADS, index * (HEADS // KEY_HEADS), index - KEY_HEADS)
    c_at, b_at, x_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    count = tl.load(schedule + NUM_BLOCKS)
    for block in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        rows = tl.arange(0, BLOCK)
        entry = schedule + block * COLUMNS
        start, size = tl.load(entry + BLOCK_START), tl.load(entry + BLOCK_SIZE)
        entry = schedule + start * COLUMNS
        source, offset = tl.load(entry + SOURCE), tl.load(entry + OFFSET)
        run, past = inputs + (start - offset).to(tl.int64) * STRIDE, source >= 0
        old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
        at, real = offset + rows[:, None], rows[:, None] < size
        tokens = (start + rows).to(tl.int64)
        if index < KEY_HEADS:
            shared = tokens[:, None] * KEY_HEADS + index
            cells = shared * KEYS + tl.arange(0, KEYS)[None, :]
            for is_b in tl.range(2, num_stages=1, disable_licm=True):  # together they would spill
                y = convolved(run, taps, tl.where(is_b == 1, b_at, c_at), old + is_b * K, at, real,
                              past, STRIDE, WIDTH, K, KEYS, TAPS, biases)  # fmt: skip
                tl.store((bs if is_b == 1 else cs) + cells, y, real)
            tl.debug_barrier()
            c, b = tl.load(cs + cells, real, 0.0), tl.load(bs + cells, real, 0.0)
            overlaps = tl.dot(c, tl.trans(b), input_precision=PRECISION)
            tl.store(scores + shared * BLOCK + rows[None, :], overlaps, real)
        else:
            x = convolved(run, taps, x_at, old + 2 * K, at, real, past,
                          STRIDE, WIDTH, V, VALUES, TAPS, biases)  # fmt: skip
            own = (tokens[:, None] * HEADS + head) * VALUES + tl.arange(0, VALUES)[None, :]
            tl.store(xs + own, x, real)
            dt = inputs + tokens * STRIDE + DT + head
            step = steps_of(dt, step_biases, head, rows < size, LEAST, MOST)
            tl.store(steps + head * TOKENS + tokens, step, rows < size)
            since = tl.cumsum(-tl.exp(tl.load(log_rates + head)) * step, 0)
            tl.store(logs + head * TOKENS + tokens, since, rows < size)


@triton.jit
def mamba_runs(
    inputs, cs, bs, xs, scores, steps, logs, skips, schedule, recent, matrices, out,
    PRECISION: tl.constexpr, TOKENS: tl.constexpr, SLICE: tl.constexpr, STAGES: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A program takes a slice of a head's matrix. `logs` are of decays since a block's start."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    part, head = tl.program_id(0), tl.program_id(1)
    rows, dims = tl.arange(0, BLOCK), tl.arange(0, KEYS)
    values = part * SLICE + tl.arange(0, SLICE)[None, :]
    cells, inside = head * K * V + dims[:, None] * V + values, (dims[:, None] < K) & (values < V)
    skip = tl.load(skips + head)
    for run in range(tl.program_id(2), tl.load(schedule + NUM_RUNS), tl.num_programs(2)):
        first = first_token_of(schedule, run)
        entry, begin = schedule + first * COLUMNS, first
        source = tl.load(entry + SOURCE).to(tl.int64)
        matrix = tl.load(matrices + source * HEADS * K * V + cells, inside & (source >= 0), 0.0)
        for piece in tl.range(tl.load(entry + NUM_SNAPSHOTS) + 1, disable_licm=True):
            count, row = end_of_piece(entry, piece)
            end = first + count
            for start in tl.range(begin, end, BLOCK, num_stages=STAGES):
                tokens, is_real = (start + rows).to(tl.int64), start + rows < end
                shared = tokens[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)
                own, real = tokens[:, None] * HEADS + head, is_real[:, None]
                step = tl.load(steps + head * TOKENS + tokens, is_real, 0.0)
                since = tl.load(logs + head * TOKENS + tokens, is_real, 0.0)
                total = tl.load(logs + head * TOKENS + tl.minimum(start + BLOCK, end) - 1)
                x = tl.load(xs + own * VALUES + values, real, 0.0)

                c = tl.load(cs + shared * KEYS + dims[None, :], real, 0.0)
                y = tl.dot(c, matrix.to(dtype), input_precision=PRECISION) * tl.exp(since)[:, None]
                seen = tl.load(scores + shared * BLOCK + rows[None, :], real, 0.0) * step[None, :]
                seen *= tl.exp(tl.minimum(since[:, None] - since[None, :], 0.0))
                seen = tl.where(rows[:, None] >= rows[None, :], seen, 0.0).to(dtype)
                y = tl.dot(seen, x, y, input_precision=PRECISION) + skip * x.to(tl.float32)
                tl.store(out + own * V + values, y, real & (values < V))

                b = tl.trans(tl.load(bs + shared * KEYS + dims[None, :], real, 0.0))
                left = (x.to(tl.float32) * (step * tl.exp(total - since))[:, None]).to(dtype)
                matrix = tl.dot(b, left, matrix * tl.exp(total), input_precision=PRECISION)
            tl.store(matrices + row.to(tl.int64) * HEADS * K * V + cells, matrix, inside)
            begin = end
        if part == 0:
            keep_run_inputs(inputs, schedule, recent, head, first,
                            KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, HEADS)  # fmt: skip


def longer_runs(
    inputs: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    limits: StepLimits,
    gpu: Gpu,
) -> tuple[jax.Array, Memory]:
    """Return C @ S + skip * x [tokens, heads * dim], unwritten for other tokens, and the memory."""
    sizes, tokens, dtype = Sizes.of(parameters, memory), len(inputs), inputs.dtype
    groups, count, is_wide = sizes.key_heads, sizes.value_heads, dtype == jnp.float32
    named = heads.constants(sizes)
    named.update(PRECISION="ieee" if is_wide else "tf32", TOKENS=tokens)
    prepared = triton_launch.launch(
        mamba_blocks,
        *(inputs, parameters.taps, parameters.biases, parameters.log_rates),
        *(parameters.step_biases, schedule, memory.recent),
        outputs=[
            *[jax.ShapeDtypeStruct((tokens, groups, named["KEYS"]), dtype)] * 2,
            jax.ShapeDtypeStruct((tokens, count, named["VALUES"]), dtype),
            jax.ShapeDtypeStruct((tokens, groups, BLOCK.value), jnp.float32),
            *[jax.ShapeDtypeStruct((count, tokens), jnp.float32)] * 2,
        ],
        grid=(groups + count, triton.cdiv(tokens, BLOCK.value) + RUNS_AT_ONCE),
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        **named | constants(sizes, limits),
    )
    width = min(SLICE // (2 if is_wide else 1), named["VALUES"])
    y, *updated = triton_launch.launch(
        mamba_runs,
        *(inputs, *prepared, parameters.skips, schedule),
        updates=memory,
        outputs=[jax.ShapeDtypeStruct((tokens, count * sizes.value_dim), dtype)],
        grid=(triton.cdiv(sizes.value_dim, width), count, min(RUNS_AT_ONCE, tokens // 2)),
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        STAGES=3 if gpu.roomy and not is_wide else 1,
        SLICE=width,
        **named,
    )
    return y, Memory(*updated)
