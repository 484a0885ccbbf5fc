"""The HTTP server: its port, TLS, and the CORS and key checks before every route."""

import logging
import ssl
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from jaxllm.progress import log
from jaxllm.server.http import errors
from jaxllm.server.http.cors import Cors
from jaxllm.server.http.endpoint import KEY_INDEX, authorization_of, request_id_of
from jaxllm.server.http.observer import Observer
from jaxllm.server.http.routes import Routes
from jaxllm.server.network.address import free_addresses, join_host_port, log_listening
from jaxllm.server.network.tls import ssl_context
from jaxllm.server.options import ServerOptions
from jaxllm.server.service import Service
from jaxllm.types.errors import ConfigError

# Longer than load balancers keep a connection, so that they never reuse one that is being closed.
MAX_IDLE_SECONDS = 620.0
_BACKLOG = 4096

# aiohttp would log a traceback for each request that is not HTTP, with its headers in it.
_transport_log = log.getChild("http")
_transport_log.addFilter(
    lambda record: (
        record.levelno > logging.DEBUG
        and not isinstance(
            record.exc_info and record.exc_info[1], HttpProcessingError | web.RequestPayloadError
        )
    )
)


class HttpServer:
    """Listens before the model is loaded, to hold the port and answer health checks."""

    def __init__(self, options: ServerOptions, service: Service) -> None:
        self.addresses: list[str] = []
        self._service = service
        self._cors = Cors(options)
        self._routes = Routes(service)
        observer = Observer(options, self._routes.http_metrics)
        app = web.Application(middlewares=[observer.observe, self._guard])
        app.on_response_prepare.append(self._cors.add_headers)
        if options.enable_request_id_headers:
            app.on_response_prepare.append(_add_request_id)
        # A proxy may strip its prefix or leave it.
        for prefix in {"", options.route_prefix}:
            app.add_routes(self._routes.under(prefix))
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # so a disconnect aborts, even if nothing is being written
            keepalive_timeout=MAX_IDLE_SECONDS,
            auto_decompress=False,  # it would inflate even a refused body, on the event loop
            access_log=None,
            logger=_transport_log,
        )

    @classmethod
    async def listen(cls, options: ServerOptions, service: Service) -> Self:
        ips = free_addresses(options.host, options.port, "--port")
        tls = ssl_context(options)
        self = cls(options, service)
        await self._runner.setup()
        try:
            await self._bind(ips, options.port, tls)
        except ConfigError:
            await self._runner.cleanup()
            raise
        log_listening("HTTP", self.addresses, options, scheme="https://" if tls else "http://")
        return self

    async def stop(self, grace_seconds: float) -> None:
        """Refuse new connections, and end requests that are still open after the grace."""
        for site in self._runner.sites:
            await site.stop()
        if server := self._runner.server:
            server.pre_shutdown()
            await server.shutdown(max(grace_seconds / 2, 0.001))  # it waits twice; 0 is for ever
        await self._runner.cleanup()

    async def _bind(self, ips: list[str], port: int, tls: ssl.SSLContext | None) -> None:
        for ip in ips:
            try:
                await web.TCPSite(self._runner, ip, port, ssl_context=tls, backlog=_BACKLOG).start()
            except OSError as error:
                raise ConfigError(
                    f"Cannot listen on {join_host_port(ip, port)}: {error.strerror}. "
                    "Choose another port with --port; 0 picks a free one."
                ) from None
            port = self._runner.addresses[-1][1]
            self.addresses.append(join_host_port(ip, port))

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if (preflight := self._cors.preflight(request)) is not None:
                return preflight
            if self._routes.admin.owns(request.match_info.handler):
                self._service.check_admin_key(authorization_of(request))
            elif not self._routes.needs_no_key(request.match_info.handler):
                request[KEY_INDEX] = self._service.check_key(authorization_of(request))
            return await handler(request)
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            message = f"{request.path!r} takes {allowed}, not {request.method}."
            response = self._routes.error_response(request, errors.HttpError(405, message))
            response.headers["Allow"] = allowed
            return response
        except web.HTTPNotFound:
            paths = ", ".join(dict.fromkeys(route.path for route in self._routes.under("")))
            message = f"There is no route {request.path!r}. This server has {paths}."
            return self._routes.error_response(request, errors.HttpError(404, message))
        except Exception as error:
            return self._routes.error_response(request, error)


async def _add_request_id(request: web.BaseRequest, response: web.StreamResponse) -> None:
    response.headers["X-Request-Id"] = request_id_of(request)
    response.headers["Request-Id"] = request_id_of(request)  # where Anthropic's SDK looks
