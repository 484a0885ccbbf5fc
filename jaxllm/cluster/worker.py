"""The worker on each host. It runs calls in order, and answers health checks meanwhile."""

import asyncio
import faulthandler
import logging
import os
import traceback
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxllm.progress import log, phase, phase_watchers
from jaxllm.types.errors import JaxllmError

MAX_UNSENT_LINES = 1000


class Report(NamedTuple):
    calls_made: int
    phase: str | None  # slow work, such as compiling
    lines: list[tuple[int, str]]  # of the log since the last report, each with its level


class Failure(NamedTuple):
    """The error of a call, returned in place of its result."""

    kind: type[JaxllmError] | None  # None if nobody foresaw it
    message: str


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[tuple[int, str]] = deque(maxlen=MAX_UNSENT_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, self.format(record)))


class Worker:
    def __init__(
        self, defaults: Mapping[str, str], overrides: Mapping[str, str], log_level: int
    ) -> None:
        """Set the environment variables before JAX and the hub's client read them on import."""
        os.environ.update({**defaults, **os.environ, **overrides})
        faulthandler.enable()
        self._collector = _Collector()
        log.handlers, log.propagate = [self._collector], False
        log.setLevel(log_level)
        self._phases: list[str] = []
        phase_watchers.append(self._note_phase)
        self._thread = ThreadPoolExecutor(1, "jaxllm-worker")
        self._host: Any = None
        self._turn = asyncio.Condition()
        self._calls_begun = self._calls_made = 0

    async def call(self, number: int, method: str, *arguments: Any) -> Any:
        """Call a method of `Host`. If it returns a future, later calls do not wait for that.

        Ray may deliver calls in any order, and every host must start its collectives in the same.
        """
        async with self._turn:
            await self._turn.wait_for(lambda: self._calls_begun == number)
            made = self._thread.submit(self._make, method, arguments)
            self._calls_begun += 1
            self._turn.notify_all()
        try:
            result = await asyncio.wrap_future(made)
            return await asyncio.wrap_future(result) if isinstance(result, Future) else result
        except JaxllmError as error:
            public = (
                kind for kind in type(error).__mro__ if kind.__module__ == JaxllmError.__module__
            )
            return Failure(next(public), str(error))
        except Exception:
            return Failure(None, traceback.format_exc())

    async def report(self) -> Report:
        lines = self._collector.lines
        current = next(reversed(self._phases), None)
        return Report(self._calls_made, current, [lines.popleft() for _ in range(len(lines))])

    def _make(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            if self._host is None:
                with phase("Importing JAX"):
                    from jaxllm.cluster.host import Host
                self._host = Host()
            return getattr(self._host, method)(*arguments)
        finally:
            self._calls_made += 1

    def _note_phase(self, name: str, ended: bool) -> None:
        (self._phases.remove if ended else self._phases.append)(name)
