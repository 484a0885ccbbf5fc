"""The format in which the host tells the attention kernels what to do in a step.

A task is some adjacent tokens and a range of keys. Each program follows a list of tasks for one KV
head. A token that is in several tasks leaves a partial result with each, and the last program to
finish merges them by their log-sum-exp. The format depends only on the token bucket, so the tasks
are data.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention.tiles import (
    FEW_TOKENS,
    Heads,
    Tiles,
    decode_tiles,
    invariant_tiles,
    next_power_of_2,
    prefill_tiles,
)
from pallas_kernels.target import Gpu

# The words of a task. A kernel's program n starts with its task n, unless that has no tokens, and
# goes on to the NEXT, unless that is 0. A task with no keys only merges. Either all of a task's
# tokens are split, and so have partial results, or none is.
FIRST_TOKEN, NUM_TOKENS, SLOT, FIRST_KEY, END_KEY, PART, NEXT, IS_SPLIT = range(8)
TASK_WORDS = 8
# The words of a token: where its partial results start, how many there are, and how many of the
# decode kernel's tasks it is in. With no parts, its merge writes zeros.
FIRST_PART, NUM_PARTS, ARRIVALS = range(3)
TOKEN_WORDS = 3
# The words of a page that is copied out of an FP8 cache for the Mosaic kernel: whose keys it gets.
COPY_SLOT, COPY_FIRST, COPY_END = range(3)
COPY_WORDS = 3
WIDENED_PAGE = 128
MAX_WIDENED_KEYS = 2**17  # of context before a step's tokens; the Triton kernel takes what is more
UNSPLIT = -1  # as a token's first part: its one task writes the result itself
HEADER_WORDS = 4  # the first is the number of tokens before those of the Mosaic kernel

MAX_WAVES = 4  # long chunks' contexts are cut into at most so many tasks for each program
MAX_PREFIX_LEVELS = 3  # such as a system prompt, a conversation, and the samples of its next turn
_PREFILL_WARPS_PER_SM = 8
_MAX_DECODE_GRID = 256  # decodes beyond these follow others in the same program
_MAX_DECODE_ONLY_TILES = 8  # a bucket of so few tiles of tokens does without the prefill kernel
_MERGED_VALUES = 4096  # that a program reads at once


class Kernel(NamedTuple):
    """One launch, and its share of the schedule."""

    tiles: Tiles
    tokens: int  # the most in a task
    wave: int  # how many tasks at once keep the GPU busy
    programs: int  # for each KV head
    capacity: int  # in tasks
    offset: int  # in words


@dataclass(frozen=True)
class ScheduleFormat:
    """The layout of the schedule for steps that are padded to `tokens`."""

    tokens: int
    max_sequences: int
    heads: Heads
    gpu: Gpu
    invariant: bool = False  # no context is split or shared, and all tiles have one size
    mosaic: bool = False  # most chunks are left to the Mosaic GPU kernel, which needs no tasks
    max_length: int = MAX_WIDENED_KEYS  # of a sequence

    @cached_property
    def prefill(self) -> Kernel | None:
        """The launch for tasks of many rows. It runs first, and its programs fill the GPU once."""
        heads, gpu = self.heads, self.gpu
        tiles = (
            invariant_tiles(heads, gpu)
            if self.invariant
            else prefill_tiles(heads, self.tokens, gpu)
        )
        narrow, _ = decode_tiles(heads, self.tokens, gpu)
        few, tokens = narrow.rows // heads.group, tiles.rows // heads.group
        if not self.invariant and (self.tokens <= _MAX_DECODE_ONLY_TILES * few or tokens <= few):
            return None
        wave = self._wave(_PREFILL_WARPS_PER_SM // tiles.warps)
        runs = self._runs + 1 if self.invariant else 2 * min(self._runs, self.tokens // few)
        capacity = runs + -(-self.tokens // tokens) + MAX_WAVES * wave
        return Kernel(tiles, tokens, wave, wave, capacity, HEADER_WORDS)

    @cached_property
    def decode(self) -> Kernel | None:
        """The launch for tasks of few rows, which are bound by reading, and for every merge."""
        if self.invariant:
            return None
        (tiles, per_sm), prefill = decode_tiles(self.heads, self.tokens, self.gpu), self.prefill
        tokens, wave = tiles.rows // self.heads.group, self._wave(per_sm)
        longest = -(-self.max_length // tiles.keys)
        splits = min(wave, self.tokens * math.isqrt(longest * self.parts_at_once))
        programs = min(self._runs, _MAX_DECODE_GRID) + splits
        # Beside the runs' own tasks and their pieces: those of prefixes, and those that only merge.
        capacity = 2 * self._runs + splits + wave + 1
        capacity += prefill.capacity if prefill else self.tokens // tokens
        offset = prefill.offset + TASK_WORDS * prefill.capacity if prefill else HEADER_WORDS
        return Kernel(tiles, tokens, wave, programs, capacity, offset)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.prefill, self.decode) if kernel]

    @cached_property
    def parts(self) -> int:
        """How many partial results, each of one token, there is room for."""
        if self.decode is None:
            return 2
        parts = (MAX_PREFIX_LEVELS + 1) * self._runs
        parts += 2 * self.decode.wave * min(self.tokens, self.decode.tokens)
        if self.prefill:
            parts += MAX_WAVES * self.prefill.wave * min(self.tokens, self.prefill.tokens)
        return parts

    @cached_property
    def parts_at_once(self) -> int:
        """How many of a token's partial results a merge reads at a time."""
        width = next_power_of_2(self.heads.group) * self.heads.padded_dim
        return min(8, max(2, _MERGED_VALUES * (1 if self.tokens > FEW_TOKENS else 2) // width))

    @property
    def widened_pages(self) -> int:
        if not (self.mosaic and self.heads.fp8):
            return 0
        return -(-(min(self.max_length, MAX_WIDENED_KEYS) + 2 * self.tokens) // WIDENED_PAGE)

    @property
    def scratch_bytes(self) -> int:
        kv_heads, group, dim, itemsize, _ = self.heads
        widened = (2 * self.widened_pages * WIDENED_PAGE) * kv_heads * dim * itemsize
        return 4 * self.parts * kv_heads * group * (dim + 1) + widened

    @cached_property
    def tokens_offset(self) -> int:
        return self.kernels[-1].offset + TASK_WORDS * self.kernels[-1].capacity

    @property
    def copies_offset(self) -> int:
        return self.tokens_offset + TOKEN_WORDS * self.tokens

    @property
    def origins_offset(self) -> int:
        """The offset of a word for each slot: the widened page in which its key 0 would lie."""
        return self.copies_offset + COPY_WORDS * self.widened_pages

    @property
    def words(self) -> int:
        return self.origins_offset + self.max_sequences * bool(self.widened_pages)

    @property
    def _runs(self) -> int:
        return min(self.tokens, self.max_sequences)

    def _wave(self, programs_per_sm: int) -> int:
        return max(1, programs_per_sm * self.gpu.multiprocessors // self.heads.kv_heads)


def schedule_format(
    tokens: int,
    heads: Heads,
    gpu: Gpu,
    *,
    max_sequences: int,
    max_length: int,
    page_size: int,
    invariant: bool = False,
) -> ScheduleFormat:
    uses_mosaic = gpu.mosaic and not invariant
    if uses_mosaic:
        from pallas_kernels.attention import mosaic

        uses_mosaic = mosaic.takes(tokens, heads, page_size, gpu)
    return ScheduleFormat(tokens, max_sequences, heads, gpu, invariant, uses_mosaic, max_length)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedule:
    words: jax.Array  # int32: those of `plan_attention`, and then counters
    format: ScheduleFormat = field(metadata={"static": True})

    @classmethod
    def of(cls, planned: ArrayLike, form: ScheduleFormat) -> Self:
        """Wraps planned words, and adds counters for merges, which the kernel leaves at zero."""
        return cls(jnp.pad(planned, (0, form.parts // 2 * form.heads.kv_heads)), form)
