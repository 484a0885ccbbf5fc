"""Plans a step's latent attention on the host: which runs take which form, and the tasks of each.

The first runs are absorbed: they attend to the latents, as to one wide KV head. The last ones, if
that is less arithmetic, have their contexts expanded into pages of keys and values for each head.
Plain attention then runs on those, as a batch of their own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pallas_kernels.attention import schedule_format
from pallas_kernels.attention.balance import repeat_indices
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import MAX_WAVES, ScheduleFormat
from pallas_kernels.attention.tiles import FEW_TOKENS, Heads, Tiles, Tiling, next_power_of_2
from pallas_kernels.latent.shape import LatentShape
from pallas_kernels.target import Gpu

MIN_EXPANDED_TOKENS = 512  # in a step. A chunk on a long context gains only from 200 to 400 on.
MAX_EXPANDED_BYTES = 2 << 30  # a context that would need more is absorbed
EXPANDED_PAGE = 128
# The words of an expanded page: whose keys it gets, and a token that has the same adapter.
PAGE_SLOT, PAGE_FIRST, PAGE_END, PAGE_TOKEN = range(4)
PAGE_WORDS = 4
_ALIGNED_WORDS = 64  # XLA may hand a kernel a section where it lies, and Mosaic needs 256 bytes
_WARPS = 8  # a tile's sums fill half of their registers


@dataclass(frozen=True, kw_only=True)
class LatentFormat(ScheduleFormat):
    """The schedule of the absorbed runs, followed by the `sections` of the expanded ones.

    Its `heads` are blocks of query heads, which all read the same latents.
    """

    shape: LatentShape

    @cached_property
    def tiling(self) -> Tiling:
        most = _most_rows(self.heads.itemsize, self.gpu)
        least = max(16, next_power_of_2(self.heads.group))
        narrow, wide = (_tiles(rows, self.heads, self.gpu) for rows in (least, most))
        few = self.invariant or self.tokens <= FEW_TOKENS
        merge = (1, 16) if few else (4, 4)
        if self.invariant:
            return Tiling(None, narrow, *merge, programs_per_sm=1)
        if self.tokens == 1 and least == 16 < most:  # many small programs
            return Tiling(narrow._replace(keys=32, warps=4), None, *merge, programs_per_sm=2)
        # Sparse tokens share no keys, so each is a task of its own.
        has_wide = wide.rows > narrow.rows and self.tokens > 1 and self.shape.top_k is None
        return Tiling(narrow, wide if has_wide else None, *merge, programs_per_sm=1)

    @property
    def zeroes_padding(self) -> bool:
        return False

    @cached_property
    def parts(self) -> int:
        return super().parts if self.shape.top_k is None else MAX_WAVES * self.wave

    @cached_property
    def expanded(self) -> ScheduleFormat | None:
        """The format of plain attention over the expanded pages, if a step is large enough."""
        if self.invariant or self.tokens < MIN_EXPANDED_TOKENS:
            return None
        shape = self.shape
        heads = Heads(shape.heads, 1, shape.expanded_dim, self.heads.itemsize, False)
        return schedule_format(
            *(self.tokens, heads, self.gpu),
            max_sequences=self.tokens // 32,
            max_length=self.max_length,
            page_size=EXPANDED_PAGE,
        )

    @property
    def expanded_pages(self) -> int:
        wanted = -(-(self.max_length + 2 * self.tokens) // EXPANDED_PAGE)
        return min(wanted, MAX_EXPANDED_BYTES // self._page_bytes) if self.expanded else 0

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Where the expanded runs' words lie. A run's slot is its ordinal among those."""
        sizes = self.expanded and {
            "schedule": self.expanded.words,
            "num_pages": 1,
            "pages": PAGE_WORDS * self.expanded_pages,
            "first_pages": self.expanded.max_sequences,
            "slots": self.tokens,
            "positions": self.tokens,
        }
        sections, start = {}, super().words
        for name, size in (sizes or {}).items():
            start += -start % _ALIGNED_WORDS
            sections[name] = slice(start, start := start + size)
        return sections

    @property
    def words(self) -> int:
        return self.sections["positions"].stop if self.expanded else super().words

    @property
    def scratch_bytes(self) -> int:
        if self.expanded is None:
            return super().scratch_bytes
        pages = self.expanded_pages * self._page_bytes
        return super().scratch_bytes + self.expanded.scratch_bytes + pages

    @property
    def _page_bytes(self) -> int:
        return self.shape.heads * 2 * EXPANDED_PAGE * self.shape.expanded_dim * self.heads.itemsize


