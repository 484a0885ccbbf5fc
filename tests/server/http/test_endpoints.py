"""A new wire format is an endpoint and a route, and gets all the rest from the service."""

import json
from contextlib import closing

import pytest

from jaxllm.frontend import Prompt
from jaxllm.server.endpoint import ParsedRequest
from jaxllm.server.http import routes
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.step import NON_FINITE
from tests.server.calls import metric
from tests.server.harness import wait_for
from tests.server.http.support import JSON, connect, send, served

KEYED = JSON | {"Authorization": "Bearer key"}


class PlainEndpoint:
    def __init__(self, service):
        self._service = service

    def parse(self, body):
        return ParsedRequest(lambda: PlainReply(self._service.frontend, **body.document))

    def error(self, failure):
        return b"error %d" % failure.status

    def stream_error(self, reply, failure):
        return b"event: error %d\n\n" % failure.status


class PlainReply:
    def __init__(self, frontend, length, stream=False):
        params = SamplingParams(max_tokens=length, ignore_eos=True)
        self.generations, self.streamed = [frontend.start(Prompt([7]), params)], stream

    def response(self):
        return (delta.text.encode() for delta in self.generations[0].whole_deltas())

    def stream(self, prompt_index, delta):
        return (b"data: %b\n\n" % letter.encode() for letter in delta.text)

    def end_stream(self):
        return b"event: end\n\n"


@pytest.fixture
def api(reciter_model, monkeypatch, logged):
    monkeypatch.setattr(
        routes, "_endpoints", lambda service, *_: {"/plain": PlainEndpoint(service)}
    )
    with served(reciter_model, api_key=["key"], root_path="/llm") as server:
        yield server


def ask(api, path="/plain", headers=KEYED, **fields):
    response = send(api, "POST", path, json.dumps(fields), headers)
    return response.status, response.text


def test_responses_streams_and_errors_are_all_in_the_endpoints_format(api):
    assert ask(api, length=2) == (200, "ab")
    assert ask(api, length=2, stream=True) == (200, "data: a\n\ndata: b\n\nevent: end\n\n")
    assert ask(api, length=0) == (400, "error 400")
    for path in ("/plain", "/llm/plain"):
        assert ask(api, path, JSON, length=2) == (401, "error 401")
    api.model.script = [NON_FINITE]
    assert ask(api, length=2, stream=True) == (200, "event: error 500\n\n")


def test_the_service_counts_a_new_endpoints_requests_and_aborts_them(api):
    ask(api, length=3)
    assert metric(api, "vllm:generation_tokens_total") == 3
    with closing(connect(api)) as connection, api.model.held():
        connection.request("POST", "/plain", json.dumps({"length": 3}), KEYED)
        wait_for(lambda: any(each.outputs for each in list(api.service._parts.admissions.open)))
        connection.close()
        wait_for(lambda: not api.service._parts.admissions.open)
    assert metric(api, "vllm:request_success_total", finished_reason="abort") == 1
