"""What an endpoint over HTTP is given, and what it adds to `Endpoint`: its format for errors."""

import uuid
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from aiohttp import web

from jaxllm.server.endpoint import Endpoint, ParsedRequest, Reply
from jaxllm.server.http.errors import Failure, HttpError

REQUEST_ID = web.RequestKey("request_id", str)
KEY_INDEX = web.RequestKey[int | None]("key_index")  # among the server's API keys
MAX_REQUEST_ID_CHARACTERS = 256  # every chunk repeats it

type Json = dict[str, Any]


def authorization_of(request: web.BaseRequest) -> str | None:
    """Return the Authorization header, or else Anthropic's x-api-key in that form."""
    key = request.headers.get("x-api-key")
    return request.headers.get("Authorization") or (key and f"Bearer {key}")


def request_id_of(request: web.BaseRequest) -> str:
    """Return the id that `assign_id` chose, or else a valid header's, or else a new one."""
    if REQUEST_ID not in request:
        given = request.headers.get("X-Request-Id", "")
        request[REQUEST_ID] = given if given and given.isprintable() else uuid.uuid4().hex
    return request[REQUEST_ID]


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

    def stream_error(self, reply: Reply, failure: Failure) -> bytes:
        """Encode the events that end a reply's stream with an error."""


@runtime_checkable
class CountingEndpoint(HttpEndpoint, Protocol):
    """An endpoint with a second route, which only counts the tokens of a request's prompt."""

    COUNT_PATH: ClassVar[str]  # after the endpoint's own

    def parse_count(self, body: JsonRequest) -> ParsedRequest[bytes]: ...
