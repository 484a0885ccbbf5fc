"""A group of workers that sends calls to every worker, and watches for one that dies or hangs."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxllm import environment
from jaxllm.cluster.group import Replies, load_model
from jaxllm.cluster.worker import Failure, Report
from jaxllm.config.engine import EngineConfig
from jaxllm.progress import log, phase, phase_watchers
from jaxllm.types.errors import ConfigError, EngineError, RequestError
from jaxllm.types.step import Capacity

TICK_SECONDS = 0.5
TIMEOUT_SECONDS = 20.0
WARM_UP_SECONDS = 600.0  # NCCL waits for ever on a network that it cannot use
STARTING_SECONDS = 120.0  # of silence: importing and starting CUDA can hold the GIL for long
BLAME_SECONDS = 3.0  # a host's collectives fail a moment before its peer's death is known


class Link(Protocol):
    """What carries calls to one `Worker`. If that is lost, every future fails."""

    logs: str  # where its process writes, for messages

    def call(self, number: int, method: str, *arguments: Any) -> Future[Any]: ...
    def report(self) -> Future[Report]: ...
    def put_object(self, value: object) -> object: ...
    def end(self, reason: str) -> None: ...


@dataclass
class Member:
    name: str
    link: Link
    report: Report = field(default_factory=lambda: Report(0, None, []))
    question: Future[Report] | None = None
    silent_seconds: float = 0.0  # summed from ticks, so that a pause of ours blames nobody


class WatchedGroup:
    """Implements `WorkerGroup`. If a worker dies or hangs, all are killed and every wait raises."""

    def __init__(self, members: Sequence[Member], timeout_seconds: float) -> None:
        self.members, self._timeout_seconds = members, timeout_seconds
        self.is_starting = True
        self._numbers = itertools.count()
        self._failure: Future[EngineError] = Future()
        self._failing, self._looking = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._watch = threading.Thread(target=self._keep_watch, name="jaxllm-hosts", daemon=True)
        self._watch.start()

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    def start(
        self, config: EngineConfig, ips: list[str], device_counts: list[int], warm_up: bool | None
    ) -> Capacity:
        """Load the model on every host, and connect their devices."""
        unconnected = (
            f"The hosts' devices did not reach each other in {WARM_UP_SECONDS:g} s. Set "
            "NCCL_SOCKET_IFNAME to the network that joins them, and NCCL_DEBUG=INFO to see in "
            f"{self.members[-1].link.logs} what NCCL tries."
        )
        with phase("Starting the hosts"):
            try:
                capacity = load_model(
                    self, config, ips=ips, device_counts=device_counts, warm_up=warm_up
                )
                with self.within(WARM_UP_SECONDS, unconnected):
                    self.ask("warm")
            finally:
                self.flush_logs()
        self.is_starting = False
        return capacity

    def put_object(self, value: object) -> object:
        return self.members[0].link.put_object(value)

    def send(self, method: str, *arguments: Any) -> Replies:
        return self.send_each(method, [arguments] * len(self.members))

    def send_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Replies:
        number = next(self._numbers)
        return [
            member.link.call(number, method, *own)
            for member, own in zip(self.members, arguments, strict=True)
        ]

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return self.results(self.send(method, *arguments))

    def results(self, replies: Replies, *, is_step: bool = False) -> list[Any]:
        """Wait for every host's reply, or a fatal error. A step times out unless one compiles."""
        pending, waited, refusals = set(replies), 0.0, []
        while pending:
            done, _ = wait([*pending, self._failure], TICK_SECONDS, FIRST_COMPLETED)
            if self._failure.done():
                raise EngineError(str(self._failure.result()))
            for member, reply in zip(self.members, replies, strict=True):
                try:
                    if reply in done:
                        self._check(member, reply)
                except RequestError as error:  # serving goes on, so the others must finish first
                    refusals.append(error)
            pending -= done
            if any(member.report.phase for member in self.members):
                waited = 0
            elif is_step and not done and (waited := waited + TICK_SECONDS) > self._timeout_seconds:
                self._fail_stuck(
                    [m for m, r in zip(self.members, replies, strict=True) if r in pending]
                )
        if refusals:
            raise refusals[0]
        return [reply.result() for reply in replies]

    @contextmanager
    def within(self, seconds: float, complaint: str) -> Iterator[None]:
        """Fail the group with `complaint` if the block takes longer than `seconds`."""
        timer = threading.Timer(seconds, self._fail, [complaint])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def on_failure(self, callback: Callable[[Exception], object]) -> None:
        self._failure.add_done_callback(lambda failure: callback(failure.result()))

    def flush_logs(self) -> None:
        """Log the hosts' lines so far. It polls twice, as an open poll may predate the last."""
        for _ in range(2):
            wait([each.question for each in self.members if each.question], TICK_SECONDS)
            self._look(0)

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._watch:  # the garbage collector runs anywhere
            self._watch.join()
        self._fail("The engine has been closed.")

    def _check(self, member: Member, reply: Future[Any]) -> None:
        if error := reply.exception():
            raise self._fail(_died(member, error))
        if not isinstance(failure := reply.result(), Failure):
            return
        if failure.kind is not None:
            where = f"On {member.name}: " if len(self.members) > 1 else ""
            raise failure.kind(where + failure.message)
        if not wait([self._failure], BLAME_SECONDS).done:
            log.error("Unexpected error on %s\n%s", member.name, failure.message)
        raise self._fail(f"The worker on {member.name} failed: {failure.message.splitlines()[-1]}")

    def _keep_watch(self) -> None:
        while not self._closed.wait(TICK_SECONDS) and not self._failure.done():
            self._look(TICK_SECONDS)
        for member in self.members:
            _announce(member, None)

    def _look(self, seconds: float) -> None:
        with self._looking:
            for member in () if self._failure.done() else self.members:
                self._look_at(member, seconds)

    def _look_at(self, member: Member, seconds: float) -> None:
        question = member.question
        if question is not None and not question.done():
            member.silent_seconds += seconds
            limit = max(self._timeout_seconds, STARTING_SECONDS * self.is_starting)
            if member.silent_seconds > limit:
                self._fail(
                    f"The worker on {member.name} has not answered for {limit:g} s. It is stopped, "
                    "or its host or the network is down."
                )
            return
        if question is not None:
            if error := question.exception():
                self._fail(_died(member, error))
                return
            _announce(member, question.result().phase)
            member.report = question.result()
            _log(member, member.report)
        member.question, member.silent_seconds = member.link.report(), 0.0

    def _fail_stuck(self, unfinished: list[Member]) -> None:
        """Blame a hung step on the hosts furthest behind. A silent host is left to the watch."""
        if any(member.silent_seconds > BLAME_SECONDS for member in self.members):
            return
        least = min(member.report.calls_made for member in unfinished)
        behind = " or else ".join(m.name for m in unfinished if m.report.calls_made == least)
        self._fail(
            f"A step has hung for {self._timeout_seconds:g} s on {behind}. Check the "
            "GPUs and the network (NCCL_DEBUG=INFO). If a step can take that long here, raise "
            "JAXLLM_EXECUTE_MODEL_TIMEOUT_SECONDS."
        )

    def _fail(self, message: str) -> EngineError:
        """Kill the workers, and return an error with the message of the first failure."""
        with self._failing:
            if not self._failure.done():
                for member in self.members:
                    member.link.end(message)
                self._failure.set_result(EngineError(message))
        return EngineError(str(self._failure.result()))


