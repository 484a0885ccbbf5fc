"""The sizes of attention's tiles.

Paged heads of up to 128 were timed on an H100. The others were chosen from the assembler's output:
no inner loop spills registers, and each block fits its GPU's shared memory.
"""

from typing import NamedTuple

from pallas_kernels.target import Gpu

FEW_TOKENS = 4  # in a step, whose contexts are then cut into many parts
_MERGED_VALUES = 8192  # that a program reads at once


class Tiles(NamedTuple):
    rows: int  # tokens times query heads
    keys: int
    warps: int
    stages: int
    ahead: bool = False  # whether pages are looked up a step ahead, which takes more registers


class Tiling(NamedTuple):
    """The tiles of one launch, which all have the same warps."""

    narrow: Tiles | None  # for tasks of few rows, which are bound by reading
    wide: Tiles | None  # for chunks, and for prefixes that many tokens share
    merge_rows: int  # a merge reads so many rows of so many partial results at a time
    merge_parts: int
    programs_per_sm: int = 2
    max_registers: int = 255  # of a thread

    @property
    def tiles(self) -> list[Tiles]:
        return [each for each in (self.narrow, self.wide) if each]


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


def choose_tiling(heads: Heads, tokens: int, gpu: Gpu) -> Tiling:
    """Returns the tiles for steps that are padded to `tokens`."""
    wide = _wide_tiles(heads, tokens, gpu)
    narrow = _narrow_tiles(heads, tokens, wide.warps, gpu)
    has_wide = tokens * heads.group > narrow.rows and wide.rows > narrow.rows
    # A step of few tokens has many parts for each, and a larger one few.
    rows = 1 if tokens <= FEW_TOKENS else 4 if tokens <= 32 else 16
    parts = min(32, max(2, _MERGED_VALUES // (rows * heads.padded_dim)))
    return Tiling(narrow, wide if has_wide else None, rows, parts, 8 // wide.warps)


def invariant_tiling(heads: Heads, gpu: Gpu) -> Tiling:
    """Returns the tiles that every token takes under batch invariance."""
    return choose_tiling(heads, 1, gpu)._replace(narrow=None, wide=_wide_tiles(heads, 1, gpu))


def _narrow_tiles(heads: Heads, tokens: int, warps: int, gpu: Gpu) -> Tiles:
    rows = max(16, next_power_of_2(heads.group))
    keys = 4096 * warps // max(256, heads.bytes)
    if gpu.roomy and heads.bytes <= (256 if heads.fp8 else 128 * (tokens > FEW_TOKENS)):
        return Tiles(rows, 2 * keys, warps, 3, ahead=True)  # as many bytes in flight as for others
    # A few tokens' tasks are a tile or two, which more stages only delay.
    return Tiles(rows, keys, warps, 3 if gpu.roomy and tokens > FEW_TOKENS else 2, ahead=True)


def _wide_tiles(heads: Heads, tokens: int, gpu: Gpu) -> Tiles:
    stages, is_hopper = 3 if gpu.roomy else 2, gpu.compute_capability == 90
    if heads.bytes > 512 and heads.itemsize == 2 and tokens * heads.group > 16:
        # The sums of heads of 512 need the registers of eight warps.
        rows = 64 if is_hopper else 16 if heads.fp8 else 32
        tiles = Tiles(rows, 32 if gpu.roomy else 16, 8, 2)
    elif heads.bytes > 512:
        tiles = Tiles(16, 16, 4, stages)
    elif heads.bytes > 256 and heads.itemsize == 2 and is_hopper:
        # Hopper's fast products need 64 rows for each four warps, whose sums then take half of
        # their registers. Eight warps share the keys, unless that leaves most of the GPU idle.
        programs = heads.kv_heads * tokens * heads.group // 128
        tiles = Tiles(128, 64, 8, 3) if 2 * programs > gpu.multiprocessors else Tiles(64, 32, 4, 3)
    elif heads.bytes > 256:
        tiles = Tiles(32, 32, 4, stages)
    elif gpu.roomy and tokens > (32 if heads.fp8 else 256):  # FP8 is widened for each tile
        tiles = Tiles(128, 64, 4, stages)
    else:
        tiles = Tiles(64, 64, 4, stages, ahead=is_hopper)
    return tiles._replace(rows=max(tiles.rows, next_power_of_2(heads.group)))


def dense_tiles(head_bytes: int, gpu: Gpu) -> Tiles:
    if head_bytes > 256:
        return Tiles(32, 16, 4, 2)
    rows = 128 if gpu.compute_capability == 90 and head_bytes <= 192 else 64
    return Tiles(rows, 64, 4, 3 if gpu.roomy else 2)
