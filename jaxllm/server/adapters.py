"""Lets clients load, unload and use LoRA adapters, on any protocol."""

import asyncio
from collections.abc import Sequence
from functools import partial

from jaxllm.hub.deadline import in_background
from jaxllm.launch import Client
from jaxllm.progress import log
from jaxllm.server.options import UPDATE_VARIABLES
from jaxllm.types.errors import RequestError
from jaxllm.types.lora import checked_name, checked_source
from jaxllm.types.requests import AdapterRef

MAX_LOADS_AT_ONCE = 4


class LoraDisabledError(RequestError):
    """The server was started without --enable-lora."""


class UpdatesForbiddenError(RequestError):
    """The operator has not let clients load and unload adapters."""


class ServedAdapters:
    def __init__(self, client: Client, *, allow_updates: bool, model_names: Sequence[str]) -> None:
        self._model_names = model_names
        self._client = client
        self._allow_updates = allow_updates
        self._turns = asyncio.Semaphore(MAX_LOADS_AT_ONCE)

    def get(self, name: str) -> AdapterRef:
        self._require_lora()
        return self._client.adapters.get(name)

    async def load(self, name: str, source: str, *, replace: bool) -> None:
        """Load an adapter in the background.

        If this is cancelled, a load that has begun still finishes, and one that waits is dropped.
        """
        self._require_permission()
        name, source = checked_name("name", name), checked_source("source", source)
        if name in self._model_names:
            raise RequestError(f"{name!r} is the base model's name. Give the adapter another.")
        loop = asyncio.get_running_loop()
        await self._turns.acquire()
        # In the loop's pool, slow downloads would hold up new requests, and the server's exit.
        loading = in_background(partial(self._load, name, source, replace))
        loading.add_done_callback(lambda _: loop.call_soon_threadsafe(self._turns.release))
        await asyncio.wrap_future(loading)

    def unload(self, name: str) -> None:
        self._require_permission()
        self._client.adapters.unload(checked_name("name", name))
        log.info("Unloaded adapter %r", name)

    def _load(self, name: str, source: str, replace: bool) -> None:
        self._client.adapters.load(name, source, replace=replace)
        log.info("Loaded adapter %r from %r", name, source)

    def _require_lora(self) -> None:
        if self._client.config.lora is None:
            raise LoraDisabledError(
                "This server takes no LoRA adapters. Restart it with --enable-lora."
            )

    def _require_permission(self) -> None:
        self._require_lora()
        if not self._allow_updates:
            raise UpdatesForbiddenError(
                "This server does not let clients load or unload adapters. Restart it with the "
                f"adapter in --lora-modules, or with {UPDATE_VARIABLES[0]}=1 in its environment."
            )
