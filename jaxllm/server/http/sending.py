"""Runs a reply's generations and sends it, whole or as server-sent events."""

import asyncio
from contextlib import suppress

from aiohttp import web

from jaxllm.server.admission import Admitted
from jaxllm.server.errors import SlowClientError
from jaxllm.server.http import errors
from jaxllm.server.http.reply import Reply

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
        self._authorization = request.headers.get("Authorization")
        self._response = web.StreamResponse()
        self._in_stream = False

    async def send(self, admitted: Admitted, reply: Reply) -> web.StreamResponse:
        if reply.streamed:
            await self._stream(admitted, reply)
        else:
            await admitted.complete(reply.generations, self._authorization)
            body = (
                await asyncio.to_thread(reply.whole) if reply.is_whole_costly() else reply.whole()
            )
            self._response = web.Response(body=body, content_type="application/json")
            await self._response.prepare(self._request)
            await self._response.write_eof()  # while admitted, so that a stalled client is dropped
        return self._response

    async def fail(self, error: Exception) -> web.StreamResponse:
        if not self._response.prepared:
            return errors.response(error)
        if self._in_stream and not isinstance(error, SlowClientError | ConnectionError):
            with suppress(ConnectionError):
                await self._response.write_eof(
                    b"data: %b\n\n%b" % (errors.described(error)[1], _DONE)
                )
        elif self._request.transport is not None:
            self._request.transport.abort()
        return self._response

    async def _stream(self, admitted: Admitted, reply: Reply) -> None:
        answers, response = admitted.stream(reply.generations, self._authorization), self._response
        response.headers.update(_STREAM_HEADERS)
        await response.prepare(self._request)
        self._in_stream = True
        async for updates in answers:
            if reply.is_costly(updates):
                events = await asyncio.to_thread(reply.events, updates)
            else:
                events = reply.events(updates)
            if events:
                await response.write(events)
        self._in_stream = False
        await response.write_eof(reply.last_events() + _DONE)
