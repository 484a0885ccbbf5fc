"""Errors in OpenAI's shape, with the status that its clients act on."""

import json

from aiohttp import web

from jaxllm.frontend.encoding import PromptTooLongError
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
    """A refusal that only this protocol has, or one that can name the field at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


_STATUSES: dict[type, int] = {
    RequestError: 400,
    UnauthenticatedError: 401,
    UpdatesForbiddenError: 403,
    UnknownAdapterError: 404,
    OverloadedError: 429,
    GenerationError: 500,
    EngineError: 503,
}
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def described(error: Exception) -> tuple[int, bytes]:
    """A status and a line of JSON. An error that nobody expected is told only to the log."""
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
    kind = _TYPES.get(status, "BadRequestError")
    fields = {"message": message, "type": kind, "param": param, "code": status}
    return status, json.dumps({"error": fields}).encode()  # which also escapes lone surrogates


def response(error: Exception) -> web.Response:
    status, body = described(error)
    return web.Response(
        status=status, body=body, content_type="application/json", headers=_HEADERS.get(status)
    )
