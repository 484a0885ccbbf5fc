"""Runs a reply's generations and sends it, whole or as server-sent events."""

from contextlib import suppress

from aiohttp import web

from jaxllm.server.admission import Admitted
from jaxllm.server.errors import SlowClientError
from jaxllm.server.http import errors
from jaxllm.server.http.reply import Reply

MAX_BUFFERED_BYTES = 2**20  # a longer whole answer is sent as it is made, with no Content-Length

_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds tokens back
}


class Sender:
    """Knows how much of a response has left, and so how an error can still be told."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self._response = web.StreamResponse()
        self._between_events = False

    async def send(self, admitted: Admitted, reply: Reply) -> web.StreamResponse:
        if reply.streamed:
            await self._stream(admitted, reply)
        else:
            await self._send_whole(admitted, reply)
        return self._response

    async def fail(self, error: Exception) -> web.StreamResponse:
        if not self._response.prepared:
            return errors.response(error)
        if self._between_events and not isinstance(error, SlowClientError | ConnectionError):
            with suppress(ConnectionError):
                await self._response.write_eof(
                    b"data: %b\n\n%b" % (errors.described(error)[1], _DONE)
                )
        elif self._request.transport is not None:
            self._request.transport.abort()
        return self._response

    async def _send_whole(self, admitted: Admitted, reply: Reply) -> None:
        await admitted.complete(reply.generations)
        response, start = self._response, bytearray()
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
        await admitted.write_paced(reply.whole(), write, deltas)
        if not response.prepared:
            response = self._response = web.Response(body=start, content_type="application/json")
            await response.prepare(self._request)
        await response.write_eof()  # while admitted, so that a stalled client is dropped

    async def _stream(self, admitted: Admitted, reply: Reply) -> None:
        answers, response = admitted.stream(reply.generations), self._response
        response.headers.update(_STREAM_HEADERS)
        await response.prepare(self._request)
        self._between_events = True

        async def write(piece: bytes) -> None:
            self._between_events = piece.endswith(b"\n\n")
            await response.write(piece)

        async for updates in answers:
            await admitted.write_paced(
                reply.events(updates), write, (delta for _, delta in updates)
            )
        self._between_events = False
        await response.write_eof(reply.last_events() + _DONE)
