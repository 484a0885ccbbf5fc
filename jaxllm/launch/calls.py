"""Commands that an engine answers."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from jaxllm.engine.messages import Command
from jaxllm.interrupts import take
from jaxllm.launch.router import Mailbox, Router
from jaxllm.types.errors import EngineError

type Send = Callable[[Command], None]


class Calls:
    """Sends commands and waits for their replies.

    It is apart from the client, so that the client's parts can call without keeping it alive.
    """

    def __init__(self, router: Router, send: Send) -> None:
        self.send = send
        self._router = router
        self._ids = itertools.count(-1, -1)  # apart from request ids, which count up

    def ask(self, command: Callable[[int], Command], send: Send | None = None) -> Any:
        """Send the command that is made from a call id, and wait for the value of its reply.

        With the `send` of one replica, the others are not asked.
        """
        inbox: SimpleQueue[object] = SimpleQueue()
        with self._asking(command, send or self.send, Mailbox(inbox.put)):
            return _value(take(inbox))

    async def ask_async(self, command: Callable[[int], Command], send: Send) -> Any:
        inbox: asyncio.Queue[object] = asyncio.Queue()
        with self._asking(command, send, Mailbox(inbox.put_nowait, asyncio.get_running_loop())):
            return _value(await inbox.get())

    @contextmanager
    def _asking(
        self, command: Callable[[int], Command], send: Send, mailbox: Mailbox
    ) -> Iterator[None]:
        call_id = next(self._ids)
        try:
            self._router.subscribe([call_id], mailbox)
            send(command(call_id))
            yield
        finally:
            self._router.unsubscribe([call_id])


def _value(reply: object) -> object:
    if isinstance(reply, EngineError):
        raise reply
    return reply
