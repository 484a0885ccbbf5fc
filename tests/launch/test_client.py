"""What a client does, whether its engine is on a thread or in a child process."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import psutil
import pytest

from jaxllm.types.errors import ConfigError, EngineError, GenerationError
from tests.engine.simulator import POISON, solo
from tests.launch import fakes
from tests.launch.helpers import (
    ENDLESS,
    PATIENCE_SECONDS,
    assert_idle,
    assert_right,
    astream,
    open_stream,
    run,
    script,
    start,
)


@pytest.fixture(scope="module", params=["in_thread", "in_child_process"])
def where(request):
    return request.param


@pytest.fixture(scope="module")
def launch(where, folder):
    def launch(factory=fakes.working, **arguments):
        return fakes.start(where, folder, create_executor=factory, **arguments)

    return launch


@pytest.fixture(scope="module")
def client(launch):
    with launch() as client:
        yield client


async def consume(client, generation):
    return [delta async for delta in astream(client, generation)]


def test_a_stream_gives_each_generation_its_own_deltas(client):
    generations = [
        start(client, range(40), 5, n=3, seed=2**64 - 1),
        start(client, [4], 9, logprobs=0, prompt_logprobs=0, logit_bias={3: 1}),
    ]
    updates = run(client, *generations)
    for index, generation in enumerate(generations):
        assert_right(generation)
        for output in generation.result().outputs:
            deltas = [delta for at, delta in updates if (at, delta.index) == (index, output.index)]
            assert "".join(delta.text for delta in deltas) == output.text != ""
    assert_idle(client)


def test_a_stream_with_no_requests_ends(client):
    assert run(client) == []


def test_closing_a_stream_aborts_running_and_waiting_requests(client):
    stream = client.stream([start(client, max_tokens=ENDLESS, n=10)])
    next(stream)
    stats = client.stats()
    assert (stats.num_running, stats.num_waiting) == (8, 2)
    stream.close()
    assert_idle(client)


def test_an_interrupt_aborts_and_leaves_the_client_usable(client):
    stream = open_stream(client)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        list(stream)
    stream.close()  # the signal may have come before the stream was resumed
    assert_idle(client)
    generation = start(client)
    run(client, generation)
    assert_right(generation)


def test_an_error_inside_a_stream_aborts_it(client):
    stream = open_stream(client)
    with pytest.raises(KeyboardInterrupt):
        stream.throw(KeyboardInterrupt)
    assert_idle(client)


def test_a_stop_string_aborts_its_sequence_while_the_stream_goes_on(client):
    first = solo(start(client, seed=1).requests[0]).token_ids[0]
    stopped = start(client, max_tokens=ENDLESS, seed=1, stop=f"t{first}.")
    stream = client.stream([stopped, start(client, max_tokens=ENDLESS)])
    next(stream)
    assert stopped.result().outputs[0].token_ids == [first]
    assert client.stats().num_running == 1
    stream.close()


def test_a_failed_generation_is_reported_once_and_alone(client):
    good = start(client, max_tokens=20)
    updates = run(client, start(client, [POISON], n=20), good)
    (error,) = (update for index, update in updates if index == 0)
    assert isinstance(error, GenerationError)
    assert_right(good)
    assert_idle(client)
    with pytest.raises(GenerationError, match="--dtype"):
        asyncio.run(consume(client, start(client, [POISON])))


def test_many_threads_stream_at_once(client):
    generations = [start(client, [token_id] * 20, 12) for token_id in range(24)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda each: (run(client, each), client.stats()), generations))
    for generation in generations:
        assert_right(generation)


def test_many_tasks_cost_one_wake_up_a_step(client):
    generations = [start(client, [token_id], 20) for token_id in range(8)]
    wake_ups = []

    async def main():
        loop = asyncio.get_running_loop()
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *call: wake_ups.append(wake(*call))
        await asyncio.gather(*(consume(client, each) for each in generations))

    steps_before = client.stats().num_steps
    asyncio.run(main())
    assert 20 <= len(wake_ups) <= client.stats().num_steps - steps_before
    for generation in generations:
        assert_right(generation)


def test_cancelling_a_task_aborts_its_request(client):
    async def main():
        task = asyncio.create_task(consume(client, start(client, max_tokens=ENDLESS, n=3)))
        await asyncio.sleep(0)
        stats = client.stats()
        assert stats.num_running + stats.num_waiting == 3
        task.cancel()
        await asyncio.wait([task])
        assert_idle(client)

    asyncio.run(main())


def test_the_prefix_cache_is_reset_unless_requests_run(client):
    def cached_tokens():
        generation = start(client, [9, 8] * 20)
        run(client, generation)
        return generation.num_cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    stream = open_stream(client)
    assert client.reset_prefix_cache() is False
    stream.close()
    assert client.reset_prefix_cache() is True
    assert cached_tokens() == 0


def test_a_step_that_raises_ends_every_stream_and_all_later_calls(launch):
    failures = SimpleQueue()
    dead = pytest.raises(EngineError, match="lower --max-num-batched-tokens")
    with launch() as client:
        client.on_failure(lambda error: 1 / 0)  # harms nobody else
        client.on_failure(failures.put)
        stream = open_stream(client)
        assert client.failure is None
        with dead:
            asyncio.run(consume(client, start(client, [fakes.RAISE])))
        for call in (lambda: list(stream), lambda: run(client, start(client)), client.stats):
            with dead:
                call()
        assert failures.get(timeout=PATIENCE_SECONDS) is client.failure
    client.on_failure(failures.put)
    assert failures.get_nowait() is client.failure
    assert failures.empty()


def test_closing_ends_open_streams_and_is_no_failure(launch):
    client, failures = launch(), []
    client.on_failure(failures.append)
    stream = open_stream(client)
    client.close()
    client.close()
    for call in (lambda: list(stream), client.reset_prefix_cache):
        with pytest.raises(EngineError, match="closed"):
            call()
    assert client.failure is None and not failures


def test_dropping_a_client_leaves_no_thread_process_or_file(launch):
    def resources():
        process = psutil.Process()
        return set(threading.enumerate()), set(process.children()), process.num_fds()

    gc.collect()
    before = resources()
    client = launch()
    run(client, start(client))
    assert resources() != before
    del client
    assert resources() == before


@pytest.mark.slow
def test_the_process_exits_unaided_in_mid_stream(where, folder, tmp_path):
    body = [
        f"client = fakes.start({where!r}, options.model, create_executor=fakes.working)",
        "stream = helpers.open_stream(client)",
        "print('jax' in sys.modules)",
    ]
    process = script(tmp_path / "exits.py", folder, body)
    out, err = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, out) == (0, "False\n"), err
    assert "Traceback" not in err


def test_a_config_error_of_the_executor_reaches_the_caller(launch):
    with pytest.raises(ConfigError, match=r"^No room for 100000 tokens with warm_up=False\.$"):
        launch(fakes.refusing, warm_up=False)
