"""Dense attention in one kernel: a program takes a block of one head's queries past all its keys.

Triton's tiles are powers of two, and towers have heads of 72 or 88. So a head is held as two tiles,
the main one and the rest: 64 + 16 does five eighths of the products that 128 would.
"""

import math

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

    softmax = (
        tl.full((ROWS, 1), -float("inf"), tl.float32),
        tl.zeros((ROWS, 1), tl.float32),
        tl.zeros((ROWS, MAIN), tl.float32),
        tl.zeros((ROWS, REST if REST else 1), tl.float32),
    )
    whole: tl.constexpr = PATCHES // KEYS * KEYS
    for start in range(0, whole, KEYS):
        seen = (start + tl.arange(0, KEYS)) * (HEADS * DIM)
        softmax = _add_keys(softmax, queries, k + seen, v + seen, None, SCALE, DIM, MAIN, REST)
    if whole < PATCHES:
        patches = whole + tl.arange(0, LAST_KEYS)
        last, live = tl.minimum(patches, PATCHES - 1) * (HEADS * DIM), patches < PATCHES
        softmax = _add_keys(softmax, queries, k + last, v + last, live, SCALE, DIM, MAIN, REST)

    _, total, main, rest = softmax
    pointers, inside = _part(out + own, 0, MAIN, DIM)
    tl.store(pointers, main * (1.0 / total), inside & (rows < PATCHES)[:, None])
    if REST:
        pointers, inside = _part(out + own, MAIN, REST, DIM)
        tl.store(pointers, rest * (1.0 / total), inside & (rows < PATCHES)[:, None])


def _tile_for(size: int) -> int:
    return max(MIN_TILE, triton.next_power_of_2(size)) if size > 0 else 0


def dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, gpu: Gpu) -> jax.Array:
    count, patches, heads, dim = q.shape
    main = _tile_for(dim // 2 + 1)  # the largest that the head fills
    rest = _tile_for(dim - main)
    tiles = dense_tiles((main + rest) * q.dtype.itemsize, gpu)
    (out,) = triton_launch.launch(
        tower_attention,
        *(q, k, v),
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        grid=(triton.cdiv(patches, tiles.rows), heads, count),
        gpu=gpu,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        SCALE=scale * math.log2(math.e),
        PATCHES=patches,
        HEADS=heads,
        DIM=dim,
        MAIN=main,
        REST=rest,
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        LAST_KEYS=_tile_for(patches % tiles.keys),
    )
    return out
