"""How the tiled product is cut up. Measured on an H100, for dense layers and experts."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from pallas_kernels.invariance import batch_invariant
from pallas_kernels.matmul.operands import Shape
from pallas_kernels.matmul.rounding import MIN_GROUP
from pallas_kernels.target import Gpu


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the weight
    columns: int
    warps: int
    stages: int
    # Weights on the left: Hopper's instruction needs 64 rows there, and can take it from registers.
    swapped: bool
    band: int = 10  # tiles of tokens that run together. With more, they overflow the L2 cache.


# The most efficient come first. `columns` is in bytes of x, until it is fitted.
_NARROW = [Tiles(32, 64, 256, 4, 5, True), Tiles(16, 64, 256, 4, 5, True)]
_PLAIN = [
    Tiles(128, 256, 128, 8, 4, False),
    Tiles(128, 128, 128, 8, 5, False),
    Tiles(64, 128, 128, 4, 6, True),
    Tiles(64, 64, 256, 4, 5, True),
    *_NARROW,
]
# Scaling each group of inputs takes a second accumulator. Two programs then take turns on a core.
_SCALED = [Tiles(64, 128, 128, 4, 4, False), Tiles(64, 64, 128, 4, 6, False), *_NARROW]
_WIDENED = [
    Tiles(256, 128, 128, 8, 4, True),
    Tiles(128, 128, 128, 8, 4, True),
    *(Tiles(tokens, 64, 256, 4, 3, True) for tokens in (64, 32, 16)),
]


def choose_tiles(
    groups: int, tokens: int, shape: Shape, x_bytes: int, weight_bytes: int, gpu: Gpu
) -> Tiles:
    """Returns the best tiles that keep most of the GPU busy, for `groups` of up to `tokens`."""
    widened = x_bytes > weight_bytes
    options = _WIDENED if widened else _PLAIN if shape.group is None else _SCALED
    most_sums = 128 * (256 if gpu.compute_capability == 90 else 128)
    if x_bytes == 4 or (widened and shape.group):
        most_sums = 64 * 128
    for tiles in options:
        programs = (
            groups * cdiv(tokens, tiles.tokens) * cdiv(shape.parts * shape.outputs, tiles.rows)
        )
        fits = tiles.tokens <= next_power_of_2(tokens) and tiles.tokens * tiles.rows <= most_sums
        if fits and programs >= 0.7 * gpu.multiprocessors:
            break
    return _fitted(tiles, shape, x_bytes, weight_bytes, gpu)


def _fitted(tiles: Tiles, shape: Shape, x_bytes: int, weight_bytes: int, gpu: Gpu) -> Tiles:
    """Shrinks tiles to a scale's group, the weight's depth and the GPU's shared memory."""
    depth = max(MIN_GROUP, shape.group or next_power_of_2(shape.inputs))
    # Tensor cores add up a row in one order in any tile, but a group's scale applies to each piece.
    pinned = shape.group is not None and batch_invariant.value
    columns = min((128 if pinned else tiles.columns) // x_bytes, depth)
    stage = columns * (tiles.tokens * x_bytes + tiles.rows * weight_bytes)
    room = 200 if gpu.compute_capability == 90 else 128 if gpu.roomy else 72
    return tiles._replace(columns=columns, stages=max(2, min(tiles.stages, room * 1024 // stage)))
