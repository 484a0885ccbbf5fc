"""Mamba-2's convolution and scan in one kernel, for runs of one token. A program takes one head."""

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
    channels_of,
    keep_inputs,
)
from pallas_kernels.delta_rule.one_token import convolved
from pallas_kernels.delta_rule.operands import Memory, Sizes
from pallas_kernels.mamba.operands import Parameters, StepLimits
from pallas_kernels.mamba.steps import constants, steps_of
from pallas_kernels.target import Gpu


@triton.jit
def mamba_token(
    inputs, taps, biases, log_rates, step_biases, skips, schedule, recent, matrices, out,
    LEAST: tl.constexpr, MOST: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    DT: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    head, token = tl.program_id(0), tl.program_id(1)
    entry = schedule + token * COLUMNS
    if tl.load(entry + LENGTH) != 1:
        return
    source, target = tl.load(entry + SOURCE), tl.load(entry + TARGET)
    snapshot, past = tl.load(entry + SNAPSHOT), source >= 0
    keys, values = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)
    cells = matrices + head * K * V + keys * V + values[None, :]
    inside = (keys < K) & (values[None, :] < V)
    matrix = tl.load(cells + source.to(tl.int64) * HEADS * K * V, inside & past, 0.0)

    own = inputs + token * (DT + HEADS)
    old = recent + (source.to(tl.int64) * HEADS + head) * (TAPS - 1) * WIDTH
    c_at, b_at, x_at = channels_of(head, KEY_HEADS, HEADS, K, V)
    c = convolved(own, taps, c_at, old, past, WIDTH, K, KEYS, TAPS, biases)
    b = convolved(own, taps, b_at, old + K, past, WIDTH, K, KEYS, TAPS, biases)
    x = convolved(own, taps, x_at, old + 2 * K, past, WIDTH, V, VALUES, TAPS, biases)
    step = steps_of(own + DT + head, step_biases, head, True, LEAST, MOST)

    matrix *= tl.exp(-tl.exp(tl.load(log_rates + head)) * step)
    matrix += b[:, None] * (step * x)[None, :]
    tl.store(cells + target.to(tl.int64) * HEADS * K * V, matrix, inside)
    y = tl.sum(c[:, None] * matrix, 0) + tl.load(skips + head) * x
    tl.store(out + (token * HEADS + head) * V + values, y, values < V)
    if snapshot >= 0:  # first, as the target may be the source
        tl.store(cells + snapshot.to(tl.int64) * HEADS * K * V, matrix, inside)
        keep_inputs(own, recent, head, source, snapshot, 1,
                    KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, HEADS)  # fmt: skip
    keep_inputs(
        own, recent, head, source, target, 1, KEY_HEADS, HEADS, K, V, TAPS, KEYS, VALUES, HEADS
    )


def single_tokens(
    inputs: jax.Array,
    parameters: Parameters,
    memory: Memory,
    schedule: jax.Array,
    y: jax.Array | None,
    limits: StepLimits,
    gpu: Gpu,
) -> tuple[jax.Array, Memory]:
    """Run the runs of one token. `y` has the other tokens' outputs, or is None with no others."""
    sizes = Sizes.of(parameters, memory)
    fresh = jax.ShapeDtypeStruct((len(inputs), sizes.value_heads * sizes.value_dim), inputs.dtype)
    results = triton_launch.launch(
        mamba_token,
        *(inputs, *parameters, schedule),
        updates=[*memory] if y is None else [*memory, y],
        outputs=[fresh] if y is None else [],
        grid=(sizes.value_heads, min(len(inputs), len(memory.matrices))),  # each run has a row
        gpu=gpu,
        num_warps=8,
        num_stages=1,
        **constants(sizes, limits),
    )
    y = results.pop(0 if y is None else -1)
    return y, Memory(*results)
