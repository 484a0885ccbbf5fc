"""The linear layer for a few tokens, with a kernel that streams the weights once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import triton_launch
from pallas_kernels.gate import Activation, count_parts
from pallas_kernels.gate.triton import bounded, damping, squared_relu
from pallas_kernels.lora_pool import one_token, pool
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.lora_pool.one_token import add_term, find, load_b, post
from pallas_kernels.matmul import splits
from pallas_kernels.matmul.operands import Fused
from pallas_kernels.norm import rms_norm
from pallas_kernels.target import Gpu


class Tiles(NamedTuple):
    rows: int  # of the weight, for each program
    columns: int
    warps: int
    stages: int


@triton.jit
def _load(pointers, columns, IN: tl.constexpr, COLUMNS: tl.constexpr, EVICT: tl.constexpr):
    if IN % COLUMNS == 0:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < IN, 0.0, eviction_policy=EVICT)


@triton.jit
def _accumulate(total, weights, inputs, TOKENS: tl.constexpr):
    if TOKENS == 1:  # tensor cores would only add a trip through shared memory
        return total + weights.to(tl.float32) * inputs.to(tl.float32)
    else:
        return tl.dot(weights, inputs.T, total, input_precision="ieee")


@triton.jit
def _finish(total, scale, bias, rows, TOKENS: tl.constexpr):
    if TOKENS == 1:
        total = tl.sum(total, axis=1, keep_dims=True) * scale
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    return total


@triton.jit
def fused_linear(
    x,
    weight,
    norm,
    bias,
    residual,
    mailbox,
    adapters,
    num_tokens,
    out,
    TOKENS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    SIZES: tl.constexpr,
    TASKS: tl.constexpr,
):
    program = tl.program_id(0)
    if mailbox is not None:
        found = find(mailbox, adapters, SIZES)
        if program < TASKS.total:
            post(program, x, norm, found, SIZES, TASKS)
            return
        program -= TASKS.total

    # Rows and tokens past the end repeat the last one, so that the loop needs no masks for them.
    rows = tl.minimum(program * ROWS + tl.arange(0, ROWS), OUT - 1)[:, None]
    tokens = tl.minimum(tl.arange(0, TOKENS), num_tokens - 1)
    first = weight + rows.to(tl.int64) * IN
    second = weight + (OUT + rows.to(tl.int64)) * IN
    if mailbox is not None:
        b = load_b(found, rows, 0, SIZES)
        if GATE is not None:
            b_up = load_b(found, OUT + rows, 0, SIZES)

    total = tl.zeros((ROWS, COLUMNS if TOKENS == 1 else TOKENS), tl.float32)
    up = tl.zeros_like(total)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    begin, end = splits.bounds(IN, SPAN)
    for start in tl.range(begin, end, COLUMNS, num_stages=STAGES, loop_unroll_factor=UNROLL):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inputs = _load(x + tokens[:, None] * IN, columns, IN, COLUMNS, "")
        if norm is not None:
            inputs = inputs.to(tl.float32)
            squares += inputs * inputs
            inputs *= _load(norm, columns, IN, COLUMNS, "").to(tl.float32)
        total = _accumulate(
            total, _load(first, columns, IN, COLUMNS, "evict_first"), inputs, TOKENS
        )
        if GATE is not None:
            up = _accumulate(up, _load(second, columns, IN, COLUMNS, "evict_first"), inputs, TOKENS)

    # The norm's factor is one number, so it can wait until after the product.
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares) / IN + EPS)
    if mailbox is not None:
        total = add_term(total, b, rows, x, norm, found, SIZES, TASKS)
        if GATE is not None:
            up = add_term(up, b_up, OUT + rows, x, norm, found, SIZES, TASKS)
    y = _finish(total, scale, bias, rows, TOKENS)
    if GATE is not None:
        y, up = bounded(y, _finish(up, scale, bias, OUT + rows, TOKENS), GATE)
        y *= up / damping(y, GATE)
    if SQUARED:
        y = squared_relu(y)
    offsets = (tl.program_id(1) * num_tokens + tokens[None, :]) * OUT + rows
    if residual is not None:
        y += tl.load(residual + offsets).to(tl.float32)
    tl.store(out + offsets, y, tl.arange(0, TOKENS)[None, :] < num_tokens)


def choose_tiles(
    tokens: int, out: int, width: int, itemsize: int, gated: bool, adapted: bool, gpu: Gpu
) -> Tiles:
    """Returns the tiles that were quickest on an H100, for models of 1B and 8B weights."""
    if tokens == 1:
        rows = 8 if out > 32768 else 2 if gated else 1
        rows = 4 if gated and 2048 < out < width < 4096 else rows
        tiles = Tiles(rows, 2048 if rows == 1 else 1024, 4, 1)
        # Nearly half of the lanes would be masked. An adapter's work is too much for one warp.
        if rows > 1 and 1024 < width < 1536 and not adapted:
            tiles = Tiles(4, 256, 1, 1)
    else:
        tiles = Tiles(64, 256 // itemsize, 4, 4 if gpu.roomy else 3)
    return tiles._replace(columns=min(tiles.columns, max(16, triton.next_power_of_2(width))))


def linear(
    x: jax.Array,
    weight: jax.Array,
    norm: jax.Array | None,
    eps: float,
    bias: jax.Array | None,
    gate: Activation | None,
    residual: jax.Array | None,
    dtype: DTypeLike,
    gpu: Gpu,
    adapters: Adapters | None = None,
) -> jax.Array:
    """Launches the fused kernel. Only one token may have `adapters`."""
    mailbox, tables, sizes, tasks = None, None, None, None
    if adapters is not None:
        mailbox, tables = adapters.segments.mailbox, pool.operands(adapters)
        sizes, tasks = one_token.divide(adapters)
    tokens, width = x.shape
    out = len(weight) // count_parts(gate)
    if norm is not None and tokens > 1:  # every program repeating it costs more than a kernel
        x, norm = rms_norm(x, norm, eps, gpu=gpu), None
    tiles = choose_tiles(tokens, out, width, x.dtype.itemsize, out < len(weight), bool(tasks), gpu)
    count, span = splits.divide(tokens, triton.cdiv(out, tiles.rows), width, tiles.columns, gpu)
    fused = Fused(norm, eps, None, bias, gate, residual)
    own, kind, out = (fused, dtype, out) if count == 1 else (Fused(), jnp.float32, len(weight))
    (terms,) = triton_launch.launch(
        fused_linear,
        *(x, weight, norm, own.bias, own.residual, mailbox, tables, tokens),
        outputs=[jax.ShapeDtypeStruct((count, tokens, out), kind)],
        grid=(triton.cdiv(out, tiles.rows) + (tasks.total if tasks else 0), count),
        gpu=gpu,
        num_warps=tiles.warps,
        # With an adapter, as many programs at once as without.
        max_registers=72 if tasks and tiles.rows <= 2 else None,
        TOKENS=1 if tokens == 1 else max(16, triton.next_power_of_2(tokens)),
        IN=width,
        OUT=out,
        SPAN=span,
        EPS=eps,
        GATE=own.gate if count_parts(own.gate) == 2 else None,
        SQUARED=own.gate == "relu2",
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        STAGES=tiles.stages,
        # The compiler does this unasked, and so loads a whole row at once, only without adapters.
        UNROLL=min(8, triton.cdiv(width, tiles.columns)) if tasks and tiles.rows == 1 else None,
        SIZES=sizes,
        TASKS=tasks,
    )
    return splits.add_up(terms, fused, dtype)
