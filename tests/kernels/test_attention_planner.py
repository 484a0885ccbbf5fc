"""A schedule gives each token each key that it sees exactly once, and spreads the work evenly."""

from itertools import chain

import numpy as np
import pytest

from pallas_kernels.attention import schedule as words_of
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import ScheduleFormat
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.target import Gpu

H100 = Gpu(90, 132)
LLAMA_8B, GEMMA_1B = Heads(8, 4, 128, 2, False), Heads(1, 4, 256, 2, False)


def tasks_of(form, words):
    """Return each program's tasks, read from the schedule as the kernel reads them."""
    table = words[words_of.HEADER_WORDS : form.tokens_offset].reshape(form.capacity, -1)
    lists = [[task] for task in table[: form.programs] if task[words_of.NUM_TOKENS]]
    for tasks in lists:
        while successor := tasks[-1][words_of.NEXT]:
            tasks.append(table[successor])
        assert len({task[words_of.KIND] for task in tasks}) == 1
    return lists


def check_schedule(form, words, positions, sight, holds):
    """`holds(slot, token, first, end)` is whether that slot's pages have the token's keys."""
    planned, firsts, group = words[0], sight.first_keys(positions), form.heads.group
    ranges, merged = [[] for _ in range(form.tokens)], np.zeros(form.tokens * group, int)
    of_tokens, used = words[form.tokens_offset : form.copies_offset].reshape(form.tokens, -1), []
    for first, count, slot, begin, end, part, _, kind in chain(*tasks_of(form, words)):
        if kind == words_of.MERGE:
            assert first + count <= len(merged)
            merged[first : first + count] += 1
            continue
        assert not merged.any(), "a merge would wait for a program that starts after it"
        tiles = form.tiling.wide if kind == words_of.WIDE else form.tiling.narrow
        assert count <= form.tokens_in(tiles)
        assert begin % tiles.keys == end % tiles.keys == 0
        for token in range(first, first + count):
            seen = max(begin, firsts[token]), min(end, positions[token] + 1)
            assert seen[0] >= seen[1] or holds(slot, token, *seen)
            ranges[token].append((*seen, part))
    merged = merged.reshape(-1, group)
    for token, own in enumerate(ranges[:planned]):
        seen = sorted((begin, end) for begin, end, _ in own if begin < end)
        assert [begin for begin, _ in seen] == [firsts[token], *(end for _, end in seen[:-1])]
        assert seen[-1][1] == positions[token] + 1
        first_part, parts = of_tokens[token]
        if parts == 1:
            assert [part for *_, part in own] == [words_of.UNSPLIT]
        else:
            assert (merged[token] == 1).all()
            assert sorted(part for *_, part in own) == list(range(parts))
            used += range(first_part, first_part + parts)
    assert len(set(used)) == len(used) and max(used, default=0) < form.parts
    assert form.mosaic or planned == len(positions)
    for token in range(planned, form.tokens):
        assert not ranges[token] and of_tokens[token, words_of.NUM_PARTS] == form.mosaic
        assert form.mosaic or (merged[token] == 1).all()


def random_runs(rng):
    count = int(2 ** rng.uniform(0, 9.5))
    starts = (2 ** rng.uniform(0, rng.uniform(8, 17), count)).astype(int)
    counts = np.where(rng.random(count) < rng.choice([0, 0.05, 1]), rng.integers(2, 12, count), 1)
    if rng.random() < 0.4:
        counts[-1] = 2 ** rng.uniform(1, 11)
    starts += rng.choice([0, 3000])
    common = np.minimum(starts, np.roll(starts, 1)) * rng.choice([0, 0.3, 1, 1], count)
    return Runs(rng.permutation(count), starts, counts, common.astype(int) * rng.integers(2))


