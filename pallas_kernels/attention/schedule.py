"""The format in which the host tells the attention kernel what to do in a step.

A task is some adjacent tokens and a range of keys. Each program takes a task for one KV head, and
the GPU starts the programs in order as it has room. A token that is in several tasks leaves a
partial result with each. The last programs wait for those, and merge them by their log-sum-exp. The
format depends only on the token bucket, so the tasks are data.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention.tiles import Heads, Tiles, Tiling, choose_tiling, invariant_tiling
from pallas_kernels.target import Gpu

# The words of a task. Program n starts with task n, unless that has no tokens, and goes on to the
# NEXT, unless that is 0. PART says which of each of its tokens' partial results it makes.
FIRST_TOKEN, NUM_TOKENS, SLOT, FIRST_KEY, END_KEY, PART, NEXT, KIND = range(8)
TASK_WORDS = 8
# A task's kind is the tiles that it takes. A merge counts rows, each one query head of one token.
NARROW, WIDE, MERGE = range(3)
UNSPLIT = -1  # as a task's part: it is its tokens' only task, and writes their results itself
# The words of a token: where its partial results start, and how many tasks it is in. A merge skips
# a token with one task, and writes zeros for one with none.
FIRST_PART, NUM_PARTS = range(2)
TOKEN_WORDS = 2
# The words of a page that is copied out of an FP8 cache for the Mosaic kernel: whose keys it gets.
COPY_SLOT, COPY_FIRST, COPY_END = range(3)
COPY_WORDS = 3
WIDENED_PAGE = 128
MAX_WIDENED_KEYS = 2**17  # of context before a step's tokens; the Triton kernel takes what is more
HEADER_WORDS = 8  # the first is the number of tokens before those of the Mosaic kernel

MAX_WAVES = 4  # long chunks' contexts are cut into at most so many tasks for each program
MAX_PREFIX_LEVELS = 3  # such as a system prompt, a conversation, and the samples of its next turn
_MAX_UNSPLIT_PROGRAMS = 256  # more tasks follow others in the same program, as idle ones cost time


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
    def tiling(self) -> Tiling:
        if self.invariant:
            return invariant_tiling(self.heads, self.gpu)
        return choose_tiling(self.heads, self.tokens, self.gpu)

    @property
    def zeroes_padding(self) -> bool:
        """Whether merges write zeros for tokens with no task. The Mosaic kernel writes its own."""
        return not self.mosaic

    def tokens_in(self, tiles: Tiles) -> int:
        return tiles.rows // self.heads.group

    @cached_property
    def wave(self) -> int:
        """How many tasks at once keep the GPU busy."""
        return max(1, self.tiling.programs_per_sm * self.gpu.multiprocessors // self.heads.kv_heads)

    @cached_property
    def merge_programs(self) -> int:
        """How many programs are kept for merges. They also get any that the others leave."""
        return min(-(-self.tokens * self.heads.group // self.tiling.merge_rows), -(-self.wave // 2))

    @cached_property
    def programs(self) -> int:
        """The size of the grid, for each KV head."""
        longest = -(-self.max_length // self.tiling.tiles[0].keys)
        splits = min(self.wave, self.tokens * math.isqrt(longest * self.tiling.merge_parts))
        unsplit = min(self.tokens, self._runs + self._full_tiles, _MAX_UNSPLIT_PROGRAMS)
        return unsplit + splits * (not self.invariant) + self.merge_programs

    @cached_property
    def capacity(self) -> int:
        """How many tasks there is room for: two for each run, and one for its prefixes."""
        return 3 * self._runs + self._full_tiles + MAX_WAVES * self.wave + self.programs

    @cached_property
    def parts(self) -> int:
        """How many partial results, each of one token, there is room for."""
        if self.invariant:
            return 2
        waves = MAX_WAVES if self.tiling.wide else 2
        tokens = min(self.tokens, self.tokens_in(self.tiling.tiles[-1]))
        return (MAX_PREFIX_LEVELS + 1) * self._runs + waves * self.wave * tokens

    @property
    def widened_pages(self) -> int:
        if not (self.mosaic and self.heads.fp8):
            return 0
        return -(-(min(self.max_length, MAX_WIDENED_KEYS) + 2 * self.tokens) // WIDENED_PAGE)

    @property
    def scratch_bytes(self) -> int:
        kv_heads, group, dim, itemsize, _ = self.heads
        widened = (2 * self.widened_pages * WIDENED_PAGE) * kv_heads * dim * itemsize
        return 4 * (self.parts * kv_heads * group * (dim + 1) + self.counters) + widened

    @property
    def counters(self) -> int:
        """One for each row of the result: how many of its partial results are ready."""
        return self.tokens * self.heads.kv_heads * self.heads.group

    @cached_property
    def tokens_offset(self) -> int:
        return HEADER_WORDS + TASK_WORDS * self.capacity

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

    @property
    def _full_tiles(self) -> int:
        return -(-self.tokens // self.tokens_in(self.tiling.tiles[-1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedule:
    words: jax.Array  # int32: those of `plan_attention`, and then counters
    format: ScheduleFormat = field(metadata={"static": True})

    @classmethod
    def of(cls, planned: ArrayLike, form: ScheduleFormat) -> Self:
        """Wraps planned words, and adds counters for merges, which the kernel leaves at zero."""
        return cls(jnp.pad(planned, (0, form.counters)), form)
