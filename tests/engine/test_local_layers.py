"""What groups of local layers hold, and when their pages are hits."""

import pytest

from jaxllm.types.step import NO_PAGE, Capacity
from jaxllm.types.window import AttentionWindow
from tests.engine.simulator import POISON, Rig, first_visible, solo
from tests.engine.test_scheduler import chunk_sizes, request

WINDOW, CHUNK = AttentionWindow(8), AttentionWindow(16, chunked=True)


def cached_tokens(rig, prompt):
    probe = request(prompt, 3)
    rig.finish(probe)
    assert rig.answer(probe) == solo(probe, rig.executor.capacity.windows)
    return rig.num_cached(probe)


def held(rig):
    stats = rig.scheduler.stats()
    return stats.num_pages - stats.num_free_pages


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_a_sequence_needs_the_most_pages_that_any_query_sees(chunked, page_size):
    for window in (AttentionWindow(size, chunked) for size in range(1, 40)):
        limits = {"max_num_seqs": 1, "max_num_batched_tokens": 1}
        capacity = Capacity(num_pages=0, page_size=page_size, windows=(None, window), **limits)
        seen = [at // page_size - first_visible(window, at) // page_size + 1 for at in range(640)]
        assert capacity.pages_for(640) == 640 // page_size + max(seen)
        assert capacity.pages_for(1) == 2


@pytest.mark.parametrize(("window", "most"), [(WINDOW, 3), (CHUNK, 4)])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_long_sequence_keeps_only_the_pages_in_its_window(window, most, prefix_caching):
    rig = Rig(windows=(window,), prefix_caching=prefix_caching)
    long, peak = request([1, 2, 3] * 100, 300), 0
    rig.add(long)
    while not rig.scheduler.idle:
        rig.step()
        peak = max(peak, held(rig))
    assert peak == most
    assert rig.answer(long) == solo(long, (window,))


def test_the_longest_request_runs_in_the_smallest_pool_and_a_longer_one_is_refused():
    windows = (None, CHUNK, CHUNK, WINDOW)
    rig = Rig(windows=windows, num_pages=25 + 4 + 4 + 3)
    exact, longer, short = request(range(50), 51), request(range(50), 52), request([3], 20)
    rig.add(exact, longer, short)
    assert "can never fit" in rig.outputs[longer.id][0].error
    rig.finish()
    assert [rig.answer(each) for each in (exact, short)] == [
        solo(exact, windows),
        solo(short, windows),
    ]


def test_a_prompt_is_cut_to_the_free_pages_and_takes_none_from_those_that_decode():
    rig = Rig(windows=(WINDOW,), num_pages=8, max_num_batched_tokens=64)
    rig.finish(request([1] * 3, 30), request([2] * 100), request([3]))
    assert chunk_sizes(rig)[:3] == [[3, 28], [1, 20], [1, 16]]
    assert rig.scheduler.stats().num_preemptions == 0


@pytest.mark.parametrize(
    ("window", "first_row"), [(WINDOW, 8), (CHUNK, 8), (AttentionWindow(20), 5)]
)
def test_a_hit_takes_only_the_pages_that_its_end_can_see(window, first_row):
    rig = Rig(windows=(None, window))
    rig.finish(request([*range(45), *range(25)]))
    assert cached_tokens(rig, [*range(40), 7]) == 40
    (admission,) = rig.executor.plans[-3].admissions
    assert NO_PAGE not in admission.cached_pages[::2]
    assert [page == NO_PAGE for page in admission.cached_pages[1::2]] == [
        row < first_row for row in range(10)
    ]


@pytest.mark.parametrize(
    ("window", "length", "expected"),
    [(WINDOW, 48, 48), (WINDOW, 28, 0), (CHUNK, 44, 44), (CHUNK, 28, 24), (CHUNK, 12, 0)],
)
def test_a_released_page_that_was_overwritten_is_no_hit(window, length, expected):
    rig = Rig(windows=(None, window), num_pages=26, max_num_batched_tokens=4)
    rig.finish(request(range(49)))
    rig.finish(request([9] * 16))  # takes the six pages that were released first
    assert cached_tokens(rig, [*range(length), 7]) == expected


def test_the_start_of_a_chunk_is_no_hit_unless_something_was_cached():
    assert cached_tokens(Rig(windows=(CHUNK,)), range(33)) == 0


def test_a_nan_in_pages_that_other_groups_reuse_harms_nobody():
    windows = (None, WINDOW)
    rig = Rig(windows=windows, num_pages=16)
    bad = request([*range(8), POISON, *range(30)], 5)
    clean = [request([*range(8), seed], 20) for seed in range(4)]
    rig.finish(bad, *clean)
    assert rig.answer(bad).finish_reason == "error"
    assert [rig.answer(each) for each in clean] == [solo(each, windows) for each in clean]