def latent_format(
    tokens: int,
    shape: LatentShape,
    gpu: Gpu,
    *,
    itemsize: int,
    fp8: bool,
    max_sequences: int,
    max_length: int,
    invariant: bool = False,
) -> LatentFormat:
    """Returns the format for a token bucket. `itemsize` is the queries', and `fp8` the cache's."""
    is_alone = tokens == 1 and shape.heads <= 32 and not invariant
    blocks = -(-shape.heads // (16 if is_alone else _most_rows(itemsize, gpu)))
    heads = Heads(blocks, -(-shape.heads // blocks), shape.rank, itemsize, fp8)
    if shape.top_k is not None:
        max_sequences, max_length = tokens, min(max_length, shape.top_k)
    return LatentFormat(
        tokens, max_sequences, heads, gpu, invariant, max_length=max_length, shape=shape
    )


def _most_rows(itemsize: int, gpu: Gpu) -> int:
    """Only Hopper multiplies queries where they lie in shared memory. Others need registers."""
    return 64 if itemsize == 2 and gpu.compute_capability == 90 else 16


def _tiles(rows: int, heads: Heads, gpu: Gpu) -> Tiles:
    """Returns tiles for latents of 512. They were the quickest on an H100."""
    if heads.itemsize > 2:
        return Tiles(rows, 16, _WARPS, 1)
    has_room = rows <= (16 if heads.fp8 else 32) and gpu.roomy and gpu.compute_capability >= 90
    return Tiles(rows, 64 if has_room else 32, _WARPS, 3)


def plan_latent(form: LatentFormat, runs: Runs) -> np.ndarray:
    """Returns a schedule's words. The first is the number of tokens that are absorbed."""
    count = _count_absorbed(form, runs)
    absorbed, expanded = runs.take(slice(count)), runs.take(slice(count, None))
    if (top_k := form.shape.top_k) is not None:
        absorbed = _by_token(absorbed, top_k)
    words = plan_attention(form, absorbed, Sight())
    if form.expanded:
        _plan_expanded(form, expanded, words)
    return words


def _count_absorbed(form: LatentFormat, runs: Runs) -> int:
    """Counts the first runs, such that expanding all the others saves the most multiplications."""
    if form.expanded is None:
        return len(runs.counts)
    shape, starts, counts = form.shape, runs.starts[::-1], runs.counts[::-1].astype(np.int64)
    pages, pairs = _count_pages(runs)[::-1], counts * (starts + counts // 2)
    # A head's projections multiply each absorbed token, or else each key of its context.
    savings = pairs * (2 * shape.rank + shape.rotary - 2 * shape.expanded_dim)
    savings += (counts - pages * EXPANDED_PAGE) * shape.rank * (shape.key_dim + shape.value_dim)
    # Sparse attention is dense only while there is nothing to choose.
    fits = (pages.cumsum() <= form.expanded_pages) & (starts + counts <= form.max_length)
    most = min(np.append(fits, False).argmin(), form.expanded.max_sequences)
    most = min(most, len(counts) - runs.num_unsettled)
    return len(counts) - int(np.append(0, savings[:most].cumsum()).argmax())


def _count_pages(runs: Runs) -> np.ndarray:
    return -(-(runs.starts + runs.counts) // EXPANDED_PAGE)


def _by_token(runs: Runs, top_k: int) -> Runs:
    """Returns a run for each token, whose keys are the ones that it has chosen."""
    run, ordinal = repeat_indices(runs.counts)
    lasts = np.minimum(runs.latest_starts[run] + ordinal, top_k - 1)
    return Runs(np.arange(len(run)), lasts, np.ones_like(run))


def _plan_expanded(form: LatentFormat, runs: Runs, words: np.ndarray) -> None:
    assert form.expanded is not None
    section = {name: words[where] for name, where in form.sections.items()}
    own = Runs(np.arange(len(runs.counts)), runs.starts, runs.counts)
    section["schedule"][:] = plan_attention(form.expanded, own, Sight())

    counts = _count_pages(runs)
    run, ordinal = repeat_indices(counts)
    section["num_pages"][0], section["first_pages"][own.slots] = len(run), counts.cumsum() - counts
    pages = section["pages"].reshape(-1, PAGE_WORDS)[: len(run)]
    pages[:, PAGE_SLOT], pages[:, PAGE_FIRST] = runs.slots[run], ordinal * EXPANDED_PAGE
    pages[:, PAGE_END] = (runs.starts + runs.counts)[run]
    pages[:, PAGE_TOKEN] = words[0] + (runs.counts.cumsum() - runs.counts)[run]

    run, ordinal = repeat_indices(runs.counts)
    for name, values in (("slots", run), ("positions", runs.starts[run] + ordinal)):
        section[name][: len(run)], section[name][len(run) :] = values, -1
