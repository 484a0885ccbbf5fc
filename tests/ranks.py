"""Runs a split model with a process for each rank, all on one GPU and joined by real NCCL.

NCCL refuses two ranks on one GPU of one host, so each claims to be a host of its own, and they
meet on the loopback interface. On a CPU, Gloo joins them. Pipes stand in for Ray.
"""

import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress

import psutil

from jaxllm.cluster.executor import ClusterExecutor
from jaxllm.cluster.group import load_model

_host = None


def _become(rank, max_logprobs):
    global _host
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    from jaxllm.cluster.host import Host
    from jaxllm.runtime.step import logprobs

    logprobs.MAX_LOGPROBS = max_logprobs  # which `unlimited_logprobs` may have lifted
    _host = Host()
    return os.getpid()


def _call(method, *arguments):
    result = getattr(_host, method)(*arguments)
    return result.result() if isinstance(result, Future) else result


def _devices():
    import jax

    return [(device.platform, device.process_index) for device in jax.devices()]


class Ranks:
    """A `WorkerGroup` of child processes."""

    def __init__(self, count):
        from jaxllm.runtime.step.logprobs import MAX_LOGPROBS

        spawn = multiprocessing.get_context("spawn")
        self.names = [f"rank {rank}" for rank in range(count)]
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in range(count)]
        started = [pool.submit(_become, n, MAX_LOGPROBS) for n, pool in enumerate(self._pools)]
        self._processes = [psutil.Process(pid) for pid in self.results(started)]

    def devices(self):
        """The platform and the process of each device of the mesh."""
        return self._pools[-1].submit(_devices).result()

    def send(self, method, *arguments):
        return self.send_each(method, [arguments] * len(self._pools))

    def send_each(self, method, arguments):
        pairs = zip(self._pools, arguments, strict=True)
        return [pool.submit(_call, method, *own) for pool, own in pairs]

    def results(self, replies, *, is_step=False):
        # The others may be waiting, in a collective, for the one that failed.
        for reply in wait(replies, return_when=FIRST_EXCEPTION).done:
            reply.result()
        return [reply.result() for reply in replies]

    def ask(self, method, *arguments):
        return self.results(self.send(method, *arguments))

    def put_object(self, value):
        return value

    def on_failure(self, callback):
        """A failure shows in the next result."""

    def close(self):
        for process in self._processes:  # `jax.distributed` catches SIGTERM
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)


def start(ranks, config, *, warm_up):
    count = len(ranks.names)
    places = {"ips": ["127.0.0.1"] * count, "device_counts": [1] * count}
    capacity = load_model(ranks, config, **places, warm_up=warm_up)
    ranks.ask("warm")
    return ClusterExecutor(ranks, capacity, ExitStack())
