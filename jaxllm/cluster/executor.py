"""An executor whose devices are on other hosts. Only plans and results pass through it."""

from collections.abc import Callable, Collection, Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import msgpack

from jaxllm.cluster.group import Replies, WorkerGroup
from jaxllm.types import routed_experts
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.lora import AdapterArrays
from jaxllm.types.offload import HostCopy
from jaxllm.types.requests import AdapterRef
from jaxllm.types.step import Capacity, Mask, Residuals, StepPlan, StepResult

_RESULTS = msgpack.Decoder(StepResult)


class _Begun(NamedTuple):
    sample: Callable[[Mapping[int, Mask | None]], Callable[[], StepResult]]

    def is_running(self) -> bool:
        """Return False, since asking the hosts would take longer than a quick mask does."""
        return False


class _HostsSlots:
    """Implements `Slots`. Each host has some heads and layers of every entry."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def format(self) -> tuple[list[int], str]:
        sizes, description = self._workers.ask("use_slots", "format")[0]
        return sizes, description

    def read(self, group: int, slots: list[int]) -> np.ndarray:
        return reduce(np.bitwise_or, self._workers.ask("use_slots", "read", group, slots))

    def write(self, group: int, slots: list[int], entries: np.ndarray) -> None:
        self._workers.ask("use_slots", "write", group, slots, self._workers.put_object(entries))


class ClusterExecutor:
    """Sends every call to every host. The last has the head, and so returns a step's result."""

    def __init__(self, workers: WorkerGroup, capacity: Capacity, reservation: ExitStack) -> None:
        self.capacity, self._workers, self._reservation = capacity, workers, reservation
        self.on_failure = workers.on_failure
        self.portable = _HostsSlots(workers)
        self._adapters: set[AdapterRef] = set()
        # As on each host, where a slow check holds up no install.
        self._checks = ThreadPoolExecutor(1, "jaxllm-adapter-checks")
        self._installs = ThreadPoolExecutor(1, "jaxllm-adapter-installs")
        self._stores = ThreadPoolExecutor(1, "jaxllm-offload-stores")
        self._loads = ThreadPoolExecutor(1, "jaxllm-offload-loads")

    def dispatch(self, plan: StepPlan) -> Callable[[], StepResult]:
        return partial(self._read, self._workers.send("dispatch", msgpack.encode(plan)))

    def begin(self, plan: StepPlan) -> _Begun:
        begun = self._workers.send("begin", msgpack.encode(plan))
        return _Begun(lambda masks: partial(self._read, begun, self._workers.send("sample", masks)))

    def observe(self, plan: StepPlan) -> tuple[StepResult, Residuals]:
        each = self._workers.results(
            self._workers.send("observe", msgpack.encode(plan)), is_step=True
        )
        result, merged = each[-1]
        for _, residuals in each[:-1]:
            merged = {slot: residuals[slot] | layers for slot, layers in merged.items()}
        return result, merged

    def start_copy(self, copy: HostCopy) -> Future[None]:
        replies = self._workers.send("start_copy", msgpack.encode(copy))
        return (self._loads if copy.has_loads else self._stores).submit(self._await_copy, replies)

    def load_adapter(self, adapter: AdapterRef, slot: int | None) -> Future[None]:
        self._adapters.add(adapter)
        replies = self._workers.send("load_adapter", adapter, slot)
        thread = self._checks if slot is None else self._installs
        return thread.submit(self._await_load, adapter, replies)

    def offer_adapter(self, adapter: AdapterRef, arrays: AdapterArrays) -> None:
        self._workers.send("relay", "offer_adapter", adapter, self._workers.put_object(arrays))

    def trim_adapters(self, awaited: Container[AdapterRef]) -> None:
        self._workers.send(
            "relay", "trim_adapters", set(filter(awaited.__contains__, self._adapters))
        )

    def forget_adapter(self, adapter: AdapterRef) -> None:
        self._adapters.discard(adapter)
        self._workers.send("relay", "forget_adapter", adapter)

    def prepare_update(self, arrays: Mapping[str, Any] | Path) -> Callable[[], None]:
        from jaxllm.checkpoints.arrays import as_tensors  # only an update needs JAX here

        try:
            on_host = {name: tensor.read() for name, tensor in as_tensors(arrays).items()}
        except ConfigError as error:
            raise RequestError(f"No weight was updated. {error}") from None
        self._workers.ask("prepare_update", self._workers.put_object(on_host))
        return self._apply_update

    def sleep(self, *, keep_weights: bool, host_bytes: int | None = None) -> None:
        # First, so that all hosts sleep or none does.
        self._workers.ask("relay", "check_sleep", keep_weights, host_bytes)
        self._workers.ask("sleep", keep_weights)

    def wake_up(self, tags: Collection[str]) -> None:
        self._workers.ask("relay", "wake_up", tags)

    def why_not_ready(self) -> str | None:
        return next(filter(None, self._workers.ask("relay", "why_not_ready")), None)

    def close(self) -> None:
        self._workers.close()  # first, as that ends the threads' waits
        for thread in (self._checks, self._installs, self._stores, self._loads):
            thread.shutdown(cancel_futures=True)
        self._reservation.close()

    def _read(self, *calls: Replies) -> StepResult:
        results = [self._workers.results(replies, is_step=True) for replies in calls]
        result = _RESULTS.decode(results[-1][-1])
        if result.routes and self.capacity.num_stages > 1:
            by_host = [_RESULTS.decode(each).routes or {} for each in results[-1]]
            result.routes = routed_experts.joined(by_host)
        return result

    def _apply_update(self) -> None:
        self._workers.ask("apply_update")

    def _await_copy(self, replies: Replies) -> None:
        self._workers.results(replies)

    def _await_load(self, adapter: AdapterRef, replies: Replies) -> None:
        first, *others = self._workers.results(replies)
        for name, digest in zip(self._workers.names[1:], others, strict=True):
            if first and digest and digest != first:  # it has none if it was forgotten meanwhile
                raise RequestError(
                    f"The adapter {adapter.name!r} has other weights on {name} than on "
                    f"{self._workers.names[0]}. Put the same files in {adapter.folder} on "
                    "every host."
                )
