"""Dense and packed attention: a program takes a block of one head's queries past all its keys.

Triton's tiles are powers of two, and towers have heads of 72 or 88. So a head is held as two tiles,
the main one and the rest: 64 + 16 does five eighths of the products that 128 would.
"""

import math
from typing import Any

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.attention.tiles import dense_tiles
from pallas_kernels.target import Gpu

MIN_TILE = 16  # the depth of one tensor core instruction


@triton.jit
def _part(heads, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr):
    """Returns pointers to WIDTH elements of each of `heads`, and which of them exist."""
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    return heads[:, None] + dims, dims < DIM


@triton.jit
def _load(heads, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr):
    pointers, inside = _part(heads, FIRST, WIDTH, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _add_keys(
    softmax,
    queries,
    keys,
    values,
    live,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
):
    """Adds to a running softmax the heads that `keys` and `values` point to, or the `live` ones."""
    peak, total, main, rest = softmax
    scores = tl.dot(queries[0], _load(keys, 0, MAIN, DIM).T, input_precision="ieee")
    if REST:
        scores = tl.dot(queries[1], _load(keys, MAIN, REST, DIM).T, scores, input_precision="ieee")
    if live is not None:
        scores = tl.where(live[None, :], scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_peak), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
    weights = weights.to(queries[0].dtype)
    main = tl.dot(weights, _load(values, 0, MAIN, DIM), main * decay, input_precision="ieee")
    if REST:
        rest = tl.dot(weights, _load(values, MAIN, REST, DIM), rest * decay, input_precision="ieee")
    return new_peak, total, main, rest


@triton.jit
def _no_keys(ROWS: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr):
    return (
        tl.full((ROWS, 1), -float("inf"), tl.float32),
        tl.zeros((ROWS, 1), tl.float32),
        tl.zeros((ROWS, MAIN), tl.float32),
        tl.zeros((ROWS, REST if REST else 1), tl.float32),
    )


@triton.jit
def _store(heads, softmax, live, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr):
    _, total, main, rest = softmax
    pointers, inside = _part(heads, 0, MAIN, DIM)
    tl.store(pointers, main * (1.0 / total), inside & live[:, None])
    if REST:
        pointers, inside = _part(heads, MAIN, REST, DIM)
        tl.store(pointers, rest * (1.0 / total), inside & live[:, None])


@triton.jit
def tower_attention(
    q,
    k,
    v,
    out,
    SCALE: tl.constexpr,
    PATCHES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LAST_KEYS: tl.constexpr,
):
    # Programs that start together share a head, so its keys and values stay in the L2 cache.
    block, head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    origin = (tile.to(tl.int64) * PATCHES * HEADS + head) * DIM
    q, k, v, out = q + origin, k + origin, v + origin, out + origin
    # Patches past the end repeat the last one, so that no load needs a mask for them.
    rows = block * ROWS + tl.arange(0, ROWS)
    own = tl.minimum(rows, PATCHES - 1) * (HEADS * DIM)
    queries = (_load(q + own, 0, MAIN, DIM), _load(q + own, MAIN, REST, DIM) if REST else 0.0)

    softmax = _no_keys(ROWS, MAIN, REST)
    whole: tl.constexpr = PATCHES // KEYS * KEYS
    for start in range(0, whole, KEYS):
        seen = (start + tl.arange(0, KEYS)) * (HEADS * DIM)
        softmax = _add_keys(softmax, queries, k + seen, v + seen, None, SCALE, DIM, MAIN, REST)
    if whole < PATCHES:
        patches = whole + tl.arange(0, LAST_KEYS)
        last, live = tl.minimum(patches, PATCHES - 1) * (HEADS * DIM), patches < PATCHES
        softmax = _add_keys(softmax, queries, k + last, v + last, live, SCALE, DIM, MAIN, REST)
    _store(out + own, softmax, rows < PATCHES, DIM, MAIN, REST)


@triton.jit
def packed_tower_attention(
    q,
    k,
    v,
    bounds,
    out,
    SCALE: tl.constexpr,
    PATCHES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LAST_KEYS: tl.constexpr,
):
    row, origin = tl.program_id(0) * ROWS, tl.program_id(1) * DIM
    q, k, v, out = q + origin, k + origin, v + origin, out + origin
    rows, stop = row + tl.arange(0, ROWS), tl.minimum(row + ROWS, PATCHES)
    own = tl.minimum(rows, PATCHES - 1) * (HEADS * DIM)
    queries = (_load(q + own, 0, MAIN, DIM), _load(q + own, MAIN, REST, DIM) if REST else 0.0)

    # The whole block meets each of its segments in turn, and that segment's rows are kept. So only
    # a segment's last keys need a mask.
    while row < stop:
        first, end = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        softmax, whole = _no_keys(ROWS, MAIN, REST), end - (end - first) % KEYS
        for start in range(first, whole, KEYS):
            seen = (start + tl.arange(0, KEYS)) * (HEADS * DIM)
            softmax = _add_keys(softmax, queries, k + seen, v + seen, None, SCALE, DIM, MAIN, REST)
        for start in tl.range(whole, end, LAST_KEYS, num_stages=1):  # wider ones would spill
            patches = start + tl.arange(0, LAST_KEYS)
            last, live = tl.minimum(patches, end - 1) * (HEADS * DIM), patches < end
            softmax = _add_keys(softmax, queries, k + last, v + last, live, SCALE, DIM, MAIN, REST)
        _store(out + own, softmax, (rows >= first) & (rows < end), DIM, MAIN, REST)
        row = end


def _tile_for(size: int) -> int:
    return max(MIN_TILE, triton.next_power_of_2(size)) if size > 0 else 0


def dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, gpu: Gpu) -> jax.Array:
    count, patches, heads, _ = q.shape
    options = _options(q, scale, gpu)
    grid = (triton.cdiv(patches, options["ROWS"]), heads, count)
    last_keys = _tile_for(patches % options["KEYS"])
    return triton_launch.launch(
        tower_attention, q, k, v, grid=grid, **options, LAST_KEYS=last_keys
    )[0]


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bounds: jax.Array, scale: float, gpu: Gpu
) -> jax.Array:
    assert q.size < 2**31, "Offsets have 32 bits."
    options = _options(q, scale, gpu)
    grid = (triton.cdiv(len(q), options["ROWS"]), q.shape[1])
    options["LAST_KEYS"] = _tile_for(options["KEYS"] // 2)
    return triton_launch.launch(packed_tower_attention, q, k, v, bounds, grid=grid, **options)[0]


def _options(q: jax.Array, scale: float, gpu: Gpu) -> dict[str, Any]:
    """Returns the arguments of a launch that both kernels have."""
    patches, heads, dim = q.shape[-3:]
    main = _tile_for(dim // 2 + 1)  # the largest that the head fills
    rest = _tile_for(dim - main)
    tiles = dense_tiles((main + rest) * q.dtype.itemsize, gpu)
    return {
        "outputs": [jax.ShapeDtypeStruct(q.shape, q.dtype)],
        "gpu": gpu,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "SCALE": scale * math.log2(math.e),
        "PATCHES": patches,
        "HEADS": heads,
        "DIM": dim,
        "MAIN": main,
        "REST": rest,
        "ROWS": tiles.rows,
        "KEYS": tiles.keys,
    }
