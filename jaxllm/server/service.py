"""All that a server does whatever the protocol. HTTP and gRPC only translate to and from it.

A protocol handles a request like this, and maps the errors of `server.errors` to its statuses:

    service.check_key(authorization)
    async with service.admit() as request:
        generations = await request.prepare(work_that_calls_the_frontend, lanes, authorization)
        async for updates in request.stream(generations):  # or: await request.complete(...)
            for index, delta in updates:
                ...
"""

import asyncio
import reprlib
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.launch.labels import label_of
from jaxllm.progress import log
from jaxllm.server.adapters import ServedAdapters
from jaxllm.server.admission import Admissions, Admitted
from jaxllm.server.chats import check_defaults
from jaxllm.server.errors import UnavailableError, UnknownModelError
from jaxllm.server.keys import ApiKeys
from jaxllm.server.metrics import Metrics
from jaxllm.server.options import ServerOptions
from jaxllm.server.status_line import StatusLine
from jaxllm.server.watch import EngineWatch
from jaxllm.types.errors import EngineError, UnknownAdapterError
from jaxllm.types.requests import AdapterRef

MAX_DETOKENIZED_IDS = 2**20
TICK_SECONDS = 0.5
LAST_WORDS_SECONDS = 0.5  # for streams to report an engine's death, before they are interrupted

_LOADING = "The model is still loading. Wait for the health check to pass."
_STOPPING = "The server is stopping. Send the request to another, or wait for its restart."
_SHORT = reprlib.Repr(maxstring=100, maxlist=10)


@dataclass(frozen=True)
class _Loaded:
    client: Client
    adapters: ServedAdapters
    metrics: Metrics
    admissions: Admissions
    watches: list[EngineWatch]


class Service:
    """Lives on the event loop. Its properties and `adapter_for` may be used from any thread."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self._keys = ApiKeys(options.api_key)
        self._loaded: _Loaded | None = None
        self._draining = False
        self._health_watchers: list[Callable[[], object]] = []
        self._ticking: asyncio.Task[None] | None = None

    def why_unhealthy(self) -> str | None:
        if self._loaded is not None and (failure := self._loaded.client.failure):
            return str(failure)
        if self._draining:
            return _STOPPING
        return _LOADING if self._loaded is None else None

    def on_health_change(self, callback: Callable[[], object]) -> None:
        self._health_watchers.append(callback)

    def check_key(self, authorization: str | None) -> None:
        """Takes the value of the Authorization header, or of that gRPC metadata."""
        self._keys.check(authorization)

    def check_ready(self) -> None:
        """For a call that needs no place in the queue. `admit` includes it."""
        if (cause := self.why_unhealthy()) is not None:
            raise UnavailableError(cause)

    @property
    def client(self) -> Client:
        return self._parts.client

    @property
    def frontend(self) -> Frontend:
        return self._parts.client.frontend

    @property
    def adapters(self) -> ServedAdapters:
        return self._parts.adapters

    @property
    def model_names(self) -> list[str]:
        """What requests may call the base model. Answers and metrics use the first."""
        return _model_names(self.options, self.client)

    def adapter_for(self, model: str | None) -> AdapterRef | None:
        """None for the base model. Ask last: a name may change hands while a prompt is prepared."""
        if not model or model in self.model_names:
            return None
        try:
            return self.client.adapters.get(model)
        except UnknownAdapterError:
            names = self.model_names + [each.name for each in self.client.adapters.list()]
            raise UnknownModelError(
                f"The model {_SHORT.repr(model)} does not exist. Use one of {_SHORT.repr(names)}."
            ) from None

    def admit(self, request_id: str | None = None) -> AbstractAsyncContextManager[Admitted]:
        """Take a place in the queue, or refuse at once. `request_id` is only for the log.

        The block may be ended from outside, by EngineError or SlowClientError. So catch errors
        around it, not within it.
        """
        self.check_ready()
        return self._parts.admissions.admit(request_id)

    async def metrics_text(self) -> bytes:
        """In the format `metrics.CONTENT_TYPE`. Empty until the model is loaded."""
        if self._loaded is None:
            return b""
        await asyncio.gather(*(watch.refresh() for watch in self._loaded.watches))
        return self._loaded.metrics.text()

    async def start(self, client: Client, *, allow_adapter_updates: bool) -> None:
        options, names = self.options, _model_names(self.options, client)
        check_defaults(client.frontend, options)
        stats = [await client.astats(replica) for replica in client.replicas]
        metrics = Metrics(names[0], client.config, stats)
        self._loaded = _Loaded(
            client,
            ServedAdapters(client, allow_updates=allow_adapter_updates, model_names=names),
            metrics,
            Admissions(client, metrics, self._keys, options),
            [
                EngineWatch(client, replica, engine, options.step_timeout)
                for replica, engine in enumerate(metrics.engines)
            ],
        )
        self._ticking = asyncio.create_task(self._tick(self._loaded))
        tell_loop = partial(asyncio.get_running_loop().call_soon_threadsafe, self._health_changed)
        client.on_failure(lambda _: tell_loop())
        self._health_changed()

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and end with an error those that are still open after `seconds`."""
        self._draining = True
        self._health_changed()
        if self._loaded is None:
            return
        client, requests = self._loaded.client, self._loaded.admissions.open
        if requests and seconds and not client.failure:
            log.info("Waiting up to %g s for %d open requests", seconds, len(requests))
        await _until(lambda: not requests or client.failure, seconds)
        if client.failure:
            await _until(lambda: not requests, LAST_WORDS_SECONDS)
        elif requests:
            log.warning("Ending %d requests that are still open", len(requests))
        for request in requests:
            request.interrupt(EngineError(self.why_unhealthy()))
        await _until(lambda: not requests, LAST_WORDS_SECONDS)
        if self._ticking is not None:
            self._ticking.cancel()

    @property
    def _parts(self) -> _Loaded:
        if self._loaded is None:
            raise UnavailableError(_LOADING)
        return self._loaded

    def _health_changed(self) -> None:
        for callback in self._health_watchers:
            callback()

    async def _tick(self, loaded: _Loaded) -> None:
        engines = [] if self.options.disable_log_stats else loaded.metrics.engines
        lines = [
            StatusLine(engine, label_of(replica, len(engines)))
            for replica, engine in enumerate(engines)
        ]
        while not loaded.client.failure:
            await asyncio.sleep(TICK_SECONDS)
            for watch in loaded.watches:
                watch.tick(TICK_SECONDS)
            loaded.admissions.drop_stalled()
            loaded.admissions.drop_largest()
            for line in lines:
                line.log_if_due()


def _model_names(options: ServerOptions, client: Client) -> list[str]:
    return list(options.served_model_name) or [client.config.options.model]


async def _until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
