"""The prefix cache goes on in host memory. test_random_traffic.py has the combinations."""

from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue

import pytest

from jaxllm.engine.loop import run_engine
from jaxllm.engine.messages import Died, Outputs, Reply, Stop, Submit, UpdateWeights
from jaxllm.types.errors import EngineError
from jaxllm.types.requests import EngineRequest, SamplerSettings
from jaxllm.types.token_ids import TokenIds
from jaxllm.types.window import AttentionWindow
from tests.engine.simulator import (
    PAGE_BYTES,
    STATE_BYTES,
    Answer,
    Rig,
    SimulatedExecutor,
    adapter,
    solo,
)

IDS = count()
PROMPT = list(range(33))  # 8 pages and a token


def request(prompt=PROMPT, max_tokens=2, **fields):
    ids = TokenIds.of(prompt)
    return EngineRequest(id=next(IDS), prompt_token_ids=ids, max_tokens=max_tokens, **fields)


def flush(rig):
    """Fill the devices' cache with other prompts."""
    for token in range(40, 44):
        rig.finish(request([token] * 49))


def evicted(**options):
    """Return a rig that has PROMPT only in host memory."""
    rig = Rig(**{"num_pages": 20, "host_pages": 200} | options)
    rig.finish(request())
    flush(rig)
    return rig


def hit(rig, asked):
    """Run a request, and return its cached tokens, and those of them that were loaded."""
    rig.finish(asked)
    assert rig.answer(asked) == solo(asked, rig.executor.capacity.windows)
    first = rig.outputs[asked.id][0]
    return first.num_cached_tokens, first.num_loaded_tokens


def loaded_bytes(rig):
    return rig.scheduler.stats().offload.loads.num_bytes


def test_an_evicted_prompt_is_loaded_once_and_then_found_on_the_devices():
    rig = evicted()
    assert [hit(rig, request()), hit(rig, request())] == [(32, 32), (32, 0)]
    assert loaded_bytes(rig) == 8 * PAGE_BYTES


def test_nothing_is_copied_while_the_devices_have_room():
    rig = Rig(num_pages=200, host_pages=200)
    flush(rig)
    assert rig.scheduler.stats().offload.stores.num_bytes == 0


def test_a_page_that_host_memory_still_has_is_not_stored_again():
    rig = evicted()
    hit(rig, request())
    flush(rig)
    stored = rig.scheduler.stats().offload.stores
    hit(rig, request())
    flush(rig)
    assert rig.scheduler.stats().offload.stores == stored


def test_a_hit_takes_its_start_from_the_devices_and_the_rest_from_host_memory():
    rig = Rig(num_pages=20, host_pages=200)
    rig.finish(request())
    rig.finish(request([40] * 59))  # evicts the last 3 pages
    assert hit(rig, request()) == (32, 12)


def test_full_host_memory_drops_the_end_of_the_oldest_prompt():
    rig = Rig(num_pages=9, host_pages=13)
    for prompt in (PROMPT, [40] * 33, [41] * 33):
        rig.finish(request(prompt))
    assert hit(rig, request()) == (20, 20)


@pytest.mark.parametrize("apart", [{"cache_scope": b"salt"}, {"adapter": adapter("a")}])
def test_a_scope_or_an_adapter_finds_only_its_own_entries(apart):
    rig = evicted(max_loras=1)
    assert hit(rig, request(**apart)) == (0, 0)
    flush(rig)
    assert hit(rig, request(**apart)) == (32, 32)


def test_a_reset_empties_host_memory_too():
    rig = evicted()
    assert rig.scheduler.reset_prefix_cache()
    assert rig.scheduler.stats().offload.cached_bytes == 0
    assert hit(rig, request()) == (0, 0)


def test_a_load_that_a_reset_overtakes_is_not_cached():
    rig, asked = evicted(), request()
    rig.add(asked)
    rig.step()
    assert rig.executor.copies and rig.scheduler.reset_prefix_cache()
    rig.finish()
    assert rig.num_cached(asked) == 0


def test_others_decode_and_start_while_a_load_is_under_way():
    rig = evicted(num_pages=30)
    running, returning, later = request([45], 12), request(), request([46], 3)
    rig.add(running)
    rig.step()
    rig.copy_goes_on = lambda: False
    rig.add(returning, later)
    for _ in range(20):
        rig.step()
    assert [rig.answer(each) for each in (running, later)] == [solo(running), solo(later)]
    assert not rig.outputs[returning.id]
    rig.copy_goes_on = lambda: True
    rig.finish()
    assert rig.answer(returning) == solo(returning) and rig.num_cached(returning) == 32


