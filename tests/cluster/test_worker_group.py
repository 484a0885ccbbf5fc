"""The watch over workers, with stand-ins for their links."""

import asyncio
import os
import threading
from concurrent.futures import Future

import pytest

from jaxllm import EngineError
from jaxllm.cluster import watch
from jaxllm.cluster.worker import Report
from jaxllm.config.options import EngineOptions
from jaxllm.progress import log, phase_watchers


class Actor:
    """Answers reports, and no call until it is told to."""

    def __init__(self, calls_made, phase=None):
        self.reply, self.reports, self.answered = Future(), 0, Future()
        self.answered.set_result(Report(calls_made, phase, []))

    def report(self):
        self.reports += 1
        return self.answered

    def call(self, *_):
        return self.reply


@pytest.fixture
def group_of(monkeypatch):
    killed, groups = [], []
    monkeypatch.setattr(watch, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(Actor, "end", lambda actor, _: killed.append(actor), raising=False)

    def make(*actors):
        members = [watch.Member(f"host {n}", actor) for n, actor in enumerate(actors)]
        groups.append(watch.WatchedGroup(members, timeout_seconds=0.1))
        groups[-1].flush_logs()
        return groups[-1], killed

    yield make
    for each in groups:
        each.close()


def test_a_step_that_hangs_blames_the_host_that_is_behind(group_of):
    workers, killed = group_of(*(actors := [Actor(7), Actor(6), Actor(7)]))
    with pytest.raises(EngineError, match=r"hung for 0\.1 s on host 1\. "):
        workers.results(workers.send("dispatch"), is_step=True)
    assert killed == actors


def test_a_device_that_hangs_is_not_blamed_on_a_host_that_has_ended_the_step(group_of):
    workers, _ = group_of(done := Actor(7), Actor(7))
    done.reply.set_result(None)
    with pytest.raises(EngineError, match=r" s on host 1\. "):
        workers.results(workers.send("dispatch"), is_step=True)


def test_compiling_is_no_hang_and_is_announced(group_of):
    from tests.server.harness import wait_for

    heard = []
    phase_watchers.append(watcher := lambda *news: heard.append(news))
    workers, killed = group_of(idle := Actor(7), busy := Actor(6, "Compiling forward_4"))

    def finish_much_later():
        wait_for(lambda: busy.reports > 50)
        idle.reply.set_result("a"), busy.reply.set_result("b")

    threading.Thread(target=finish_much_later).start()
    assert workers.results(workers.send("dispatch"), is_step=True) == ["a", "b"]
    assert not killed
    workers.close()
    phase_watchers.remove(watcher)
    assert heard == [("Compiling forward_4 on host 1", ended) for ended in (False, True)]


def test_a_worker_makes_calls_in_their_order_and_keeps_its_nodes_settings(monkeypatch):
    from jaxllm.cluster import worker

    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "ib0", "HOME": "/ray"})
    monkeypatch.setattr(worker, "phase_watchers", [])
    monkeypatch.setattr(worker.faulthandler, "enable", lambda: None)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    forwarded = {"NCCL_SOCKET_IFNAME": "eth0", "HF_TOKEN": "t"}
    actor = worker.Worker(forwarded, {"HOME": "/user"}, log.level)
    assert os.environ == {"NCCL_SOCKET_IFNAME": "ib0", "HF_TOKEN": "t", "HOME": "/user"}
    actor._host = made = []

    async def shuffled():
        await asyncio.gather(*(actor.call(number, "append", number) for number in (2, 0, 3, 1)))

    asyncio.run(shuffled())
    assert made == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("free", "size", "stages", "taken"),
    [
        ([8, 8, 8], 8, 2, [8, 8]),
        ([2, 8], 4, 1, [4]),
        ([6, 6], 4, 2, [4, 4]),  # no stage on two hosts
        ([0, 8, 8], 16, 1, [8, 8]),
        ([3, 5], 4, 2, [5, 3]),
        ([8, 7], 8, 2, None),
    ],
)
def test_gpus_are_taken_from_the_fewest_hosts(free, size, stages, taken):
    from jaxllm.cluster.placement import choose_gpu_counts

    options = EngineOptions(tensor_parallel_size=size, pipeline_parallel_size=stages)
    assert choose_gpu_counts(free, options) == taken
