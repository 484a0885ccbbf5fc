"""Starts a deployment on a Ray cluster. Whatever it has taken is given back if that fails."""

import os
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray

from jaxllm import environment
from jaxllm.cluster import consistency
from jaxllm.cluster.connection import connected
from jaxllm.cluster.executor import ClusterExecutor
from jaxllm.cluster.placement import Place, reserved
from jaxllm.cluster.watch import STARTING_SECONDS, Member, WatchedGroup, timeout_seconds
from jaxllm.cluster.worker import Report, Worker
from jaxllm.config.engine import EngineConfig
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError

MAX_OPEN_CALLS = 100_000  # they wait on the worker for their turn, so none may be held back
# Given to a worker, unless its own node sets them.
FORWARDED = ("NCCL_", "HF_", "HUGGING_FACE_", "XLA_", "JAX_PLATFORMS", "JAXLLM_CACHE_DIR")


@dataclass
class _ActorLink:
    actor: Any
    logs: str = "Ray's logs"

    def call(self, number: int, method: str, *arguments: Any) -> Future[Any]:
        reply: Future[Any] = self.actor.call.remote(number, method, *arguments).future()
        return reply

    def report(self) -> Future[Report]:
        reply: Future[Report] = self.actor.report.remote().future()
        return reply

    def put_object(self, value: object) -> object:
        return ray.put(value)

    def end(self, reason: str) -> None:
        with suppress(ray.exceptions.RayError, RuntimeError):  # Ray itself has gone
            ray.kill(self.actor)


def start_on_ray(config: EngineConfig, *, warm_up: bool | None) -> ClusterExecutor:
    timeout, folder = timeout_seconds(), os.path.expanduser(config.options.model)
    if os.path.isdir(folder):  # a worker has another working folder
        config = replace(config, options=replace(config.options, model=str(config.folder)))
    with ExitStack() as taken:
        with phase("Reserving GPUs with Ray"):
            overrides = taken.enter_context(connected(config))
            places = taken.enter_context(reserved(config.options))
        for place in places:
            log.info("Using %d GPU(s) on %s.", place.gpus, place.name)
        with phase("Checking the hosts"):
            _check_hosts(places, consistency.weight_folders(config))
        forwarded = _forwarded()
        log.info("Forwarding to the hosts: %s.", ", ".join(sorted(forwarded)) or "no variables")
        arguments = (forwarded, overrides, log.getEffectiveLevel())
        workers = WatchedGroup([_start_worker(place, arguments) for place in places], timeout)
        taken.callback(workers.close)
        ips, counts = [place.ip for place in places], [place.gpus for place in places]
        capacity = workers.start(config, ips, counts, warm_up)
        return ClusterExecutor(workers, capacity, taken.pop_all())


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
    return Member(place.name, _ActorLink(actor.remote(*arguments)))
