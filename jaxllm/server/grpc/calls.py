"""The gRPC transport: checks the key, decodes requests, sends replies and maps errors to codes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc.aio import ServicerContext
from grpc_health.v1 import health

from jaxllm.progress import log
from jaxllm.server.adapters import LoraDisabledError, UpdatesForbiddenError
from jaxllm.server.admission.controller import AdmittedRequest
from jaxllm.server.admission.off_loop import SIZE_LIMITS
from jaxllm.server.admission.outputs import OutputCollector
from jaxllm.server.admission.pacing import SLICE_BYTES
from jaxllm.server.endpoint import Reply
from jaxllm.server.errors import OverloadedError, SlowClientError, UnauthenticatedError
from jaxllm.server.grpc.requests import UnknownFieldError
from jaxllm.server.monitoring.access_log import AccessLog
from jaxllm.server.service import Service
from jaxllm.types.errors import (
    AdapterExistsError,
    EngineError,
    GenerationError,
    RequestError,
    UnknownAdapterError,
)
from jaxllm.types.outputs import Delta
from jaxllm.v1 import inference_pb2

ADMIN_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["AdminService"]

# Details travel in a trailer, at up to three bytes for one, and clients drop trailers over 8 KiB.
MAX_DETAILS_BYTES = 1024
MAX_BYTES_OF_ALL_REQUESTS = 2**31
SMALL_REQUEST_BYTES = 2**15  # always finds room

_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownAdapterError: grpc.StatusCode.NOT_FOUND,
    AdapterExistsError: grpc.StatusCode.ALREADY_EXISTS,
    LoraDisabledError: grpc.StatusCode.FAILED_PRECONDITION,
    UpdatesForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    UnknownFieldError: grpc.StatusCode.UNIMPLEMENTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    SlowClientError: grpc.StatusCode.DEADLINE_EXCEEDED,
    GenerationError: grpc.StatusCode.INTERNAL,
    EngineError: grpc.StatusCode.UNAVAILABLE,
}


class GrpcCall:
    """The `Call` of one gRPC request."""

    def __init__(self, context: ServicerContext, message: Message, size: int) -> None:
        self.size = size
        self.response = b""  # of a unary call, which its handler returns
        self._context = context
        self._message = message

    @property
    def authorization(self) -> str | None:
        return self.header("authorization")

    @property
    def request_id(self) -> str | None:
        return self.header("x-request-id")

    async def read[T](self, parse: Callable[[Any], T]) -> T:
        if self.size <= SIZE_LIMITS[0]:
            return parse(self._message)
        return await asyncio.to_thread(parse, self._message)

    def release_body(self) -> None:
        """Do nothing, as gRPC keeps a request until its call ends."""

    async def send_response(self, admitted: AdmittedRequest, reply: Reply) -> None:
        deltas = (delta for each in reply.generations for delta in each.whole_deltas())
        self.response = await _join(admitted, reply.response(), deltas)

    async def send_stream(
        self, admitted: AdmittedRequest, reply: Reply, outputs: OutputCollector
    ) -> None:
        async for updates in outputs:
            for index, delta in updates:
                await self._context.write(
                    await _join(admitted, reply.stream(index, delta), [delta])
                )
        if last := reply.end_stream():
            await self._context.write(last)

    def header(self, name: str) -> str | None:
        return dict(self._context.invocation_metadata() or ()).get(name)


async def _join(
    admitted: AdmittedRequest, pieces: Iterator[bytes], deltas: Iterable[Delta]
) -> bytes:
    """Make one message from its pieces, without holding up other streams."""
    parts: list[bytes] = []

    async def keep(part: bytes) -> None:
        parts.append(part)

    await admitted.write_paced(pieces, keep, deltas)
    if sum(map(len, parts)) <= SLICE_BYTES:
        return b"".join(parts)
    return await asyncio.to_thread(b"".join, parts)  # which lets go of the GIL


type _Method = Callable[[Any, GrpcCall], Awaitable[Message | bytes | None]]


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its message is read. Health needs no key."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._log = AccessLog(service.options)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            metadata = dict(handler_call_details.invocation_metadata or ())
            is_admin = f"{ADMIN_SERVICE.full_name}/" in handler_call_details.method
            check = self._service.check_admin_key if is_admin else self._service.check_key
            try:
                check(metadata.get("authorization"))
            except UnauthenticatedError as error:
                refuse = partial(_refuse, str(error))
                logged = partial(_logged, self._log, handler_call_details.method, refuse)
                return grpc.stream_stream_rpc_method_handler(logged)
        return await continuation(handler_call_details)


class _RequestBudget:
    """Limits the bytes of open calls' requests, which gRPC keeps until the calls end."""

    def __init__(self) -> None:
        self._taken = 0

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        if size > SMALL_REQUEST_BYTES and self._taken + size > MAX_BYTES_OF_ALL_REQUESTS:
            raise OverloadedError(
                f"The server holds {self._taken} bytes of requests, and has no room for this one. "
                "Try again later."
            )
        self._taken += size
        try:
            yield
        finally:
            self._taken -= size


