"""One request on either protocol, so that a test can ask the same of both."""

import http.client
import json
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import PATIENCE, request

_TWINS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.INTERNAL: 500,
    grpc.StatusCode.UNAVAILABLE: 503,
}


class Outcome(NamedTuple):
    status: object  # HTTP's, or its twin
    text: str  # the answer, or the error's message


class GrpcCall:
    def __init__(self, server, prompt="Hi", *, stream=True, key=None, model="", **sampling):
        special = sampling.pop("add_special_tokens", None)
        asked = request(prompt, **sampling)
        asked.MergeFrom(type(asked)(model=model, add_special_tokens=special))
        send = server.stub.GenerateStream if stream else server.stub.Generate.future
        metadata = [("authorization", f"Bearer {key}")] if key else None
        self._call = send(asked, metadata=metadata, timeout=PATIENCE)
        self._stream, self._texts = stream, []

    def begun(self):
        self._texts.append(next(self._call).delta.text)
        return self

    def outcome(self):
        try:
            if not self._stream:
                return Outcome(200, self._call.result().choices[0].text)
            return Outcome(200, "".join([*self._texts, *(each.delta.text for each in self._call)]))
        except grpc.RpcError as error:
            return Outcome(_TWINS.get(error.code(), error.code()), error.details())

    def drop(self):
        self._call.cancel()


class HttpCall:
    def __init__(self, server, prompt="Hi", *, stream=True, key=None, **fields):
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        body = json.dumps({"prompt": prompt, "stream": stream, **fields})
        self._connection = _connect(server)
        self._connection.request("POST", "/v1/completions", body, headers)
        self._stream, self._response, self._lines = stream, None, []

    def begun(self):
        self._response = self._connection.getresponse()
        self._lines.append(self._response.readline())
        return self

    def outcome(self):
        try:
            response = self._response or self._connection.getresponse()
            lines = [*self._lines, *response.read().splitlines()]
        except (http.client.IncompleteRead, ConnectionError) as error:
            return Outcome("cut off", str(error))
        finally:
            self._connection.close()
        lines = [line.removeprefix(b"data: ") for line in lines if line.strip()]
        events = [json.loads(line) for line in lines if line != b"[DONE]"]
        if error := events[-1].get("error"):
            assert response.status in (200, error["code"])
            return Outcome(error["code"], error["message"])
        return Outcome(response.status, "".join(each["choices"][0]["text"] for each in events))

    def drop(self):
        self._connection.sock.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def _connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)


def get(server, path):
    connection = _connect(server)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return Outcome(response.status, response.read().decode())
    finally:
        connection.close()


def health(server):
    """Return whether the server is healthy, checking that both protocols agree."""
    answers = get(server, "/health").status, server.health()
    assert answers in ((200, "SERVING"), (503, "NOT_SERVING"))
    return answers[0] == 200


def samples(server):
    families = text_string_to_metric_families(get(server, "/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(server, name, **labels):
    (value,) = (
        sample.value
        for sample in samples(server)
        if sample.name == name and labels.items() <= sample.labels.items()
    )
    return value
