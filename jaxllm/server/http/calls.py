"""The HTTP transport: reads a JSON body, and sends a reply whole or as server-sent events."""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

from aiohttp import web

from jaxllm.server.admission.controller import AdmittedRequest
from jaxllm.server.admission.outputs import OutputCollector
from jaxllm.server.endpoint import Reply
from jaxllm.server.errors import SlowClientError
from jaxllm.server.http import errors
from jaxllm.server.http.body import Body, BodyBudget
from jaxllm.server.http.endpoint import REQUEST_ID, HttpEndpoint, JsonRequest, authorization_of

MAX_BUFFERED_BYTES = 2**20  # a longer whole answer is sent as it is made, with no Content-Length

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds tokens back
}


class HttpCall:
    """The `Call` of one HTTP request. Leaving its `with` releases the body."""

    def __init__(self, request: web.BaseRequest, budget: BodyBudget) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._body = Body(budget)
        self._reply: Reply | None = None  # of a stream
        self._between_events = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_body()

    @property
    def authorization(self) -> str | None:
        return authorization_of(self._request)

    @property
    def request_id(self) -> str | None:
        return self._request.get(REQUEST_ID)

    def header(self, name: str) -> str | None:
        return self._request.headers.get(name)

    @property
    def size(self) -> int:
        return self._request.content.total_bytes

    async def read[T](self, parse: Callable[[JsonRequest], T]) -> T:
        await self._body.read(self._request)
        return await self._body.parse(lambda document: parse(JsonRequest(document, self._request)))

    def release_body(self) -> None:
        self._body.close()

    async def send_error(self, endpoint: HttpEndpoint, error: Exception) -> None:
        """Report an error in the way that is still open: a status, an event, or a reset."""
        if not self.response.prepared:
            self.response = errors.response(error, endpoint.error)
            return
        has_left = isinstance(error, SlowClientError | ConnectionError)
        failure = (
            errors.Failure(errors.CLIENT_LEFT, "", None) if has_left else errors.describe(error)
        )
        self.response[errors.FAILURE] = failure
        if self._between_events and not has_left:
            assert self._reply is not None
            events = endpoint.stream_error(self._reply, failure)
            with suppress(ConnectionError):
                await self.response.write_eof(events)
        elif self._request.transport is not None:
            self._request.transport.abort()

    async def send_response(self, admitted: AdmittedRequest, reply: Reply) -> None:
        response, start = self.response, bytearray()
        response.content_type = "application/json"

        async def write(piece: bytes) -> None:
            if response.prepared:
                await response.write(piece)
                return
            start.extend(piece)
            if len(start) > MAX_BUFFERED_BYTES:
                await response.prepare(self._request)
                await response.write(bytes(start))

        deltas = (delta for each in reply.generations for delta in each.whole_deltas())
        await admitted.write_paced(reply.response(), write, deltas)
        if not response.prepared:
            response = self.response = web.Response(body=start, content_type="application/json")
            await response.prepare(self._request)
        await response.write_eof()  # while admitted, so that a stalled client is dropped

    async def send_stream(
        self, admitted: AdmittedRequest, reply: Reply, outputs: OutputCollector
    ) -> None:
        response, self._reply = self.response, reply
        response.headers.update(_STREAM_HEADERS)
        await response.prepare(self._request)
        self._between_events = True

        async def write(piece: bytes) -> None:
            self._between_events = piece.endswith(b"\n\n")
            await response.write(piece)

        async for updates in outputs:
            pieces = (piece for update in updates for piece in reply.stream(*update))
            await admitted.write_paced(pieces, write, (delta for _, delta in updates))
        self._between_events = False
        await response.write_eof(reply.end_stream())
