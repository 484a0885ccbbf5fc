"""The interface of a group of workers, whatever carries its calls, and how it loads a model."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from jaxllm.config.engine import EngineConfig
from jaxllm.types.step import Capacity

type Replies = list[Future[Any]]  # one for each host


class WorkerGroup(Protocol):
    """Calls a method of every worker's `Host`. All get the same calls in the same order."""

    @property
    def names(self) -> list[str]: ...
    def send(self, method: str, *arguments: Any) -> Replies: ...
    def send_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Replies: ...
    def results(self, replies: Replies, *, is_step: bool = False) -> list[Any]: ...
    def ask(self, method: str, *arguments: Any) -> list[Any]: ...
    def put_object(self, value: object) -> object:
        """Return a reference to send in place of a large argument, so that it is copied once."""

    def on_failure(self, callback: Callable[[Exception], object]) -> None: ...
    def close(self) -> None: ...


def load_model(
    workers: WorkerGroup,
    config: EngineConfig,
    *,
    ips: list[str],
    device_counts: list[int],
    warm_up: bool | None,
) -> Capacity:
    """Join the hosts' devices, and load and compile on each. They must then be sent `warm`."""
    addresses = workers.results(workers.send_each("free_address", [(ip,) for ip in ips]))
    members = [(config, addresses[0], rank, device_counts, ip) for rank, ip in enumerate(ips)]
    memories = workers.results(workers.send_each("join", members))
    capacity, *_ = workers.ask("load", *map(min, zip(*memories, strict=True)), warm_up)
    return capacity
