"""The sizes of attention's tiles.

Paged heads of up to 128 were timed on an H100. The others were chosen from the assembler's output:
no inner loop spills registers, and each block fits its GPU's shared memory.
"""

from typing import NamedTuple

from pallas_kernels.target import Gpu

FEW_TOKENS = 4  # in a step, whose contexts are then cut into many parts


class Tiles(NamedTuple):
    rows: int  # tokens times query heads
    keys: int
    warps: int
    stages: int
    ahead: bool = False  # whether pages are looked up a step ahead, which takes more registers
    max_registers: int | None = None  # of a thread


class Heads(NamedTuple):
    """The shape of a layer's attention on one device."""

    kv_heads: int
    group: int  # query heads for each
    dim: int
    itemsize: int  # of the queries
    fp8: bool  # whether the cache holds FP8 bytes

    @property
    def padded_dim(self) -> int:
        return max(16, next_power_of_2(self.dim))

    @property
    def bytes(self) -> int:
        return self.padded_dim * self.itemsize


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def decode_tiles(heads: Heads, tokens: int, gpu: Gpu) -> tuple[Tiles, int]:
    """Returns the tiles for decodes, and how many programs keep a multiprocessor busy.

    One holds four programs of 128 registers a thread, three of 168, or two.
    """
    keys = 64 if heads.bytes <= 256 else 32 if heads.bytes <= 512 else 16  # as many bytes in flight
    tiles = Tiles(max(16, next_power_of_2(heads.group)), keys, 4, 3 if gpu.roomy else 2, True, 255)
    if heads.fp8 and keys == 64 and gpu.roomy and tokens <= 32:
        return tiles._replace(keys=128), 2
    if tokens <= FEW_TOKENS:  # most tasks are a tile or two, which more stages only delay
        return tiles._replace(stages=2), 2
    if heads.bytes > 256:
        return tiles, 2
    if heads.fp8 or heads.bytes < 256:
        return tiles._replace(max_registers=128), 4 if heads.fp8 else 3
    # With room for three, the GPU spreads an even batch unevenly. Three win where they take a batch
    # in one wave, and in large steps, whose tasks may be short.
    if gpu.roomy and gpu.compute_capability >= 90 and (tokens <= 32 or 64 < tokens <= 192):
        return tiles._replace(stages=4), 2
    return tiles._replace(max_registers=168), 3


def prefill_tiles(heads: Heads, tokens: int, gpu: Gpu) -> Tiles:
    """Returns the tiles for chunks. A multiprocessor holds eight warps of them."""
    stages = 3 if gpu.roomy else 2
    if heads.bytes == 256 and tokens <= 256 and gpu.compute_capability == 90 and not heads.fp8:
        tiles = Tiles(64, 64, 4, 3, ahead=True)  # few of these steps' tasks would fill more rows
    elif heads.bytes <= 256:
        tiles = Tiles(128 if gpu.roomy else 64, 64, 4, stages)
    elif heads.bytes > 512:
        tiles = Tiles(16, 16, 4, stages)
    elif heads.itemsize == 2 and gpu.compute_capability == 90:
        # Hopper's fast products need 64 rows for each four warps, whose sums then take half of
        # their registers. Eight warps share the keys, unless that leaves most of the GPU idle.
        programs = heads.kv_heads * tokens * heads.group // 128
        tiles = Tiles(128, 64, 8, 3) if 2 * programs > gpu.multiprocessors else Tiles(64, 32, 4, 3)
    else:
        tiles = Tiles(32, 32, 4, stages)
    return tiles._replace(rows=max(tiles.rows, next_power_of_2(heads.group)))


def invariant_tiles(heads: Heads, gpu: Gpu) -> Tiles:
    """Returns the tiles that every token takes under batch invariance."""
    tiles = prefill_tiles(heads, 0, gpu)
    return tiles._replace(rows=max(min(tiles.rows, 64), next_power_of_2(heads.group)))


def dense_tiles(head_bytes: int, gpu: Gpu) -> Tiles:
    if head_bytes > 256:
        return Tiles(32, 16, 4, 2)
    rows = 128 if gpu.compute_capability == 90 and head_bytes <= 192 else 64
    return Tiles(rows, 64, 4, 3 if gpu.roomy else 2)
