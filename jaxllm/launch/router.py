"""Hands an engine's events to the threads and asyncio tasks that wait for them."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxllm.engine.messages import Died, Event, Outputs, Reply
from jaxllm.progress import log
from jaxllm.types.errors import EngineError
from jaxllm.types.requests import EngineOutput


@dataclass(frozen=True, eq=False)
class Mailbox:
    """A subscriber's inbox, for outputs, a call's value, or an EngineError if the engine ends."""

    put: Callable[[Any], None]
    loop: asyncio.AbstractEventLoop | None = None  # where `put` must run, if it matters


class Router:
    """Maps request and call ids to mailboxes. It holds no reference to the client.

    It takes no lock, because the garbage collector may close a stream or a client on any thread at
    any point. A subscriber registers and then looks for the end; the end is recorded and then looks
    for subscribers. So one of the two always sees the other.
    """

    def __init__(self) -> None:
        self.failure: EngineError | None = None
        self._end_message: str | None = None
        self._mailboxes: dict[int, Mailbox] = {}  # by request id or call id
        self._failure_callbacks: deque[Callable[[EngineError], object]] = deque()

    def subscribe(self, ids: Iterable[int], mailbox: Mailbox) -> None:
        self._mailboxes.update(dict.fromkeys(ids, mailbox))
        if self._end_message is not None:
            raise EngineError(self._end_message)

    def unsubscribe(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            self._mailboxes.pop(id_, None)

    def on_failure(self, callback: Callable[[EngineError], object]) -> None:
        self._failure_callbacks.append(callback)
        self._report_failure()

    def route(self, event: Event) -> None:
        match event:
            case Outputs(outputs):
                batches: defaultdict[Mailbox, list[EngineOutput]] = defaultdict(list)
                for output in outputs:
                    if mailbox := self._mailboxes.get(output.request_id):
                        batches[mailbox].append(output)
                _deliver(batches.items())
            case Reply(call_id, value):
                if mailbox := self._mailboxes.get(call_id):
                    _deliver([(mailbox, value)])
            case Died(message) if self._end_message is None:
                self.failure = EngineError(message)
                self.end(message)
                self._report_failure()

    def end(self, message: str) -> None:
        """Fail every subscriber, now and from now on."""
        if self._end_message is None:
            self._end_message = message
            mailboxes = set(self._mailboxes.copy().values())
            _deliver((mailbox, EngineError(message)) for mailbox in mailboxes)

    def _report_failure(self) -> None:
        while self.failure is not None:
            try:
                callback = self._failure_callbacks.popleft()
            except IndexError:
                return
            try:
                callback(self.failure)
            except Exception:
                log.exception("An on_failure callback raised")


def _deliver(mail: Iterable[tuple[Mailbox, object]]) -> None:
    """Wake each asyncio loop once, however many of its tasks have mail."""
    by_loop = defaultdict(list)
    for mailbox, item in mail:
        by_loop[mailbox.loop].append((mailbox, item))
    for loop, items in by_loop.items():
        if loop is None:
            _put_all(items)
        else:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(_put_all, items)


def _put_all(mail: list[tuple[Mailbox, object]]) -> None:
    for mailbox, item in mail:
        mailbox.put(item)
