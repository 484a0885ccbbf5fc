"""Several engines that take commands and give events as one does."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from jaxllm.config.options import EngineOptions
from jaxllm.config.ranks import count_ranks
from jaxllm.engine.balance import Balancer
from jaxllm.engine.loop import Emit
from jaxllm.engine.messages import (
    Abort,
    Change,
    Command,
    Died,
    Event,
    KVEvents,
    LoadAdapter,
    Outputs,
    Reply,
    ReportKVEvents,
    ResetPrefixCache,
    Sleep,
    Stop,
    Submit,
    UpdateWeights,
    UpdateWeightsFrom,
)
from jaxllm.interrupts import deferred_interrupt
from jaxllm.launch.labels import label_of
from jaxllm.runtime.offload import host_memory
from jaxllm.types.errors import RequestError
from jaxllm.types.step import Capacity

if TYPE_CHECKING:
    from jaxllm.launch.kv_publisher import KVEventPublisher

REPLICAS_DIFFER = " It worked on another replica, so they differ until the call succeeds."


class ReplicasDifferError(RequestError):
    """A change failed on one replica, and was made on another."""


class EngineHandle(Protocol):
    """An engine on a thread or in a child process, as its client sees it."""

    def send(self, command: Command) -> None:
        """Queue a command without blocking. An engine that has ended ignores it."""

    @property
    def phase(self) -> str | None:
        """Slow work that the engine has announced, such as compiling."""

    def log_stacks(self) -> None:
        """Have the engine's threads say on standard error where they are."""

    def close(self) -> None:
        """End the engine and free its memory, if that has not happened yet."""


class Replicas:
    """Sends each request to one replica, and any other command to all.

    The garbage collector may abort, unload or close on any thread at any point, and closing waits
    for the threads that bring events. So none of these takes the lock.
    """

    def __init__(self, options: EngineOptions, emit: Emit) -> None:
        self.hosts: list[EngineHandle] = []  # each is added as it starts
        self._count = options.data_parallel_size
        self._prefix_caching = options.enable_prefix_caching
        self._share_a_host = not options.has_workers
        self._emit = emit
        self._balancer = Balancer([0] * self._count)
        self._in_order = threading.Lock()  # so that all see requests and changes in one order
        self._calls: dict[int, tuple[Command, dict[int, Any]]] = {}  # with the replies so far
        self._publishers: list[KVEventPublisher] = []  # by data-parallel rank

    def open_publishers(self, options: EngineOptions) -> None:
        """Open the sockets for KV events, so that a bad address fails before weights load."""
        if config := options.kv_events:
            from jaxllm.launch.kv_publisher import KVEventPublisher  # only now is ZeroMQ needed

            for rank in range(self._count * count_ranks(options)):
                self._publishers.append(KVEventPublisher(config, rank))

    def label(self, replica: int) -> str:
        return label_of(replica, self._count)

    def listener(self, replica: int) -> Emit:
        """Return the callback that takes this replica's events."""
        emit = partial(self._receive, replica) if self._count > 1 else self._emit
        return partial(self._publish_or, emit) if self._publishers else emit

    def started(self, capacities: Sequence[Capacity]) -> None:
        """Size the balancer for the replicas' caches. Call it before the first request."""
        self._balancer = Balancer([each.num_tokens * self._prefix_caching for each in capacities])
        for replica, host in enumerate(self.hosts if self._publishers else ()):
            host.send(ReportKVEvents(replica * capacities[replica].ranks))

    @property
    def send(self) -> Callable[[Command], None]:
        return self._send if self._count > 1 else self.hosts[0].send

    def close(self) -> None:
        self._broadcast(Stop())  # so that they end side by side
        for host in self.hosts:
            host.close()
        for publisher in self._publishers:
            publisher.close()

    def _publish_or(self, emit: Emit, event: Event) -> None:
        if isinstance(event, KVEvents):
            self._publishers[event.rank].publish(event.batch)
        else:
            emit(event)

    def _send(self, command: Command) -> None:
        match command:
            case Submit():
                with self._in_order:
                    for replica, assigned in self._balancer.place(command.unpacked()).items():
                        self.hosts[replica].send(Submit.packed(assigned))
            case Abort(request_ids):
                for host, load in zip(self.hosts, self._balancer.loads, strict=True):
                    if dropped := load.drop(request_ids):
                        host.send(Abort(dropped))
            case Change(call_id) | LoadAdapter(call_id) | ResetPrefixCache(call_id):
                # Replicas would differ for good if Ctrl-C came after only some were told.
                with deferred_interrupt(), self._in_order:
                    self._calls[call_id] = command, {}
                    self._broadcast(command)
            case _:
                self._broadcast(command)

    def _broadcast(self, command: Command) -> None:
        if isinstance(command, UpdateWeights):  # each engine empties the dict that it is given
            for host in self.hosts:
                host.send(replace(command, arrays=dict(command.arrays)))
            command.arrays.clear()
            return
        if isinstance(command, Sleep) and self._share_a_host:
            # They copy at once, so each would count on memory that the others are about to take.
            command = replace(command, host_bytes=host_memory.free_bytes() // self._count)
        for host in self.hosts:
            host.send(command)

    def _receive(self, replica: int, event: Event) -> None:
        match event:
            case Outputs(outputs):
                self._balancer.loads[replica].update_from_output(outputs)
                for output in outputs:
                    output.replica = replica
                self._emit(event)
            case Reply(call_id, value) if call_id in self._calls:
                self._gather(call_id, replica, value)
            case Reply():  # to a question for this replica alone
                self._emit(event)
            case Died(message):
                self._emit(Died(self.label(replica) + message))
                self._broadcast(Stop())

    def _gather(self, call_id: int, replica: int, value: Any) -> None:
        command, replies = self._calls[call_id]
        empties_cache = isinstance(command, UpdateWeights | UpdateWeightsFrom | Sleep)
        if value is True or (empties_cache and value is None):
            self._balancer.forget_prefixes(replica)
        replies[replica] = value
        # The last two may both find it complete, but only one can pop it.
        if len(replies) == self._count and self._calls.pop(call_id, None) is not None:
            self._emit(Reply(call_id, self._merge(command, replies)))

    def _merge(self, command: Command, replies: dict[int, Any]) -> Any:
        if len(set(replies.values())) == 1:
            return replies[0]
        if isinstance(command, ResetPrefixCache):
            return False
        first = min(replica for replica, failure in replies.items() if failure is not None)
        message = self.label(first) + replies[first]
        if isinstance(command, Change) and None in replies.values():
            message += REPLICAS_DIFFER
        return message
