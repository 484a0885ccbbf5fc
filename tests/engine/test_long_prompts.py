"""What a long prompt costs the host, however many samples share it. Work is counted, not timed."""

import hashlib
import sys
import tracemalloc

import pytest
from msgspec import msgpack

from jaxllm.engine.messages import Submit
from jaxllm.engine.scheduler import Scheduler
from jaxllm.frontend import Prompt
from jaxllm.types.errors import RequestError
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.step import Capacity, StepResult
from tests.frontend.support import frontend_of

LENGTH, PAGE = 64_000, 16
PROMPT = [index * 7 % 200 + 3 for index in range(LENGTH)]
PROMPT_BYTES = 4 * LENGTH
CAPACITY = Capacity(num_pages=8192, page_size=PAGE, max_num_seqs=64, max_num_batched_tokens=8192)


@pytest.fixture(scope="module")
def frontend(tiny):
    return frontend_of(tiny(max_position_embeddings=65536))


def samples(frontend, n, **settings):
    params = SamplingParams(n=n, max_tokens=2, **settings)
    return frontend.start(Prompt(PROMPT), params).requests


def sent(requests):
    return msgpack.encode(Submit.packed(requests))


def received(message):
    return msgpack.decode(message, type=Submit).unpacked()


def run(scheduler):
    """Returns how many cached pages each step's admissions have."""
    pages = []
    while plan := scheduler.schedule():
        pages.append(sum(len(each.cached_pages) for each in plan.admissions))
        scheduler.update_from_output(StepResult({chunk.slot: 9 for chunk in plan.chunks}, {}, {}))
    assert scheduler.idle and scheduler.stats().num_free_pages == CAPACITY.num_pages
    return pages


def test_samples_send_their_prompt_and_settings_once(frontend):
    bias = dict.fromkeys(range(200), 0.5)
    requests = samples(frontend, 128, logit_bias=bias, prompt_logprobs=1)
    assert len(sent(requests)) < 1.05 * PROMPT_BYTES
    for some in (requests, requests[5:9], [*requests[:2], *samples(frontend, 4, seed=1)[2:]]):
        assert received(sent(some)) == some


def test_samples_hold_their_prompt_once(frontend):
    message, scheduler = sent(samples(frontend, 64)), Scheduler(CAPACITY, prefix_caching=True)
    tracemalloc.start()
    try:
        for request in received(message):
            scheduler.add(request)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * PROMPT_BYTES


def test_samples_hash_their_prompt_once_even_if_they_come_apart(frontend):
    requests, scheduler = samples(frontend, 8), Scheduler(CAPACITY, prefix_caching=True)
    for request in (*received(sent(requests[:4])), *received(sent(requests[4:]))):
        scheduler.add(request)
    digests, kind = [], type(hashlib.sha256())

    def count(frame, event, function):
        if event == "c_call" and isinstance(function.__self__, kind):
            digests.append(function.__name__ == "digest")

    sys.setprofile(count)
    try:
        run(scheduler)
    finally:
        sys.setprofile(None)
    assert LENGTH // PAGE <= sum(digests) <= LENGTH // PAGE + 16


def test_hits_on_a_long_prompt_are_admitted_over_several_steps(frontend):
    scheduler = Scheduler(CAPACITY, prefix_caching=True)
    for request in samples(frontend, 40):
        scheduler.add(request)
    pages = run(scheduler)
    assert sum(pages) == 39 * (LENGTH // PAGE - 1)
    assert max(pages) <= 5 * LENGTH // PAGE


@pytest.mark.parametrize("is_alone", [True, False])
def test_chunks_shrink_deep_in_a_prompt_only_while_another_sequence_waits(frontend, is_alone):
    scheduler, sizes = Scheduler(CAPACITY, prefix_caching=True), []
    if not is_alone:
        scheduler.add(frontend.start(Prompt([5]), SamplingParams(max_tokens=99)).requests[0])
    scheduler.add(samples(frontend, 1)[0])
    while plan := scheduler.schedule():
        sizes.append(sum(len(chunk.token_ids) for chunk in plan.chunks))
        scheduler.update_from_output(StepResult({chunk.slot: 9 for chunk in plan.chunks}, {}, {}))
    assert sizes[:7] == ([8192] * 7 if is_alone else [8192] * 5 + [4096] * 2)


@pytest.mark.parametrize("wrong", [True, False, -1, 259, 2**32 + 5, 2**70, 5.5, "5", None, [5]])
def test_one_wrong_id_in_a_long_prompt_is_named(frontend, wrong):
    with pytest.raises(RequestError, match="Each token id in prompt_token_ids"):
        frontend.start(Prompt([*PROMPT[:999], wrong, 0, 1]), SamplingParams())