def timeout_seconds() -> float:
    """Return how long a host may be silent, or a step take."""
    name, value = environment.EXECUTE_MODEL_TIMEOUT_SECONDS.read()
    try:
        seconds = float(value or TIMEOUT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{name} is {value!r}. Set it to a number of seconds above 0.")
    return seconds


def _died(member: Member, error: BaseException) -> str:
    log.error("Lost %s: %s", member.name, error)
    phase, cause = member.report.phase, "Most often its host has run out of memory"
    if phase and phase.startswith("Connecting"):  # JAX aborts where it cannot
        cause = (
            "Let every host reach that port: check the firewall, and no_proxy if there is a proxy"
        )
    when = f" in the phase {phase!r}" if phase else ""
    return (
        f"The worker on {member.name} has died{when}. {cause}. A crash leaves a Python stack in "
        f"{member.link.logs} there."
    )


def _log(member: Member, report: Report) -> None:
    for level, line in report.lines:
        log.log(level, "%s: %s", member.name.partition(" (")[0].capitalize(), line)


def _announce(member: Member, phase: str | None) -> None:
    """Pass on a host's phase, so that a server does not take compiling for a stuck engine."""
    before = member.report.phase
    changes = [(before, True), (phase, False)] if phase != before else []
    for name, ended in changes:
        for watcher in phase_watchers if name else ():
            watcher(f"{name} on {member.name}", ended)
