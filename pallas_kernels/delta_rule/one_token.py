"""The whole delta rule in one kernel, for runs of one token. A program takes one value head."""

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.delta_rule.heads import (
    COLUMNS,
    NUM_ALL_RUNS,
    NUM_RUNS,
    NUM_SHORT_RUNS,
    SNAPSHOT,
    SOURCE,
    TARGET,
    UNIT_EPS,
    WARPS,
    channels_of,
    constants,
    gates_of,
    silu,
)
from pallas_kernels.delta_rule.operands import Memory, Parameters, Sizes
from pallas_kernels.target import Gpu

TOKENS_AT_ONCE = 64  # programs loop over the others, as idle ones cost a large step time


@triton.jit
def count_singles(schedule):
    """Return the number of runs of one token, which are a step's first tokens."""
    others = tl.load(schedule + NUM_SHORT_RUNS) + tl.load(schedule + NUM_RUNS)
    return tl.load(schedule + NUM_ALL_RUNS) - others


@triton.jit
def convolved(x, taps, channel, recent, has_past, WIDTH: tl.constexpr, DIM: tl.constexpr,
              TILE: tl.constexpr, TAPS: tl.constexpr, biases=None):  # fmt: skip
    """Return a token's channels [TILE], and the inputs that the next token needs, oldest first."""
    columns, y, inputs = tl.arange(0, TILE), tl.zeros([TILE], tl.float32), ()
    inside = columns < DIM
    for tap in tl.static_range(TAPS):
        if tap == TAPS - 1:
            one = tl.load(x + channel + columns, inside, 0.0)
        else:
            one = tl.load(recent + tap * WIDTH + columns, inside & has_past, 0.0)
        y += one.to(tl.float32) * tl.load(taps + (channel + columns) * TAPS + tap, inside, 0.0)
        if tap > 0:
            inputs += (one,)  # type: ignore[assignment]
    if biases is not None:
        y += tl.load(biases + channel + columns, inside, 0.0)
    return silu(y), inputs


@triton.jit
def store_inputs(recent, q, k, v, K: tl.constexpr, V: tl.constexpr):
    """Write what `convolved` gave for a head's q, k and v."""
    keys, values = tl.arange(0, q[0].shape[0]), tl.arange(0, v[0].shape[0])
    for tap in tl.static_range(len(q)):
        own = recent + tap * (2 * K + V)
        tl.store(own + keys, q[tap], keys < K)
        tl.store(own + K + keys, k[tap], keys < K)
        tl.store(own + 2 * K + values, v[tap], values < V)


@triton.jit
def delta_rule_token(
    x, gates, taps, log_rates, step_biases, norm, schedule, recent, matrices, out,
    EPS: tl.constexpr, ALONE: tl.constexpr, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * K + V
    head, count = tl.program_id(0), count_singles(schedule)
    if ALONE and count == 0:
        tl.store(out + head * V + tl.arange(0, VALUES), 0.0, tl.arange(0, VALUES) < V)
    for token in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        keys, values, entry = tl.arange(0, KEYS), tl.arange(0, VALUES), schedule + token * COLUMNS
        source = tl.load(entry + SOURCE).to(tl.int64) * HEADS + head
        target = tl.load(entry + TARGET).to(tl.int64) * HEADS + head
        snapshot, past = tl.load(entry + SNAPSHOT).to(tl.int64) * HEADS + head, source >= 0
        cells = keys[:, None] * V + values[None, :]
        inside = (keys[:, None] < K) & (values[None, :] < V)
        matrix = tl.load(matrices + source * K * V + cells, inside & past, 0.0)

        own = x + token * (2 * KEY_HEADS * K + 2 * HEADS * V)
        old = recent + source * (TAPS - 1) * WIDTH
        q_at, k_at, v_at = channels_of(head, KEY_HEADS, HEADS, K, V)
        q, q_inputs = convolved(own, taps, q_at, old, past, WIDTH, K, KEYS, TAPS)
        k, k_inputs = convolved(own, taps, k_at, old + K, past, WIDTH, K, KEYS, TAPS)
        v, v_inputs = convolved(own, taps, v_at, old + 2 * K, past, WIDTH, V, VALUES, TAPS)
        z = tl.load(own + v_at + HEADS * V + values, values < V, 0.0).to(tl.float32)
        scales = tl.load(norm + values, values < V, 0.0).to(tl.float32)
        strength, log_decay = gates_of(gates, log_rates, step_biases, token, head, True, HEADS)
        tl.debug_barrier()  # the target may be the source, which other threads are still reading
        store_inputs(recent + target * (TAPS - 1) * WIDTH, q_inputs, k_inputs, v_inputs, K, V)
        if snapshot >= 0:
            store_inputs(recent + snapshot * (TAPS - 1) * WIDTH, q_inputs, k_inputs, v_inputs, K, V)
        q *= tl.rsqrt((tl.sum(q * q) + UNIT_EPS) * K)
        k *= tl.rsqrt(tl.sum(k * k) + UNIT_EPS)

        matrix *= tl.exp(log_decay)
        matrix += k[:, None] * (strength * (v - tl.sum(k[:, None] * matrix, 0)))[None, :]
        for turn in tl.range(1 + (snapshot >= 0), num_stages=1):
            row = tl.where(turn == 0, target, snapshot)
            tl.store(matrices + row * K * V + cells, matrix, inside)
        heads = tl.sum(q[:, None] * matrix, 0)
        heads *= tl.rsqrt(tl.sum(heads * heads) / V + EPS)
        tl.store(out + (token * HEADS + head) * V + values, heads * scales * silu(z), values < V)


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
        grid=(sizes.value_heads, min(len(x), TOKENS_AT_ONCE)),
        gpu=gpu,
        num_warps=WARPS,
        num_stages=1,
        EPS=eps,
        ALONE=y is None,
        **named,
    )
    y = results.pop(0 if y is None else -1)
    return y, Memory(*results)
