"""What a server does on every protocol: keys, limits, cancelling, metrics and health.

`server.endpoint` has the interfaces through which a protocol uses it.
"""

import asyncio
import reprlib
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxllm.frontend import Frontend
from jaxllm.frontend.tools import REASONING_PARSERS
from jaxllm.launch import Client
from jaxllm.launch.labels import label_of
from jaxllm.progress import log
from jaxllm.server.adapters import ServedAdapters
from jaxllm.server.admin import Admin
from jaxllm.server.admission.controller import AdmissionController, AdmittedRequest
from jaxllm.server.admission.keys import ApiKeys
from jaxllm.server.admission.off_loop import lanes_for
from jaxllm.server.endpoint import Call, Endpoint, ParsedRequest
from jaxllm.server.errors import UnauthenticatedError, UnavailableError, UnknownModelError
from jaxllm.server.monitoring.metrics import Metrics
from jaxllm.server.monitoring.status_line import StatusLine
from jaxllm.server.monitoring.tracing import TRACE_HEADERS, Tracing
from jaxllm.server.monitoring.watchdog import EngineWatchdog
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import EngineError, UnknownAdapterError
from jaxllm.types.requests import AdapterRef

MAX_DETOKENIZED_IDS = 2**20
TICK_SECONDS = 0.5
REPORT_ERROR_SECONDS = 0.5  # for streams to report an engine's death, before they are interrupted

_LOADING = "The model is still loading. Wait for the health check to pass."
_STOPPING = "The server is stopping. Send the request to another, or wait for its restart."
_SHORT = reprlib.Repr(maxstring=100, maxlist=10)


@dataclass(frozen=True)
class _Loaded:
    client: Client
    adapters: ServedAdapters
    metrics: Metrics
    admissions: AdmissionController
    watchdogs: list[EngineWatchdog]
    admin: Admin


class Service:
    """Serves requests on the event loop. Its properties and `adapter_for` are thread-safe."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        endpoint = options.otlp_traces_endpoint
        self._tracing = None if endpoint is None else Tracing(endpoint)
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

    def check_key(self, authorization: str | None) -> int | None:
        """Return the index of the key in an Authorization header, or raise if it is not valid."""
        return self._keys.check(authorization)

    def check_admin_key(self, authorization: str | None) -> None:
        with suppress(UnauthenticatedError):
            if (key := self.options.admin_key) and ApiKeys([key]).check(authorization) == 0:
                return
        raise UnauthenticatedError(
            "This needs the server's admin key. Send it as `Authorization: Bearer KEY`."
        )

    def check_ready(self) -> None:
        """Raise UnavailableError if the server is loading, stopping or has lost its engine."""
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
    def admin(self) -> Admin:
        return self._parts.admin

    @property
    def model_names(self) -> list[str]:
        """The names that requests may give the base model. Responses and metrics use the first."""
        return _model_names(self.options, self.client)

    def adapter_for(self, model: str | None) -> AdapterRef | None:
        """Return the adapter that `model` names, or None for the base model.

        Call this last: the name may be given to another adapter while a prompt is prepared.
        """
        if not model or model in self.model_names:
            return None
        try:
            return self.client.adapters.get(model)
        except UnknownAdapterError:
            names = self.model_names + [each.name for each in self.client.adapters.list()]
            raise UnknownModelError(
                f"The model {_SHORT.repr(model)} does not exist. Use one of {_SHORT.repr(names)}."
            ) from None

    async def generate[Body](self, endpoint: Endpoint[Body], call: Call[Body]) -> None:
        """Read a request, run it and send its reply. Cancelling this aborts the request.

        It raises the errors of `server.errors` and `types.errors`, even in mid-response.
        """
        # A full queue refuses before the body is read, yet a slow upload holds no place in it.
        self.check_ready()
        self.admin.check_serving()
        self._parts.admissions.check_capacity()
        request = await call.read(endpoint.parse)
        async with self.admit(call.request_id) as admitted:
            if self._tracing is not None:
                headers = {name: value for name in TRACE_HEADERS if (value := call.header(name))}
                admitted.trace = self._tracing.recorder(
                    call.request_id, self.model_names[0], headers
                )
            reply = await _prepare(admitted, request, call)
            del request
            call.release_body()
            self.admin.check_serving()  # again, as an upload or a download may have been long
            if reply.streamed:
                await call.send_stream(admitted, reply, admitted.stream(reply.generations))
            else:
                await admitted.complete(reply.generations)
                await call.send_response(admitted, reply)

    async def compute[Body, T](
        self, parse: Callable[[Body], ParsedRequest[T]], call: Call[Body]
    ) -> T:
        """Return the result of a request that needs only the frontend, such as to tokenize."""
        self.check_ready()
        request = await call.read(parse)
        async with self.admit(call.request_id) as admitted:
            return await _prepare(admitted, request, call)

    def admit(self, request_id: str | None = None) -> AbstractAsyncContextManager[AdmittedRequest]:
        """Take a place in the queue, or refuse at once. `request_id` is only for the log.

        The block may be ended from outside, by EngineError or SlowClientError. So catch errors
        around it, not within it.
        """
        self.check_ready()
        return self._parts.admissions.admit(request_id)

    async def metrics_text(self) -> bytes:
        """Return the metrics in Prometheus's text format, or nothing until the model is loaded."""
        if self._loaded is None:
            return b""
        await asyncio.gather(*(watchdog.refresh() for watchdog in self._loaded.watchdogs))
        return self._loaded.metrics.text()

    async def start(self, client: Client, *, allow_adapter_updates: bool) -> None:
        options, names = self.options, _model_names(self.options, client)
        if reasoning := REASONING_PARSERS.get(options.reasoning_parser or ""):
            client.frontend.use_reasoning_markers(reasoning.opener, reasoning.closer)
        stats = [await client.astats(replica) for replica in client.replicas]
        metrics = Metrics(names[0], client.config, stats)
        self._loaded = _Loaded(
            client,
            ServedAdapters(client, allow_updates=allow_adapter_updates, model_names=names),
            metrics,
            AdmissionController(client, metrics, self._keys, options),
            [
                EngineWatchdog(client, replica, engine, options.step_timeout)
                for replica, engine in enumerate(metrics.engines)
            ],
            Admin(client),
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
            await _until(lambda: not requests, REPORT_ERROR_SECONDS)
        elif requests:
            log.warning("Ending %d requests that are still open", len(requests))
        for request in requests:
            request.interrupt(EngineError(self.why_unhealthy()))
        await _until(lambda: not requests, REPORT_ERROR_SECONDS)
        if self._ticking is not None:
            self._ticking.cancel()

    def close(self) -> None:
        """Send the traces that are left. It blocks, so call it off the event loop."""
        if self._tracing is not None:
            self._tracing.close()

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
            for watchdog in loaded.watchdogs:
                watchdog.tick(TICK_SECONDS)
            loaded.admissions.drop_stalled()
            loaded.admissions.drop_largest()
            for line in lines:
                line.log_if_due()


async def _prepare[T](admitted: AdmittedRequest, request: ParsedRequest[T], call: Call[Any]) -> T:
    lanes = lanes_for(call.size, request.image_urls, request.has_grammar)
    return await admitted.prepare(request.prepare, lanes, call.authorization, request.cache_salt)


def _model_names(options: ServerOptions, client: Client) -> list[str]:
    return list(options.served_model_name) or [client.config.options.model]


async def _until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
