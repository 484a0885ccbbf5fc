"""Logs and counts each HTTP request, however it ends."""

import asyncio
import time

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from jaxllm.server.http.endpoint import request_id_of
from jaxllm.server.http.errors import CLIENT_LEFT, FAILURE
from jaxllm.server.monitoring.access_log import AccessLog
from jaxllm.server.monitoring.http_metrics import HttpMetrics
from jaxllm.server.options import ServerOptions

_PROBES = ("/health", "/ping", "/metrics", "/version")
_SERVERS_OWN_WORDS = (429, 503)  # other errors may quote the request


class Observer:
    def __init__(self, options: ServerOptions, metrics: HttpMetrics) -> None:
        self._log, self._metrics = AccessLog(options), metrics
        self._prefix = options.route_prefix

    @web.middleware
    async def observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        start = time.monotonic()
        try:
            response = await handler(request)
        except asyncio.CancelledError:
            self._record(request, web.StreamResponse(status=CLIENT_LEFT), start)
            raise
        self._record(request, response, start)
        return response

    def _record(self, request: web.Request, response: web.StreamResponse, start: float) -> None:
        seconds, resource = time.monotonic() - start, request.match_info.route.resource
        route = self._without_prefix(resource.canonical) if resource else "none"
        if route in _PROBES:
            return
        status, outcome = response.status, str(response.status)
        if (failure := response.get(FAILURE)) is not None:
            if failure.status != status:  # the response had begun
                status, outcome = failure.status, f"{status}, then {failure.status}"
            if detail := failure.message if status in _SERVERS_OWN_WORDS else failure.param:
                outcome += f" ({detail!r})"
        method = request.method if request.method in hdrs.METH_ALL else "OTHER"
        sizes = request.content_length or 0, response.content_length or 0
        self._metrics.record(method, route, status, seconds, sizes)
        self._log.write(
            peer=request.remote,
            method=method,
            path=route if resource else request.path,
            outcome=outcome,
            seconds=seconds,
            request_id=request_id_of(request),
        )

    def _without_prefix(self, path: str) -> str:
        return path.removeprefix(self._prefix) if path.startswith(f"{self._prefix}/") else path