def test_a_later_request_leaves_a_loading_one_its_pages():
    rig = evicted()
    rig.copy_goes_on = lambda: False
    later = request([46] * 20)
    rig.add(request(PROMPT + [1] * 30), later)
    for _ in range(5):
        rig.step()
    assert rig.scheduler.stats().num_waiting == 2


def test_the_samples_of_a_prompt_share_one_load():
    rig = evicted()
    samples = [request(sampler=SamplerSettings(sample_index=index)) for index in range(4)]
    rig.finish(*samples)
    assert [rig.num_cached(each) for each in samples] == [32] * 4
    assert loaded_bytes(rig) == 8 * PAGE_BYTES


def test_a_preempted_sequence_comes_back_from_host_memory():
    def computed(**options):
        rig, both = Rig(num_pages=20, **options), [request([n] * 30, 45) for n in (1, 2)]
        rig.finish(*both)
        assert rig.scheduler.stats().num_preemptions == 1
        assert list(map(rig.answer, both)) == list(map(solo, both))
        return rig.scheduler.stats().num_computed_tokens - 2 * (30 + 44)

    assert computed(host_pages=100) <= 4 and computed() > 30


def test_a_local_group_loads_only_the_pages_in_its_window():
    rig = evicted(windows=(None, AttentionWindow(8)))
    before = loaded_bytes(rig)
    assert hit(rig, request()) == (32, 32)
    assert loaded_bytes(rig) - before == (8 + 2) * PAGE_BYTES


def test_a_snapshot_of_recurrent_state_is_loaded_with_the_pages():
    rig = evicted(max_num_seqs=2, state_rows=3, host_states=20)
    assert hit(rig, request()) == (32, 32)
    assert loaded_bytes(rig) == 8 * PAGE_BYTES + STATE_BYTES


def test_the_snapshots_that_an_answer_is_about_to_replace_are_not_stored():
    rig = Rig(max_num_seqs=2, state_rows=3, host_pages=1, host_states=99)
    rig.finish(request([1], 60), request([2], 60))
    assert rig.scheduler.stats().offload.stores.num_bytes <= 2 * STATE_BYTES


def test_pages_that_make_way_for_the_packed_weights_are_stored(monkeypatch):
    monkeypatch.setattr("jaxllm.engine.tail.CALM_STEPS", 8)
    rig = Rig(num_pages=20, tail_pages=14, host_pages=200)
    rig.finish(request())
    assert rig.executor.copy_is_gone
    rig.finish(request([40], 12))
    rig.finish(request([41]))
    assert not rig.executor.copy_is_gone
    cached, loaded = hit(rig, request())
    assert cached == 32 and loaded > 0


def serve(executor, first, on_event):
    commands = SimpleQueue()
    commands.put(first)
    run_engine(executor, commands, lambda event: on_event(event, commands.put), prefix_caching=True)


def test_an_update_waits_for_the_copies_and_no_old_page_is_loaded_after_it():
    executor = SimulatedExecutor(num_pages=10, host_pages=99)
    old, other, new = request(max_tokens=1), request([40] * 33, 1), request(max_tokens=1)
    outputs, start = {}, executor.start_copy

    def on_event(event, send):
        assert not isinstance(event, Died), event
        if isinstance(event, Reply):
            executor.start_copy = lambda copy: (start(copy), executor.advance_copy(copy))[0]
            return
        [output] = event.outputs
        outputs[output.request_id] = output
        if output.request_id == old.id:
            send(Submit([other]))
        elif output.request_id == other.id:
            assert executor.copies
            send(UpdateWeights(1, {"version": 1}))
            send(Submit([new]))
            for copy in list(executor.copies):  # their ends reach the loop after the update does
                executor.advance_copy(copy)
        else:
            send(Stop())

    serve(executor, Submit([old]), on_event)
    assert Answer.join([outputs[new.id]]) == solo(new, version=1)
    assert outputs[new.id].num_cached_tokens == 0


def test_a_copy_that_fails_ends_the_engine_with_its_message():
    executor, failed, events = SimulatedExecutor(num_pages=10, host_pages=99), Future(), []
    failed.set_exception(EngineError("The bus is gone."))
    executor.start_copy = lambda _: failed
    requests = [request(max_tokens=1), request([40] * 33, 1)]
    serve(executor, Submit(requests), lambda event, _: events.append(event))
    assert isinstance(events[0], Outputs)
    assert events[-1] == Died("The engine has died: The bus is gone.")
