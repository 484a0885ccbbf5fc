"""The gRPC server: its port, its limits, health and reflection."""

import asyncio
from typing import Self

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxllm.progress import log
from jaxllm.server.grpc import calls
from jaxllm.server.grpc.admin import AdminService
from jaxllm.server.grpc.servicer import InferenceService
from jaxllm.server.network.address import free_addresses, join_host_port, log_listening
from jaxllm.server.network.tls import grpc_credentials
from jaxllm.server.options import ServerOptions
from jaxllm.server.service import Service
from jaxllm.types.errors import ConfigError
from jaxllm.v1 import inference_pb2

MAX_REQUEST_BYTES = 64 * 2**20
MAX_STREAMS_PER_CONNECTION = 4096
_MAX_PENDING_CALLS = 65536
# gRPC cancels a call that arrives just as it stops, which is when clients retry what has failed.
_LINGER_SECONDS = 0.5

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]
_TRANSPORT_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port in silence
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    "grpc.max_send_message_length": -1,
    "grpc.max_concurrent_streams": MAX_STREAMS_PER_CONNECTION,
    # By default gRPC cancels calls at random once 1,000 have arrived ahead of the event loop.
    "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
    "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
    # Clients may ping as often as they like.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # The server's own pings find clients that vanished, whose requests are then aborted.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
}


class GrpcServer:
    """Listens before the model is loaded, to hold the port and answer health checks."""

    def __init__(self, service: Service) -> None:
        self.addresses: list[str] = []
        self._service = service
        self._has_served = False
        offered: list[tuple[ServiceDescriptor, object]] = [(_SERVICE, InferenceService(service))]
        if service.options.enable_admin_api:
            offered.append((calls.ADMIN_SERVICE, AdminService(service)))
        self._server = grpc.aio.server(
            handlers=[calls.handler(each, methods, service) for each, methods in offered],
            interceptors=[calls.KeyCheck(service)],
            options=list(_TRANSPORT_OPTIONS.items()),
        )
        self._health = health.aio.HealthServicer()
        self._health_updates: set[asyncio.Task[None]] = set()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [each.full_name for each, _ in offered]
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    @classmethod
    async def listen(cls, options: ServerOptions, service: Service) -> Self:
        credentials = grpc_credentials(options)
        self = cls(service)
        try:
            self._bind(options.host, options.grpc_port, credentials)
        except ConfigError:
            if options.grpc_port_is_named:
                raise
            # The default is among the ports that the system hands to outgoing connections.
            self._bind(options.host, 0, credentials)
            log.warning(
                "gRPC's default port, %d, is busy, so it takes a free one. --grpc-port names "
                "another, and --no-grpc turns gRPC off.",
                options.grpc_port,
            )
        service.on_health_change(self._health_changed)
        await self._update_health()
        await self._server.start()
        log_listening("gRPC", self.addresses, options)
        return self

    async def stop(self, grace_seconds: float) -> None:
        """Refuse new calls, and end those that are still open after the grace."""
        await self._health.enter_graceful_shutdown()
        if self._has_served:
            await asyncio.sleep(_LINGER_SECONDS)
        await self._server.stop(grace_seconds)

    def _bind(self, host: str, port: int, credentials: grpc.ServerCredentials | None) -> None:
        for ip in free_addresses(host, port, "--grpc-port"):
            address = join_host_port(ip, port)
            try:
                if credentials is None:
                    port = self._server.add_insecure_port(address)
                else:
                    port = self._server.add_secure_port(address, credentials)
            except RuntimeError:
                raise ConfigError(
                    f"Cannot listen on {address}: another program has taken the port. Choose "
                    "another with --grpc-port; 0 picks a free one."
                ) from None
            self.addresses.append(join_host_port(ip, port))

    def _health_changed(self) -> None:
        update = asyncio.create_task(self._update_health())
        self._health_updates.add(update)  # the loop keeps no task alive
        update.add_done_callback(self._health_updates.discard)

    async def _update_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, _SERVICE.full_name):
            unhealthy = self._service.why_unhealthy()
            self._has_served |= not unhealthy
            await self._health.set(name, statuses.NOT_SERVING if unhealthy else statuses.SERVING)