@pytest.mark.parametrize("seed", range(60))
def test_each_token_gets_each_of_its_keys_once(seed):
    rng = np.random.default_rng(seed)
    runs = random_runs(rng)
    heads = [LLAMA_8B, GEMMA_1B, Heads(2, 7, 64, 2, True), Heads(32, 1, 128, 4, False)][seed % 4]
    sight = [Sight(), Sight(500), Sight(2048, chunked=True)][seed % 3]
    modes = {"invariant": seed % 7 == 0, "mosaic": seed % 7 == 1 and runs.counts.sum() > 64}
    tokens = int(runs.counts.sum() + rng.integers(9))
    form = ScheduleFormat(tokens, len(runs.slots), heads, H100, **modes)
    run_of = np.arange(len(runs.slots)).repeat(runs.counts)
    starts = runs.starts
    if seed % 5 < 2:  # short runs start later than the host knows
        runs = runs._replace(slack=rng.integers(33, size=len(starts)) * (runs.counts < 12))
        starts = starts + rng.integers(runs.slack + 1)
    positions = np.concatenate(
        [at + np.arange(n) for at, n in zip(starts, runs.counts, strict=True)]
    )

    def holds(slot, token, first, end):
        owner = runs.slots.tolist().index(slot)
        low, high = sorted((owner, run_of[token]))
        is_held = first >= sight.first_keys(runs.starts)[owner]
        return is_held and (low == high or end <= runs.common[low + 1 : high + 1].min())

    check_schedule(form, words := plan_attention(form, runs, sight), positions, sight, holds)
    assert words[0] >= runs.counts[: runs.num_unsettled].sum()  # which Mosaic's kernel must not get


def lengths_of_tasks(heads, starts, counts, common=None):
    """Return the number of keys in each program's tasks."""
    counts = np.broadcast_to(counts, len(starts))
    form = ScheduleFormat(int(counts.sum()), 1024, heads, H100)
    runs = Runs(np.arange(len(starts)), np.array(starts), counts, common)
    words = plan_attention(form, runs, Sight())
    lists = [own for own in tasks_of(form, words) if own[0][words_of.KIND] != words_of.MERGE]
    return [[task[words_of.END_KEY] - task[words_of.FIRST_KEY] for task in own] for own in lists]


@pytest.mark.parametrize("heads", [LLAMA_8B, GEMMA_1B], ids=["8 KV heads", "1 KV head"])
@pytest.mark.parametrize(
    ("starts", "counts"),
    [([64_000] + [1000] * 31, 1), ([64_000], 1), ([64_000], 64), ([120_000], 256)],
    ids=["beside short ones", "alone", "a turn of 64", "a turn of 256"],
)
def test_a_long_context_is_spread_over_every_multiprocessor(heads, starts, counts):
    loads = [*map(sum, lengths_of_tasks(heads, starts, counts))]
    assert max(loads) <= sum(loads) * heads.kv_heads / (0.9 * H100.multiprocessors)


def test_an_even_batch_that_fills_the_gpu_is_not_split():
    assert lengths_of_tasks(LLAMA_8B, [1023] * 32, 1) == [[1024]] * 32


def test_a_shared_prefix_is_read_once_for_each_tile_of_16_tokens():
    lengths = lengths_of_tasks(LLAMA_8B, [8000 + 511] * 64, 1, np.full(64, 8000))
    assert sum(map(sum, lengths)) == 4 * 8000 + 64 * 512


def test_contexts_that_are_too_long_to_widen_are_left_to_the_tasks():
    form = ScheduleFormat(8192, 8, LLAMA_8B._replace(fp8=True), H100, mosaic=True)
    runs = Runs(np.array([5, 2, 7]), np.array([90_000, 80_000, 300]), np.full(3, 2048))
    words = plan_attention(form, runs, Sight())
    copies = words[form.copies_offset : form.origins_offset].reshape(-1, words_of.COPY_WORDS)
    assert words[0] == 2048
    for slot, end in ((2, 82_048), (7, 2348)):
        own = copies[words[form.origins_offset + slot] :][: -(-end // 128)]
        assert own.tolist() == [[slot, first, end] for first in range(0, end, 128)]
