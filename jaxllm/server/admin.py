"""What a trainer may do to a server with the admin key: pause, sleep, wake and update weights."""

import asyncio
import os
import reprlib
from collections.abc import Callable, Sequence

from jaxllm.launch import Client
from jaxllm.launch.replicas import ReplicasDifferError
from jaxllm.server.errors import UnavailableError
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.step import KV_CACHE, WEIGHTS

_TAGS = (WEIGHTS, KV_CACHE)


class Admin:
    """Makes one change at a time. A change that has begun ends even if its caller leaves."""

    def __init__(self, client: Client) -> None:
        self.is_paused = False
        self._client = client
        self._asleep: frozenset[str] = frozenset()
        self._unevenly_applied: frozenset[str] = frozenset()  # folders that some replicas lack
        self._changing = asyncio.Lock()

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def check_serving(self) -> None:
        if self._asleep:
            raise UnavailableError("The model is asleep. Try again once it has been woken.")
        if self._unevenly_applied:
            raise UnavailableError(
                "An update reached only some replicas. Try again once it has been repeated."
            )

    async def sleep(self, level: int) -> None:
        keep_weights = checks.integer("level", level, 1, 2) == 1

        def change() -> None:
            try:
                self._client.sleep(keep_weights=keep_weights)
            except ReplicasDifferError:  # requests would fail on those that sleep
                self._asleep = frozenset(_TAGS)
                raise
            self._asleep = frozenset(_TAGS)

        await self._make(change)

    async def wake_up(self, tags: Sequence[str]) -> None:
        """Wake these tags, or with none, both."""
        if not set(tags) <= set(_TAGS):
            raise RequestError(f"tags must be among {_TAGS}; got {reprlib.repr(list(tags))}.")

        def change() -> None:
            self._client.wake_up(list(tags or _TAGS))
            self._asleep -= set(tags or _TAGS)

        await self._make(change)

    async def update_weights(self, folder: str) -> None:
        """Replace weights with the tensors of the safetensors files in a folder on this host."""
        if not os.path.isabs(folder) or "\0" in folder:
            raise RequestError(
                f"model_path must be the absolute path of a folder; got {reprlib.repr(folder)}."
            )

        def change() -> None:
            try:
                self._client.update_weights_from(folder)
            except ReplicasDifferError:
                self._unevenly_applied |= {folder}
                raise
            self._unevenly_applied -= {folder}

        await self._make(change)

    async def pause(self, *, keep_requests: bool, clear_cache: bool) -> None:
        def change() -> None:
            self._client.pause(wait=not keep_requests, clear_cache=clear_cache)
            self.is_paused = True

        await self._make(change)

    async def resume(self) -> None:
        def change() -> None:
            if self._unevenly_applied:
                raise RequestError(
                    f"Generation stays paused. Repeat the update from {min(self._unevenly_applied)}"
                    ", which reached only some replicas."
                )
            self._client.resume()
            self.is_paused = False

        await self._make(change)

    async def _make(self, change: Callable[[], None]) -> None:
        async def in_turn() -> None:
            async with self._changing:
                await asyncio.to_thread(change)

        await asyncio.shield(in_turn())
