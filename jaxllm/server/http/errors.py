"""Maps errors to HTTP statuses. Each endpoint encodes the body in its own format."""

from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from jaxllm.frontend.tokenizer.encoding import PromptTooLongError
from jaxllm.progress import log
from jaxllm.server.adapters import UpdatesForbiddenError
from jaxllm.server.errors import OverloadedError, UnauthenticatedError, UnknownModelError
from jaxllm.types.errors import (
    EngineError,
    GenerationError,
    JaxllmError,
    RequestError,
    UnknownAdapterError,
)

MAX_MESSAGE_CHARACTERS = 4096


class HttpError(JaxllmError):
    """An error that only HTTP has, or one that can name the field at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class Failure(NamedTuple):
    """What a client is told about an error."""

    status: int
    message: str
    param: str | None  # the field at fault


FAILURE = web.ResponseKey("failure", Failure)  # with which a response ended
CLIENT_LEFT = 499  # as nginx has it. Only the log and the metrics see it.

_STATUSES: dict[type, int] = {
    RequestError: 400,
    UnauthenticatedError: 401,
    UpdatesForbiddenError: 403,
    UnknownAdapterError: 404,
    OverloadedError: 429,
    GenerationError: 500,
    EngineError: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def describe(error: Exception) -> Failure:
    """Return what to tell the client. An unexpected error's details go only to the log."""
    message, param = str(error), "model" if isinstance(error, UnknownModelError) else None
    if isinstance(error, PromptTooLongError):
        param = "input_tokens"
    status = next((_STATUSES[kind] for kind in type(error).mro() if kind in _STATUSES), None)
    if isinstance(error, HttpError):
        status, param = error.status, error.param
    elif status is None:
        log.error("An HTTP request failed", exc_info=error)
        status, message = 500, "Unexpected error: see the server's log."
    if len(message) > MAX_MESSAGE_CHARACTERS:  # the cause comes first, and the way out last
        half = MAX_MESSAGE_CHARACTERS // 2
        message = f"{message[:half]} ... {message[-half:]}"
    return Failure(status, message, param)


def response(error: Exception, encode: Callable[[Failure], bytes]) -> web.Response:
    failure = describe(error)
    response = web.Response(
        status=failure.status,
        body=encode(failure),
        content_type="application/json",
        headers=_HEADERS.get(failure.status),
    )
    response[FAILURE] = failure
    return response
