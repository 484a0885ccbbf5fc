"""What OpenAI's endpoints have in common: the checks on fields, and the format of errors."""

import json
from abc import ABC, abstractmethod

from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http.endpoint import Json, JsonRequest
from jaxllm.server.http.errors import Failure
from jaxllm.server.http.openai import fields
from jaxllm.server.http.openai.reply import DONE
from jaxllm.server.service import Service

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def encode_error(failure: Failure) -> bytes:
    status, message, param = failure
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    error = {"message": message, "type": kind, "param": param, "code": status}
    return json.dumps({"error": error}).encode()  # which also escapes lone surrogates


class OpenAIEndpoint(ABC):
    """The `HttpEndpoint` that completions and chat completions build on."""

    def __init__(self, service: Service, checker: fields.FieldChecker) -> None:
        self._service = service
        self._checker = checker

    def parse(self, body: JsonRequest) -> ParsedRequest[Reply]:
        with self._checker.checking(body.document) as document:
            fields.refuse_misnamed(document)
            document["request_id"] = body.assign_id(document.get("request_id"))
            return self.take_fields(document)

    def error(self, failure: Failure) -> bytes:
        return encode_error(failure)

    def stream_error(self, reply: Reply, failure: Failure) -> bytes:
        return b"data: %b\n\n%b" % (encode_error(failure), DONE)

    @abstractmethod
    def take_fields(self, document: Json) -> ParsedRequest[Reply]:
        """Move this endpoint's fields out of the document."""