def handler(descriptor: ServiceDescriptor, methods: object, service: Service) -> Any:
    """Build the service's handler.

    Unlike the generated one, it leaves decoding to the call, which can say why that failed.
    """
    handlers, budget, access_log = {}, _RequestBudget(), AccessLog(service.options)
    for method in descriptor.methods:
        request_type = GetMessageClass(method.input_type)
        make = grpc.unary_unary_rpc_method_handler
        if method.server_streaming:
            make = grpc.unary_stream_rpc_method_handler
        call = partial(_call, service, budget, getattr(methods, method.name), request_type)
        handlers[method.name] = make(
            partial(_logged, access_log, f"/{descriptor.full_name}/{method.name}", call),
            response_serializer=_serialized,
        )
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


async def _logged(
    access_log: AccessLog,
    path: str,
    call: Callable[[Any, ServicerContext], Awaitable[Any]],
    data: Any,
    context: ServicerContext,
) -> Any:
    start, peer, code = time.monotonic(), context.peer(), grpc.StatusCode.CANCELLED
    request_id = dict(context.invocation_metadata() or ()).get("x-request-id")
    try:
        response = await call(data, context)
        code = grpc.StatusCode.OK
        return response
    finally:
        access_log.write(
            peer=peer,
            method="gRPC",
            path=path,
            outcome=(context.code() or code).name,
            seconds=time.monotonic() - start,
            request_id=request_id,
        )


async def _call(
    service: Service,
    budget: _RequestBudget,
    method: _Method,
    request_type: type[Message],
    data: bytes,
    context: ServicerContext,
) -> Message | bytes | None:
    try:
        service.check_ready()
        with budget.holding(len(data)):
            message = _decoded(request_type, data)
            return await method(message, GrpcCall(context, message, len(data)))
    except tuple(_STATUS_CODES) as error:
        code = next(_STATUS_CODES[kind] for kind in type(error).mro() if kind in _STATUS_CODES)
        details = str(error)
    except grpc.aio.BaseError:
        return None  # a write found the call already ended, so there is no one to tell
    except Exception:
        log.exception("A gRPC call failed")
        code, details = grpc.StatusCode.INTERNAL, "Unexpected error: see the server's log."
    # Out here the error, and with it the answer, is freed, even if the client never reads this.
    try:
        return await context.abort(code, _shortened(details))
    except grpc.aio.InternalError:  # the client has left first
        raise asyncio.CancelledError from None


def _serialized(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def _decoded(request_type: type[Message], data: bytes) -> Message:
    try:
        return request_type.FromString(data)
    except DecodeError:
        raise RequestError(
            f"The request is no valid {request_type.DESCRIPTOR.full_name}. Its strings must be "
            "UTF-8, and a Struct may nest at most 32 deep."
        ) from None


async def _refuse(details: str, requests: object, context: ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, details)


def _shortened(details: str) -> str:
    data = details.encode(errors="replace")
    if len(data) > MAX_DETAILS_BYTES:  # the cause comes first, and the way out last
        half = (MAX_DETAILS_BYTES - len(" ... ")) // 2
        data = data[:half] + b" ... " + data[-half:]
    return data.decode(errors="ignore")
