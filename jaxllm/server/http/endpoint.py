"""What an endpoint over HTTP is given, and what it adds to `Endpoint`: its format for errors."""

import uuid
from typing import Any, NamedTuple, Protocol

from aiohttp import web

from jaxllm.server.endpoint import Endpoint
from jaxllm.server.http.errors import Failure, HttpError

REQUEST_ID = web.RequestKey("request_id", str)
MAX_REQUEST_ID_CHARACTERS = 256  # every chunk repeats it

type Json = dict[str, Any]


class JsonRequest(NamedTuple):
    """A decoded JSON body, with the request that it came in."""

    document: Json
    http: web.BaseRequest

    def assign_id(self, from_body: object) -> str:
        """Choose the id for the log and X-Request-Id: the header's, the body's, or a new one."""
        given = self.http.headers.get("X-Request-Id") or from_body or uuid.uuid4().hex
        limit = MAX_REQUEST_ID_CHARACTERS
        if not (type(given) is str and len(given) <= limit and given.isprintable()):
            message = f"request_id and X-Request-Id must be at most {limit} printable characters."
            raise HttpError(400, message, param="request_id")
        self.http[REQUEST_ID] = given
        return given


class HttpEndpoint(Endpoint[JsonRequest], Protocol):
    """A wire format of JSON bodies and server-sent events."""

    def error(self, failure: Failure) -> bytes:
        """Encode the body of an error response."""

    def stream_error(self, failure: Failure) -> bytes:
        """Encode the events that end a stream with an error."""
