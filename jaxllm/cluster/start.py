"""Starts a deployment on a Ray cluster. Whatever it has taken is given back if that fails."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace

import ray

from jaxllm import environment
from jaxllm.cluster import consistency
from jaxllm.cluster.connection import connected
from jaxllm.cluster.executor import ClusterExecutor
from jaxllm.cluster.group import load_model
from jaxllm.cluster.placement import Place, reserved
from jaxllm.cluster.ray_group import STARTING_SECONDS, Member, RayWorkerGroup
from jaxllm.cluster.worker import Worker
from jaxllm.config.engine import EngineConfig
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity

TIMEOUT_SECONDS = 20.0
WARM_UP_SECONDS = 600.0  # NCCL waits for ever on a network that it cannot use
_UNCONNECTED = (
    f"The hosts' devices did not reach each other in {WARM_UP_SECONDS:g} s. Set NCCL_SOCKET_IFNAME "
    "to the network that joins them, and NCCL_DEBUG=INFO to see in Ray's logs what NCCL tries."
)
MAX_OPEN_CALLS = 100_000  # they wait on the worker for their turn, so none may be held back
# Given to a worker, unless its own node sets them.
FORWARDED = ("NCCL_", "HF_", "HUGGING_FACE_", "XLA_", "JAX_PLATFORMS", "JAXLLM_CACHE_DIR")


def start_on_ray(config: EngineConfig, *, warm_up: bool | None) -> ClusterExecutor:
    timeout_seconds, folder = _timeout_seconds(), os.path.expanduser(config.options.model)
    if os.path.isdir(folder):  # a worker has another working folder
        config = replace(config, options=replace(config.options, model=str(config.folder)))
    models = [each.options for each in (config, config.draft) if each is not None]
    weights = [m.model for m in models if m.load_format != "dummy" and os.path.isdir(m.model)]
    with ExitStack() as taken:
        with phase("Reserving GPUs with Ray"):
            overrides = taken.enter_context(connected(config))
            places = taken.enter_context(reserved(config.options))
        for place in places:
            log.info("Using %d GPU(s) on %s.", place.gpus, place.name)
        with phase("Checking the hosts"):
            _check_hosts(places, weights)
        forwarded = _forwarded()
        log.info("Forwarding to the hosts: %s.", ", ".join(sorted(forwarded)) or "no variables")
        arguments = (forwarded, overrides, log.getEffectiveLevel())
        workers = RayWorkerGroup(
            [_start_worker(place, arguments) for place in places], timeout_seconds
        )
        taken.callback(workers.close)
        with phase("Starting the hosts"):
            try:
                capacity = _load(workers, places, config, warm_up)
            finally:
                workers.flush_logs()
        workers.is_starting = False
        return ClusterExecutor(workers, capacity, taken.pop_all())


def _timeout_seconds() -> float:
    name, value = environment.EXECUTE_MODEL_TIMEOUT_SECONDS.read()
    try:
        seconds = float(value or TIMEOUT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{name} is {value!r}. Set it to a number of seconds above 0.")
    return seconds


def _forwarded() -> dict[str, str]:
    wanted = (*FORWARDED, *environment.DISABLE_COMPILE_CACHE.names)
    return {name: value for name, value in os.environ.items() if name.startswith(wanted)}


def _check_hosts(places: list[Place], weights: list[str]) -> None:
    probe = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(consistency.probe())
    answers = [probe.options(scheduling_strategy=place.bundle).remote(weights) for place in places]
    here = consistency.facts(weights)
    for place, answer in zip(places, answers, strict=True):
        try:
            there = ray.get(answer, timeout=STARTING_SECONDS)
        except ray.exceptions.RayError as error:
            raise ConfigError(
                f"Ray cannot run Python on {place.name}: {error} Restart Ray there, in the same "
                "environment as here."
            ) from None
        consistency.require_alike(here, there, place.name)


def _start_worker(place: Place, arguments: tuple[object, ...]) -> Member:
    actor = ray.remote(Worker).options(
        num_cpus=0,
        num_gpus=place.gpus,
        max_concurrency=MAX_OPEN_CALLS,
        scheduling_strategy=place.bundle,
    )
    return Member(place.name, actor.remote(*arguments))


def _load(
    workers: RayWorkerGroup, places: list[Place], config: EngineConfig, warm_up: bool | None
) -> Capacity:
    ips, counts = [place.ip for place in places], [place.gpus for place in places]
    capacity = load_model(workers, config, ips=ips, device_counts=counts, warm_up=warm_up)
    with workers.within(WARM_UP_SECONDS, _UNCONNECTED):
        workers.ask("warm")
    return capacity
