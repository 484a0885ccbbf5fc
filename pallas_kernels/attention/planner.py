"""Plans a step's attention from the real lengths. It runs on the host."""

from typing import NamedTuple

import numpy as np

from pallas_kernels.attention.balance import cut_tasks, repeat_indices
from pallas_kernels.attention.prefixes import SharedRange, shared_ranges
from pallas_kernels.attention.schedule import (
    COPY_END,
    COPY_FIRST,
    COPY_SLOT,
    COPY_WORDS,
    END_KEY,
    FIRST_KEY,
    FIRST_PART,
    FIRST_TOKEN,
    HEADER_WORDS,
    KIND,
    MAX_PREFIX_LEVELS,
    MERGE,
    NARROW,
    NEXT,
    NUM_PARTS,
    NUM_TOKENS,
    PART,
    SLOT,
    TASK_WORDS,
    TOKEN_WORDS,
    UNSPLIT,
    WIDE,
    WIDENED_PAGE,
    ScheduleFormat,
)

# The Mosaic kernel splits no context. It leaves those that would keep it this much longer.
_MOSAIC_IMBALANCE = 1.4
_MAX_SHORT_RUN = 8  # tokens, which would leave most rows of that kernel's blocks idle
_MAX_NARROW_TILES = 2  # so few take less time than a wide one
_LEVEL = NEXT  # what that word holds until the tasks are final


class Runs(NamedTuple):
    """Each sequence's tokens in a step, in the batch's order. All are int [sequences]."""

    slots: np.ndarray
    starts: np.ndarray  # the position of the first
    counts: np.ndarray
    # How many first keys, all before either's tokens, it has in common with the run before it.
    common: np.ndarray | None = None
    slack: np.ndarray | None = None  # it may start so much later. Only the device knows.

    def take(self, some: slice) -> "Runs":
        return Runs._make(None if each is None else each[some] for each in self)

    @property
    def latest_starts(self) -> np.ndarray:
        return self.starts if self.slack is None else self.starts + self.slack

    @property
    def num_unsettled(self) -> int:
        """How many first runs it takes to include all that have slack."""
        return 0 if self.slack is None else int(np.flatnonzero(self.slack).max(initial=-1)) + 1


class Sight(NamedTuple):
    """Which keys a token may see, as `paged_attention` is told."""

    window: int | None = None
    chunked: bool = False
    lookahead: int = 0  # the most by which a horizon passes its token

    def first_keys(self, positions: np.ndarray) -> np.ndarray:
        if self.window is None:
            return np.zeros_like(positions)
        if self.chunked:
            return positions - positions % self.window
        return np.maximum(positions - self.window + 1, 0)


