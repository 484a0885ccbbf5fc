"""Mamba-2's convolution and scan in one kernel, for runs of one token. A program takes one head."""

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule.heads import COLUMNS, SNAPSHOT, SOURCE, TARGET, WARPS, channels_of
from pallas_kernels.delta_rule.one_token import (
    TOKENS_AT_ONCE,
    convolved,
    count_singles,
    store_inputs,
)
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
    head, count = tl.program_id(0), count_singles(schedule)
    for token in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        entry = schedule + token * COLUMNS
        source = tl.load(entry + SOURCE).to(tl.int64) * HEADS + head
        target = tl.load(entry + TARGET).to(tl.int64) * HEADS + head
        snapshot, past = tl.load(entry + SNAPSHOT).to(tl.int64) * HEADS + head, source >= 0
        keys, values = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)
        cells, inside = keys * V + values[None, :], (keys < K) & (values[None, :] < V)
        matrix = tl.load(matrices + source * K * V + cells, inside & past, 0.0)

        own, old = inputs + token * (DT + HEADS), recent + source * (TAPS - 1) * WIDTH
        c_at, b_at, x_at = channels_of(head, KEY_HEADS, HEADS, K, V)
        c, c_inputs = convolved(own, taps, c_at, old, past, WIDTH, K, KEYS, TAPS, biases)
        b, b_inputs = convolved(own, taps, b_at, old + K, past, WIDTH, K, KEYS, TAPS, biases)
        x, x_inputs = convolved(own, taps, x_at, old + 2 * K, past, WIDTH, V, VALUES, TAPS, biases)
        step = steps_of(own + DT + head, step_biases, head, True, LEAST, MOST)
        decay, skip = tl.exp(-tl.exp(tl.load(log_rates + head)) * step), tl.load(skips + head)
        tl.debug_barrier()  # the target may be the source, which other threads are still reading

        matrix = matrix * decay + b[:, None] * (step * x)[None, :]
        tl.store(matrices + target * K * V + cells, matrix, inside)
        store_inputs(recent + target * (TAPS - 1) * WIDTH, c_inputs, b_inputs, x_inputs, K, V)
        if snapshot >= 0:
            tl.store(matrices + snapshot * K * V + cells, matrix, inside)
            store_inputs(recent + snapshot * (TAPS - 1) * WIDTH, c_inputs, b_inputs, x_inputs, K, V)
        y = tl.sum(c[:, None] * matrix, 0) + skip * x
        tl.store(out + (token * HEADS + head) * V + values, y, values < V)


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
        grid=(sizes.value_heads, min(len(inputs), TOKENS_AT_ONCE)),
        gpu=gpu,
        num_warps=WARPS,
        num_stages=1,
        **constants(sizes, limits),
    )
    y = results.pop(0 if y is None else -1)
    return y, Memory(*results)
