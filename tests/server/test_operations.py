"""Health, metrics, the log and the ways in which a server ends, on both protocols."""

import logging
import re
import signal
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

from jaxllm.frontend import Prompt
from jaxllm.progress import log
from jaxllm.server import service
from jaxllm.server.monitoring import status_line
from jaxllm.types.sampling import SamplingParams
from tests.server import reciter
from tests.server.calls import GrpcCall, HttpCall, get, health, metric, samples
from tests.server.harness import PATIENCE, in_process, request, started, wait_for
from tests.server.reciter import CONTEXT, MAX_NUM_SEQS, alphabet, reciting

ENDLESS = CONTEXT - 10
BOTH = (GrpcCall, HttpCall)


@pytest.fixture
def client(reciter_model, monkeypatch):
    monkeypatch.setattr(service, "TICK_SECONDS", 0.02)
    with reciting(reciter_model) as client:
        yield client


@pytest.fixture
def logged():
    lines, handler, level = [], logging.Handler(), log.level
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lines
    log.removeHandler(handler)
    log.setLevel(level)


def open_requests(server):
    """Open requests that are running and queued, streamed and not."""
    running = [call(server, n=MAX_NUM_SEQS // 2, max_tokens=ENDLESS).begun() for call in BOTH]
    queued = [call(server, stream=False, max_tokens=ENDLESS) for call in BOTH]
    wait_for(lambda: metric(server, "vllm:num_requests_waiting") == 2)
    return running + queued


def assert_all_end_with(cause, calls):
    for each in calls:
        status, message = each.outcome()
        assert status == 503 and cause in message


def test_while_loading_health_is_bad_and_requests_are_told_why(call):
    with in_process(None) as server:
        assert not health(server) and get(server, "/metrics").status == 200
        assert_all_end_with("still loading", [call(server)])


def test_a_step_that_raises_ends_open_and_new_requests(client):
    with in_process(client) as server:
        calls = open_requests(server)
        assert health(server)
        client.reciter.script = None
        assert_all_end_with("TypeError", calls)
        assert_all_end_with("TypeError", [call(server) for call in BOTH])
        assert not health(server)
        assert metric(server, "vllm:request_success_total", finished_reason="error") == 6


def test_a_step_that_blocks_ends_requests_after_the_timeout(client):
    with in_process(client, step_timeout=0.5) as server:
        calls = open_requests(server)
        with client.reciter.held():
            assert_all_end_with("--step-timeout", calls)
            assert_all_end_with("stuck", [call(server) for call in BOTH])
            assert not health(server)


def test_an_idle_engine_is_not_stuck(client, monkeypatch):
    heartbeats, astats = threading.Semaphore(0), client.astats
    monkeypatch.setattr(client, "astats", lambda replica: heartbeats.release() or astats(replica))
    with in_process(client, step_timeout=0.5) as server:
        for _ in range(40):
            assert heartbeats.acquire(timeout=10)
        assert health(server)


def test_a_drain_finishes_what_it_can_and_then_says_why_not(client):
    with in_process(client) as server:
        with client.reciter.held():
            short = [call(server, max_tokens=20) for call in BOTH]
            endless = [call(server, max_tokens=ENDLESS) for call in BOTH]
            wait_for(lambda: len(server.service._parts.admissions.open) == 4)
            drain = threading.Thread(target=server.run, args=[server.service.drain(PATIENCE)])
            drain.start()
            wait_for(lambda: server.health() == "NOT_SERVING")
            assert not health(server)
            assert_all_end_with("stopping", [call(server) for call in BOTH])
        assert [each.outcome() for each in short] == [(200, alphabet(20))] * 2
        assert drain.is_alive()
        server.run(server.service.drain(0))
        assert_all_end_with("stopping", endless)
        drain.join()


def test_metrics_count_what_clients_saw(client):
    name = 'a "model"\n\\'
    with in_process(client, served_model_name=[name, "other"]) as server:
        prompt = "p" * 39  # and BOS: two full pages
        assert HttpCall(server, prompt, max_tokens=7).outcome() == (200, "abcdefg")
        assert GrpcCall(server, prompt, max_tokens=ENDLESS, stop=["c"]).outcome() == (200, "ab")
        server.stub.Generate(request("q", n=3, max_tokens=2))
        found = [sample for sample in samples(server) if sample.name.startswith("vllm:")]

    def values(suffix, label=None):
        return {
            sample.labels.get(label): sample.value
            for sample in found
            if sample.name == f"vllm:{suffix}"
        }

    expected = {
        "prompt_tokens_total": 86,
        "generation_tokens_total": 16,
        "prefix_cache_queries_total": 86,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "inter_token_latency_seconds_count": 16 - 5,
        "time_to_first_token_seconds_count": 5,
        "e2e_request_latency_seconds_count": 5,
        "request_time_per_output_token_seconds_count": 5,
        "request_prompt_tokens_sum": 86,
        "request_generation_tokens_sum": 16,
        "request_max_num_generation_tokens_sum": 7 + 3 + 2,
        "request_params_n_sum": 5,
    }
    assert {key: values(key)[None] for key in expected} == expected
    reasons = values("request_success_total", "finished_reason")
    assert reasons == {"stop": 1, "length": 4, "abort": 0, "error": 0}
    lengths = values("request_generation_tokens_bucket", "le")
    assert list(lengths.items())[:4] == [("1.0", 0), ("2.0", 3), ("5.0", 4), ("10.0", 5)]
    assert list(lengths)[-2:] == ["100000.0", "+Inf"]
    for sample in found:
        if sample.name != "vllm:cache_config_info":
            assert (sample.labels["model_name"], sample.labels["engine"]) == (name, "0")


def test_time_in_the_queue_is_told_from_prefill(client):
    with in_process(client) as server:
        ahead = GrpcCall(server, n=MAX_NUM_SEQS, max_tokens=ENDLESS).begun()
        behind = HttpCall(server, "p" * 64 * 20, max_tokens=11)  # 20 steps of prefill
        wait_for(lambda: client.stats().num_waiting)
        before = client.stats().num_steps
        wait_for(lambda: client.stats().num_steps > before + 100)
        ahead.drop()
        behind.outcome()
        queue, prefill, decode, total = (
            metric(server, f"vllm:{name}_seconds_sum")
            for name in (
                *("request_queue_time", "request_prefill_time"),
                *("request_decode_time", "e2e_request_latency"),
            )
        )
    step = client.reciter.step_seconds
    assert queue > 100 * step and prefill > 20 * step and decode > 0
    assert queue + prefill + decode <= total


def test_steps_are_counted_by_their_tokens(client):
    with in_process(client) as server:
        GrpcCall(server, [7] * (64 + 9), max_tokens=3).outcome()  # steps of 64, 9, 1 and 1
        name = "vllm:iteration_tokens_total"
        buckets = [metric(server, f"{name}_bucket", le=f"{most}.0") for most in (1, 8, 16, 32, 64)]
        assert buckets == [2, 2, 3, 3, 4]
        assert (metric(server, f"{name}_count"), metric(server, f"{name}_sum")) == (4, 75)


def test_prompts_are_logged_only_on_request_and_then_quoted(client, call, logged):
    prompt = "private\n\x1b[2J"
    log.setLevel(logging.DEBUG)
    with in_process(client) as server:
        call(server, prompt, max_tokens=1).outcome()
    assert not [line for line in logged if "private" in line]
    with in_process(client, enable_log_requests=True) as server:
        call(server, prompt, max_tokens=1).outcome()
    (line,) = (line for line in logged if "private" in line)
    assert repr(prompt) in line and line.isprintable()


@pytest.mark.parametrize("disabled", [False, True])
def test_the_status_line_falls_silent_when_idle(client, logged, monkeypatch, disabled):
    monkeypatch.setattr(status_line, "INTERVAL_SECONDS", 0)
    ticks = []

    def after_ticks(count):
        ticks.clear()
        wait_for(lambda: len(ticks) > count)
        return [line for line in logged if "tokens/s" in line]

    with in_process(client, disable_log_stats=disabled) as server:
        (watchdog,) = server.service._parts.watchdogs
        monkeypatch.setattr(watchdog, "tick", lambda s, tick=watchdog.tick: ticks.append(tick(s)))
        assert not after_ticks(2)
        stream = GrpcCall(server, n=MAX_NUM_SEQS + 1, max_tokens=ENDLESS).begun()
        if disabled:
            assert not after_ticks(5)
            return
        wait_for(lambda: re.search(r"generation: [1-9].*running: 4, waiting: 1", logged[-1]))
        stream.drop()
        wait_for(lambda: re.search(r"generation: 0\.0 tokens/s, running: 0", logged[-1]))
        assert after_ticks(0) == after_ticks(5)


def test_what_a_reader_missed_comes_merged_and_whole(client):
    params = SamplingParams(n=2, max_tokens=ENDLESS, stop=["xyz"], logprobs=0, prompt_logprobs=0)
    generation, twin = (client.frontend.start(Prompt([7, 8, 9]), params) for _ in range(2))

    async def complete():
        async with server.service.admit() as admitted:
            await admitted.complete([twin])

    async def read_late():
        async with server.service.admit() as admitted:
            answers = admitted.stream([generation])
            while admitted.places:  # the stop string acts though nobody reads
                await server.service.metrics_text()
            return [updates async for updates in answers]

    with in_process(client) as server:
        (updates,) = server.run(read_late())
        server.run(complete())
    result = twin.result()
    assert updates[0][1].prompt_logprobs == result.prompt_logprobs
    for (_, delta), whole in zip(updates, result.outputs, strict=True):
        assert (delta.text, delta.finish_reason, delta.stop_reason) == (alphabet(23), "stop", "xyz")
        assert (delta.token_ids, delta.logprobs) == (whole.token_ids, whole.logprobs)


@contextmanager
def serving(folder, model, *flags):
    with started(folder, "serve", model, "--port=0", *flags, program=reciter.PROGRAM) as server:
        server.ready()
        children = psutil.Process(server.process.pid).children(recursive=True)
        yield server
        server.process.wait(PATIENCE)
        wait_for(lambda: all(map(is_gone, children)))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_compiling_is_no_hang_but_a_hang_ends_the_process(reciter_model, tmp_path):
    with serving(
        tmp_path, reciter_model, f"--step-timeout={reciter.COMPILE_SECONDS / 3}"
    ) as server:
        assert HttpCall(server, "compile", max_tokens=2).outcome() == (200, "ab")
        calls = [call(server, max_tokens=ENDLESS).begun() for call in BOTH]
        assert_all_end_with("stuck", [*calls, HttpCall(server, "block", stream=False)][::-1])
    assert server.process.returncode == 1
    assert "in _obey" in server.log and "stuck" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_a_step_that_raises_ends_every_process(reciter_model, tmp_path):
    with serving(tmp_path, reciter_model) as server:
        assert GrpcCall(server, "spawn", max_tokens=1).outcome() == (200, "a")
        (compiler,) = server.engine().children()
        calls = [call(server, max_tokens=ENDLESS).begun() for call in BOTH]
        assert_all_end_with("the device is lost", [HttpCall(server, "raise"), *calls])
    assert server.process.returncode == 1
    wait_for(lambda: is_gone(compiler))


@pytest.mark.slow
def test_sigterm_drains_even_if_every_process_gets_it(reciter_model, tmp_path):
    with serving(tmp_path, reciter_model, f"--shutdown-timeout={PATIENCE}") as server:
        calls = [call(server, max_tokens=ENDLESS).begun() for call in BOTH]
        engine = server.engine()
        short = [call(server, max_tokens=500).begun() for call in BOTH]
        engine.suspend()
        engine.terminate()
        server.process.terminate()
        server.wait_for_log("Waiting up to")
        assert not health(server)
        engine.resume()
        assert [each.outcome() for each in short] == [(200, alphabet(500))] * 2
        before = metric(server, "vllm:generation_tokens_total")
        wait_for(lambda: metric(server, "vllm:generation_tokens_total") > before + 20)
        server.process.terminate()  # a second signal waits no longer
        assert_all_end_with("stopping", calls)
    assert server.process.returncode == 0 and "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a child that cannot run")
def test_no_child_outlives_a_server_that_is_killed(reciter_model, tmp_path):
    with serving(tmp_path, reciter_model) as server:
        server.engine().suspend()
        server.process.send_signal(signal.SIGKILL)
