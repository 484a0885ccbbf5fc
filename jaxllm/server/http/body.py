"""Reads a request's body and parses it, within limits that keep one client from stalling others."""

import asyncio
import codecs
import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from jaxllm.server.admission.off_loop import OffLoop, lanes_for
from jaxllm.server.errors import OverloadedError
from jaxllm.server.http.errors import HttpError

MAX_BODY_BYTES = 64 * 2**20
MAX_BYTES_OF_ALL_BODIES = 2**31
SMALL_BODY_BYTES = 2**15  # always finds room
MAX_NESTING = 128
# An empty array takes 20 times its bytes.
MAX_VALUES = 2**22
MAX_CONTAINERS = 2**19
MAX_SILENCE_SECONDS = 60.0  # between two parts of a body

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_BLOCK = 2**20
_MOST_LEVELS_IN_PIECES = 4  # each reads the text again
_OPENS_AN_OBJECT = re.compile(rb"\s*\{")
_OPENS_A_LIST_OF_NUMBERS = re.compile(rb"\[\s*[-\d]")


@dataclass
class BodyBudget:
    """The bytes left for request bodies, which count until their prompts are prepared."""

    free: int = MAX_BYTES_OF_ALL_BODIES
    parsing: OffLoop = field(default_factory=OffLoop)


class Body:
    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._parts: deque[bytes] = deque()
        self._size = 0

    async def read(self, request: web.BaseRequest) -> None:
        if request.content_type != "application/json":
            raise HttpError(400, "The body must be JSON, sent with Content-Type: application/json.")
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise HttpError(415, "The body must not be compressed. Leave out Content-Encoding.")
        _check_size(request.content_length or 0)
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(MAX_SILENCE_SECONDS):
                    self._add(await request.content.readany())
        except TimeoutError:
            raise HttpError(
                408, f"The body stopped after {self._size} bytes, for {MAX_SILENCE_SECONDS:g} s."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise HttpError(400, "The body is cut off, or its chunks are malformed.") from None

    async def parse[T](self, then: Callable[[dict[str, Any]], T]) -> T:
        """Decode the JSON, once, and return `then` of it. Both run off the loop if it is large."""
        parts, self._parts = self._parts, deque()

        def work() -> T:
            return then(_parse(parts))

        if self._size <= SMALL_BODY_BYTES:
            return work()
        return await self._budget.parsing.run(work, lanes_for(self._size))

    def close(self) -> None:
        self._budget.free += self._size
        self._parts, self._size = deque(), 0

    def _add(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        self._budget.free -= len(part)
        _check_size(self._size)  # a chunked one does not tell its size
        if self._budget.free < 0 and self._size > SMALL_BODY_BYTES:
            raise OverloadedError(
                f"The server holds {MAX_BYTES_OF_ALL_BODIES} bytes of requests' bodies, which is "
                "its limit. Try again later."
            )


def _parse(parts: deque[bytes]) -> dict[str, Any]:
    """Decode a JSON object from `parts`, which it empties as it goes."""
    encoding = json.detect_encoding(b"".join(islice(filter(None, parts), 4)))
    data = bytearray()
    try:
        for text in codecs.iterdecode((parts.popleft() for _ in range(len(parts))), encoding):
            data += text.encode()
        _check_structure(data)
        if not _OPENS_AN_OBJECT.match(data):
            msgspec.json.decode(data, type=msgspec.Raw)  # it may not even be JSON
            raise HttpError(400, 'The body must be a JSON object, such as {"prompt": "Hello"}.')
        return _decode(memoryview(data), _MOST_LEVELS_IN_PIECES)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None


def _decode(data: memoryview, levels: int) -> Any:
    """Decode large JSON in pieces, down to a depth of `levels`.

    A call to msgspec holds the GIL throughout, but skips values six times as quickly as it makes
    them.
    """
    decode = msgspec.json.decode
    if len(data) > _BLOCK and levels:
        if _OPENS_AN_OBJECT.match(data):
            members = decode(data, type=dict[str, msgspec.Raw])
            return {name: _decode(memoryview(raw), levels - 1) for name, raw in members.items()}
        if _OPENS_A_LIST_OF_NUMBERS.match(data):
            return _numbers(bytes(data))
        if data[:1] == b"[":
            items = decode(data, type=list[msgspec.Raw])
            return [_decode(memoryview(raw), levels - 1) for raw in items]
    return decode(data)


def _numbers(array: bytes) -> list[Any]:
    """Decode a valid JSON array in pieces, cut at commas if it holds only numbers."""
    if any(array.find(mark, 1) > 0 for mark in b'"[{'):
        return msgspec.json.decode(array)
    numbers, start = [], 1
    while (end := array.find(b",", start + _BLOCK // 4)) > 0:
        numbers += msgspec.json.decode(b"[%b]" % array[start:end])
        start = end + 1
    numbers += msgspec.json.decode(b"[" + array[start:])
    return numbers


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(
            413,
            f"The body may have at most {MAX_BODY_BYTES} bytes. Split it into several requests.",
        )


def _check_structure(data: bytes | bytearray) -> None:
    if len(data) <= MAX_VALUES and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    quoted = escaped = False
    depth = containers = commas = 0
    for start in range(0, len(data), _BLOCK):
        block = (b"\\" * escaped + data[start : start + _BLOCK]).replace(b"\\\\", b"")
        escaped = block.endswith(b"\\")
        marks = np.frombuffer(block.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        marks = marks[np.logical_xor.accumulate(quotes) == quoted]  # outside strings
        quoted ^= bool(np.count_nonzero(quotes) % 2)
        opens = (marks == ord("[")) | (marks == ord("{"))
        steps = opens.astype(np.int32) - ((marks == ord("]")) | (marks == ord("}")))
        if depth + steps.cumsum().max(initial=0) > MAX_NESTING:
            raise HttpError(400, f"The body may nest at most {MAX_NESTING} objects and arrays.")
        depth += int(steps.sum())
        containers += int(np.count_nonzero(opens))
        commas += int(np.count_nonzero(marks == ord(",")))
        if containers > MAX_CONTAINERS or commas >= MAX_VALUES:
            raise HttpError(
                413,
                f"The body may hold at most {MAX_VALUES} values, and {MAX_CONTAINERS} objects and "
                "arrays. Split it into several requests.",
            )
