"""Plans a step's attention from the real lengths. It runs on the host."""

from typing import NamedTuple

import numpy as np

from pallas_kernels.attention.balance import Pieces, cut_decodes, cut_prefills, repeat_indices
from pallas_kernels.attention.prefixes import SharedRange, shared_ranges
from pallas_kernels.attention.schedule import (
    ARRIVALS,
    COPY_END,
    COPY_FIRST,
    COPY_SLOT,
    COPY_WORDS,
    END_KEY,
    FIRST_KEY,
    FIRST_PART,
    FIRST_TOKEN,
    IS_SPLIT,
    MAX_PREFIX_LEVELS,
    NEXT,
    NUM_PARTS,
    NUM_TOKENS,
    PART,
    SLOT,
    TASK_WORDS,
    TOKEN_WORDS,
    UNSPLIT,
    WIDENED_PAGE,
    Kernel,
    ScheduleFormat,
)

# The Mosaic kernel splits no context. It leaves those that would keep it this much longer.
_MOSAIC_IMBALANCE = 1.4
_MAX_SHORT_RUN = 8  # tokens, which would leave most rows of that kernel's blocks idle
_LEVEL, _IS_PREFILL = PART, NEXT  # what those words hold until the tasks are final


class Runs(NamedTuple):
    """Each sequence's tokens in a step, in the batch's order. All are int [sequences]."""

    slots: np.ndarray
    starts: np.ndarray  # the position of the first
    counts: np.ndarray
    # How many first keys, all before either's tokens, it has in common with the run before it.
    common: np.ndarray | None = None

    def take(self, some: slice) -> "Runs":
        common = None if self.common is None else self.common[some]
        return Runs(self.slots[some], self.starts[some], self.counts[some], common)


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

    They stay right while single tokens advance within the last kernel's tiles of keys.
    """
    num_tokens, chunks = int(runs.counts.sum()), runs
    if form.mosaic:
        count = _count_before_mosaic(form, runs, sight)
        chunks, runs = runs.take(slice(count, None)), runs.take(slice(count))
    tree = []
    if runs.common is not None and not form.invariant and len(runs.counts):
        keys = max(kernel.tiles.keys for kernel in form.kernels)
        tree = shared_ranges(runs.common // keys * keys, MAX_PREFIX_LEVELS)
    # A deep tree may need more room than there is. Without one, every step fits.
    attempts = (
        _plan(form, runs, sight, tree[:levels], num_tokens) for levels in range(len(tree), -1, -1)
    )
    words = next(words for words in attempts if words is not None)
    if form.widened_pages:
        _plan_copies(form, chunks, sight, words)
    return words


def _count_before_mosaic(form: ScheduleFormat, runs: Runs, sight: Sight) -> int:
    """Counts the first runs, which Triton takes: the short, split or too long to widen."""
    ends, tokens = runs.starts + runs.counts, form.kernels[0].tokens
    is_chunk = runs.counts > _MAX_SHORT_RUN
    longest, middle = ends - sight.first_keys(ends - 1), ends - runs.counts // 2
    work = -(-runs.counts // tokens) * (middle - sight.first_keys(middle)) * is_chunk
    even = work.sum() * form.heads.kv_heads / form.gpu.multiprocessors
    outsized = np.flatnonzero(longest > _MOSAIC_IMBALANCE * even)
    count = max(np.append(is_chunk, True).argmax(), outsized.max(initial=-1) + 1)
    if form.widened_pages:
        _, pages = _widened_pages(runs, sight)
        count = max(count, (pages[::-1].cumsum() > form.widened_pages).sum())
    return int(count)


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
    form: ScheduleFormat, runs: Runs, sight: Sight, tree: list[list[SharedRange]], num_tokens: int
) -> np.ndarray | None:
    """Returns the schedule's words, or None if the tasks or their partial results do not fit."""
    tasks, planned = _whole_tasks(form, runs, sight, tree), int(runs.counts.sum())
    # The Mosaic kernel writes the padding's zeros itself. A task with no keys does so too.
    padding = np.zeros((1, TASK_WORDS), np.int32)
    padding[0, FIRST_TOKEN], padding[0, _IS_PREFILL] = num_tokens, form.invariant
    padding[0, NUM_TOKENS] = 0 if form.mosaic else form.tokens - num_tokens
    if form.invariant:
        tasks, planned = np.concatenate([tasks, _in_tiles(form, padding)[0]]), form.tokens
    is_prefill = tasks[:, _IS_PREFILL] > 0
    prefills, decodes = np.flatnonzero(is_prefill), np.flatnonzero(~is_prefill)
    splits = np.ones(len(tasks), np.int32)
    if form.prefill and len(prefills):
        ranges = _key_tiles(form.prefill, tasks[prefills])
        wide, successors = cut_prefills(form.prefill, *ranges, may_split=not form.invariant)
        splits[prefills] = np.bincount(wide.tasks)
    if form.decode:
        ranges = _key_tiles(form.decode, tasks[decodes])
        narrow = cut_decodes(form.decode, *ranges, form.parts_at_once)
        splits[decodes] = np.bincount(narrow.tasks, minlength=len(decodes))

    words = np.zeros(form.words, np.int32)
    words[0] = runs.counts.sum()
    tokens = words[form.tokens_offset : form.copies_offset].reshape(-1, TOKEN_WORDS)
    is_own = tasks[:, _LEVEL] == len(tree)
    if _number_parts(tasks, splits, tokens[:planned], len(tree) + 1) > form.parts:
        return None
    tasks[:, IS_SPLIT] = tokens[tasks[:, FIRST_TOKEN], FIRST_PART] != UNSPLIT
    padding[:, IS_SPLIT] = True  # with no parts, so that its merge writes zeros

    if form.prefill and len(prefills):
        final = _final_tasks(form.prefill, tasks[prefills], wide)
        final[:, NEXT] = successors
        if not _write(form.prefill, final, words):
            return None
    if form.decode:
        merges = np.concatenate([tasks[is_prefill & is_own & (tasks[:, IS_SPLIT] > 0)], padding])
        final = _final_tasks(form.decode, tasks[decodes], narrow)
        if count := int(merges[:, NUM_TOKENS].sum()):
            merges[:, FIRST_KEY] = merges[:, END_KEY] = 0
            final = np.concatenate([final, _cut_tokens(merges, -(-count // form.decode.wave))[0]])
        following = np.arange(len(final)) + form.decode.programs
        final[:, NEXT] = following * (following < len(final))
        if not _write(form.decode, final, words):
            return None
    return words


def _key_tiles(kernel: Kernel, tasks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each task's first tile of keys, and how many it has."""
    begins = tasks[:, FIRST_KEY] // kernel.tiles.keys
    return begins, -(-tasks[:, END_KEY] // kernel.tiles.keys) - begins


def _final_tasks(kernel: Kernel, tasks: np.ndarray, pieces: Pieces) -> np.ndarray:
    final, keys = tasks[pieces.tasks], kernel.tiles.keys
    final[:, FIRST_KEY] = pieces.begins * keys
    final[:, END_KEY] = (pieces.begins + pieces.lengths) * keys
    final[:, PART] += pieces.ordinals
    return final


def _write(kernel: Kernel, tasks: np.ndarray, words: np.ndarray) -> bool:
    if fits := len(tasks) <= kernel.capacity:
        words[kernel.offset :][: tasks.size] = tasks.ravel()
    return fits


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
                shared.append((firsts[first], count, slot, first_key, end_key, level, 0, 0))

    own = np.zeros((len(firsts), TASK_WORDS), np.int32)
    own[:, FIRST_TOKEN], own[:, NUM_TOKENS], own[:, SLOT] = firsts, runs.counts, runs.slots
    own[:, FIRST_KEY], own[:, END_KEY] = np.maximum(covered, first_keys), runs.starts + runs.counts
    own[:, _LEVEL] = len(tree)
    own[:, _IS_PREFILL] = form.invariant
    if runs.counts.max(initial=0) > form.kernels[-1].tokens:
        own, run, before = _in_tiles(form, own)
        positions = runs.starts[run] + before
        own[:, FIRST_KEY] = np.maximum(own[:, FIRST_KEY], sight.first_keys(positions))
        ends = positions + own[:, NUM_TOKENS] + sight.lookahead
        own[:, END_KEY] = np.minimum(own[:, END_KEY], ends)
    if not shared:
        return own
    return np.concatenate([_in_tiles(form, np.array(shared, np.int32))[0], own])


def _in_tiles(form: ScheduleFormat, tasks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Cuts tasks into tiles of tokens. All tiles of a task go to the same kernel."""
    if form.prefill and form.decode:
        tasks[:, _IS_PREFILL] = tasks[:, NUM_TOKENS] > form.decode.tokens
    return _cut_tokens(tasks, form.kernels[0].tokens)


def _cut_tokens(tasks: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Returns the tasks in tiles, each tile's task, and the tokens before it in that task."""
    index, ordinal = repeat_indices(-(-tasks[:, NUM_TOKENS] // size))
    tiles, before = tasks[index], ordinal * size
    tiles[:, FIRST_TOKEN] += before
    tiles[:, NUM_TOKENS] = np.minimum(tiles[:, NUM_TOKENS] - before, size)
    return tiles, index, before


def _number_parts(tasks: np.ndarray, splits: np.ndarray, tokens: np.ndarray, levels: int) -> int:
    """Fill in the tokens' words and each task's PART. Returns the number of partial results."""
    parts, arrivals = tokens[:, NUM_PARTS], tokens[:, ARRIVALS]
    in_decode = splits * (tasks[:, _IS_PREFILL] == 0)
    for mine in [np.flatnonzero(tasks[:, _LEVEL] == level) for level in range(levels)]:
        firsts = tasks[mine, FIRST_TOKEN]
        tasks[mine, PART] = parts[firsts]
        index, ordinal = repeat_indices(tasks[mine, NUM_TOKENS])
        own, index = firsts[index] + ordinal, mine[index]
        parts[own] += splits[index]
        arrivals[own] += in_decode[index]
    stored = parts * (parts > 1)
    tokens[:, FIRST_PART] = np.where(stored, stored.cumsum() - stored, UNSPLIT)
    return int(stored.sum())