def plan_attention(form: ScheduleFormat, runs: Runs, sight: Sight) -> np.ndarray:
    """Returns a schedule's words.

    They stay right while single tokens advance within the first tiles' keys.
    """
    chunks = runs
    if form.mosaic:
        count = _count_before_mosaic(form, runs, sight)
        chunks, runs = runs.take(slice(count, None)), runs.take(slice(count))
    tree = []
    if runs.common is not None and not form.invariant and len(runs.counts):
        keys = max(tiles.keys for tiles in form.tiling.tiles)
        tree = shared_ranges(runs.common // keys * keys, MAX_PREFIX_LEVELS)
    # A deep tree may need more room than there is. Without one, every step fits.
    attempts = (_plan(form, runs, sight, tree[:levels]) for levels in range(len(tree), -1, -1))
    words = next(words for words in attempts if words is not None)
    if form.widened_pages:
        _plan_copies(form, chunks, sight, words)
    return words


def _count_before_mosaic(form: ScheduleFormat, runs: Runs, sight: Sight) -> int:
    """Counts the first runs, which Triton takes: the short, split or too long to widen."""
    ends, tokens = runs.starts + runs.counts, form.tokens_in(form.tiling.tiles[-1])
    is_chunk = runs.counts > _MAX_SHORT_RUN
    longest, middle = ends - sight.first_keys(ends - 1), ends - runs.counts // 2
    work = -(-runs.counts // tokens) * (middle - sight.first_keys(middle)) * is_chunk
    even = work.sum() * form.heads.kv_heads / form.gpu.multiprocessors
    outsized = np.flatnonzero(longest > _MOSAIC_IMBALANCE * even)
    count = max(np.append(is_chunk, True).argmax(), outsized.max(initial=-1) + 1)
    if form.widened_pages:
        _, pages = _widened_pages(runs, sight)
        count = max(count, (pages[::-1].cumsum() > form.widened_pages).sum())
    return max(int(count), runs.num_unsettled)


def _widened_pages(runs: Runs, sight: Sight) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first page of WIDENED_PAGE keys that each run sees, and how many it sees."""
    firsts = sight.first_keys(runs.starts) // WIDENED_PAGE
    return firsts, -(-(runs.starts + runs.counts) // WIDENED_PAGE) - firsts


def _plan_copies(form: ScheduleFormat, runs: Runs, sight: Sight, words: np.ndarray) -> None:
    firsts, counts = _widened_pages(runs, sight)
    run, ordinal = repeat_indices(counts)
    copies = words[form.copies_offset : form.origins_offset].reshape(-1, COPY_WORDS)[: len(run)]
    copies[:, COPY_SLOT], copies[:, COPY_END] = runs.slots[run], (runs.starts + runs.counts)[run]
    copies[:, COPY_FIRST] = (firsts[run] + ordinal) * WIDENED_PAGE
    words[form.origins_offset + runs.slots] = counts.cumsum() - counts - firsts


def _plan(
    form: ScheduleFormat, runs: Runs, sight: Sight, tree: list[list[SharedRange]]
) -> np.ndarray | None:
    """Returns the schedule's words, or None if the tasks or their partial results do not fit."""
    tasks, tiles = _whole_tasks(form, runs, sight, tree), form.tiling.tiles
    is_wide = tasks[:, KIND] == WIDE
    keys = np.where(is_wide, tiles[-1].keys, tiles[0].keys)
    begins = tasks[:, FIRST_KEY] // keys
    lengths = -(-tasks[:, END_KEY] // keys) - begins
    pieces = cut_tasks(form, begins, lengths, tasks[:, NUM_TOKENS], is_wide)

    words = np.zeros(form.words, np.int32)
    words[0] = planned = runs.counts.sum()
    tokens = words[form.tokens_offset : form.copies_offset].reshape(-1, TOKEN_WORDS)
    if not tree and len(pieces.tasks) == len(tasks):
        tokens[:planned, NUM_PARTS] = 1
    elif _number_parts(tasks, np.bincount(pieces.tasks), tokens, len(tree) + 1) > form.parts:
        return None
    if not form.zeroes_padding:
        tokens[planned:, NUM_PARTS] = 1

    tasks, keys = tasks[pieces.tasks], keys[pieces.tasks]
    tasks[:, FIRST_KEY] = pieces.begins * keys
    tasks[:, END_KEY] = (pieces.begins + pieces.lengths) * keys
    is_split = tokens[tasks[:, FIRST_TOKEN], NUM_PARTS] > 1
    tasks[:, PART] = np.where(is_split, tasks[:, PART] + pieces.ordinals, UNSPLIT)

    # Merges wait for the other tasks. So they start last, and are too few to fill the GPU.
    spare = min(form.programs - len(tasks), form.wave - 1)
    merges = _merges(form, tokens, max(form.merge_programs, spare))
    table = _chain(tasks, merges, form.programs - len(merges))
    if len(table) > form.capacity:
        return None
    words[HEADER_WORDS:][: table.size] = table.ravel()
    return words


def _chain(tasks: np.ndarray, merges: np.ndarray, programs: int) -> np.ndarray:
    """Returns the table of tasks. Those beyond `programs` follow an earlier one of their kind."""
    tasks[:, NEXT] = 0
    if len(tasks) <= programs:
        return np.concatenate([tasks, merges])
    narrow, wide = (np.flatnonzero(tasks[:, KIND] == kind) for kind in (NARROW, WIDE))
    for_wide = min(len(wide), programs - min(len(narrow), programs // 2))
    later = np.concatenate([narrow[programs - for_wide :], wide[for_wide:]])
    earlier = np.concatenate([narrow[: for_wide - programs], wide[:-for_wide]])
    tasks[earlier, NEXT] = programs + len(merges) + np.arange(len(later))
    return np.concatenate([np.delete(tasks, later, axis=0), merges, tasks[later]])


def _merges(form: ScheduleFormat, tokens: np.ndarray, most: int) -> np.ndarray:
    """Returns [at most `most`, TASK_WORDS]: merges that cover the split tokens and the padding."""
    group, size = form.heads.group, form.tiling.merge_rows
    rows = (tokens[:, NUM_PARTS] != 1).repeat(group).nonzero()[0]
    if not len(rows):
        return np.zeros((0, TASK_WORDS), np.int32)
    size *= max(1, -(-len(rows) // (size * most)))
    while len(blocks := np.flatnonzero(np.bincount(rows // size))) > most:
        size += form.tiling.merge_rows
    merges = np.zeros((len(blocks), TASK_WORDS), np.int32)
    merges[:, FIRST_TOKEN], merges[:, KIND] = blocks * size, MERGE
    merges[:, NUM_TOKENS] = np.minimum(size, form.tokens * group - blocks * size)
    return merges


def _whole_tasks(
    form: ScheduleFormat, runs: Runs, sight: Sight, tree: list[list[SharedRange]]
) -> np.ndarray:
    """Returns [tasks, TASK_WORDS]: one for each tile of tokens and shared range of keys."""
    firsts, covered = runs.counts.cumsum() - runs.counts, np.zeros_like(runs.starts)
    shared, first_keys = [], sight.first_keys(runs.starts)
    for level, ranges in enumerate(tree):
        for first, end, first_key, end_key in ranges:
            covered[first:end] = end_key
            # Under a window, the others may have given back pages that this one still holds.
            earliest = first + first_keys[first:end].argmin()
            if (first_key := max(first_key, first_keys[earliest])) < end_key:
                count = firsts[end - 1] + runs.counts[end - 1] - firsts[first]
                slot = runs.slots[earliest]
                shared.append((firsts[first], count, slot, first_key, end_key, 0, level, 0))

    own = np.zeros((len(firsts), TASK_WORDS), np.int32)
    own[:, FIRST_TOKEN], own[:, NUM_TOKENS], own[:, SLOT] = firsts, runs.counts, runs.slots
    own[:, FIRST_KEY] = np.maximum(covered, first_keys)
    own[:, END_KEY] = runs.latest_starts + runs.counts
    own[:, _LEVEL] = len(tree)
    own[:, KIND] = NARROW if form.tiling.narrow else WIDE
    if runs.counts.max(initial=0) > form.tokens_in(form.tiling.tiles[0]):
        own, run, before = _in_tiles(form, own)
        if narrow := form.tiling.narrow:
            own[own[:, NUM_TOKENS] <= form.tokens_in(narrow), KIND] = NARROW
        positions = runs.starts[run] + before
        own[:, FIRST_KEY] = np.maximum(own[:, FIRST_KEY], sight.first_keys(positions))
        ends = runs.latest_starts[run] + before + own[:, NUM_TOKENS] + sight.lookahead
        own[:, END_KEY] = np.minimum(own[:, END_KEY], ends)
    if not shared:
        return own
    return np.concatenate([_in_tiles(form, np.array(shared, np.int32))[0], own])


def _in_tiles(form: ScheduleFormat, tasks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the tasks in tiles, each tile's task, and the tokens before it in that task.

    All tiles of a task are of one kind, so that all its tokens get as many partial results.
    """
    few, many = (form.tokens_in(form.tiling.tiles[index]) for index in (0, -1))
    if form.tiling.narrow and form.tiling.wide:
        most = few * min(_MAX_NARROW_TILES, many // few // 4 or 1)
        tasks[:, KIND] = np.where(tasks[:, NUM_TOKENS] > most, WIDE, NARROW)
    sizes = np.where(tasks[:, KIND] == WIDE, many, few)
    index, ordinal = repeat_indices(-(-tasks[:, NUM_TOKENS] // sizes))
    tiles, before = tasks[index], ordinal * sizes[index]
    tiles[:, FIRST_TOKEN] += before
    tiles[:, NUM_TOKENS] = np.minimum(tiles[:, NUM_TOKENS] - before, sizes[index])
    return tiles, index, before


def _number_parts(tasks: np.ndarray, splits: np.ndarray, tokens: np.ndarray, levels: int) -> int:
    """Fill in the tokens' words and each task's PART. Returns the number of partial results."""
    parts = tokens[:, NUM_PARTS]
    for mine in [np.flatnonzero(tasks[:, _LEVEL] == level) for level in range(levels)]:
        firsts = tasks[mine, FIRST_TOKEN]
        tasks[mine, PART] = parts[firsts]
        index, ordinal = repeat_indices(tasks[mine, NUM_TOKENS])
        parts[firsts[index] + ordinal] += splits[mine[index]]
    stored = parts * (parts > 1)
    tokens[:, FIRST_PART] = stored.cumsum() - stored
    return int(stored.sum())
