"""Starts an engine for each replica. If that fails, the caller closes those that have started."""

from collections.abc import Callable
from concurrent.futures import Future, as_completed
from dataclasses import replace
from functools import partial
from itertools import islice

from jaxllm.config.engine import EngineConfig
from jaxllm.interrupts import deferred_signals
from jaxllm.launch.devices import assign_devices
from jaxllm.launch.labels import label_of, labelled
from jaxllm.launch.process import EngineProcess
from jaxllm.launch.replicas import Replicas
from jaxllm.launch.router import Router
from jaxllm.launch.thread import EngineThread, leave_stack_on_crash
from jaxllm.runtime.offload import host_memory
from jaxllm.types.step import Capacity, Executor

type Create = Callable[[EngineConfig], Executor]


def start_threads(config: EngineConfig, create: Create, replicas: Replicas) -> list[Capacity]:
    """Load each replica on the calling thread, where Ctrl-C works, and start its loop."""
    _require_host_memory(config)
    leave_stack_on_crash()
    capacities = []
    for replica in range(config.options.data_parallel_size):
        label = replicas.label(replica)
        with labelled(label):
            executor = create(replace(config, replica=replica))
        capacities.append(executor.capacity)
        thread = EngineThread(
            executor,
            replicas.listener(replica),
            prefix_caching=config.options.enable_prefix_caching,
            label=label,
        )
        replicas.hosts.append(thread)
    return capacities


def start_processes(
    config: EngineConfig, create: Create, replicas: Replicas
) -> list[EngineProcess]:
    """Start a child process for each replica, and return while they load."""
    _require_host_memory(config)
    children = []
    for replica, assigned in enumerate(assign_devices(config)):
        with deferred_signals():  # or the caller might not know of a child to close
            child = EngineProcess(
                partial(create, assigned.config),
                replicas.listener(replica),
                prefix_caching=config.options.enable_prefix_caching,
                label=replicas.label(replica),
                environment=assigned.environment,
            )
            replicas.hosts.append(child)
        children.append(child)
    return children


def _require_host_memory(config: EngineConfig) -> None:
    """Check for all replicas at once, before a download. A worker checks its own part."""
    options = config.options
    if options.offload_bytes and not options.has_workers:
        host_memory.require(options.offload_bytes, options.data_parallel_size)


def wait_for_processes(children: list[EngineProcess], router: Router) -> list[Capacity]:
    """Return the children's capacities once all are ready. Raise as soon as any fails or dies."""
    died: Future[Capacity] = Future()
    router.on_failure(died.set_exception)
    labels = {child.ready: label_of(at, len(children)) for at, child in enumerate(children)}
    for done in islice(as_completed([*labels, died]), len(children)):
        with labelled(labels.get(done, "")):
            done.result()
    return [child.ready.result() for child in children]
