"""What an operator sees of requests: the access log, HTTP metrics, traces and profiles."""

import json
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from jaxllm import progress
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import NON_FINITE
from tests.server.harness import ROOT, in_process, refused, request, serving, wait_for
from tests.server.http.support import CHAT, COMPLETIONS, HELLO, JSON, connect, post, send, served

KEYED = JSON | {"Authorization": "Bearer hidden-key"}


@pytest.fixture
def lines():
    """The log's lines at INFO, with times and new ids made equal."""
    found, handler, level = [], logging.Handler(), progress.log.level
    handler.emit = lambda record: found.append(
        re.sub(r"\d+\.\d{3} s|[0-9a-f]{32}|(?<=127\.0\.0\.1:)\d+", "X", record.getMessage())
    )
    progress.log.addHandler(handler)
    progress.log.setLevel(logging.INFO)
    yield found
    progress.log.removeHandler(handler)
    progress.log.setLevel(level)


def ask(server, path=COMPLETIONS, headers=KEYED, **fields):
    body = {"prompt": "hidden prompt", "max_tokens": 2} | fields
    return send(server, "POST", path, json.dumps(body), headers)


def test_every_request_leaves_a_line_and_a_count_and_none_of_its_text(reciter_model, lines):
    options = {"root_path": "/llm", "disable_access_log_for_endpoints": "/a, /tokenize"}
    with served(reciter_model, api_key=["hidden-key"], **options) as server:
        lines.clear()
        for quiet in ("/health", "/ping", "/metrics"):
            assert send(server, "GET", quiet).status == 200
        ask(server, "/tokenize")
        ask(server, f"/llm{COMPLETIONS}?hidden", KEYED | {"X-Request-Id": "mine"})
        ask(server, headers=JSON)
        ask(server, suffix="hidden suffix", request_id="too late")
        ask(server, "/no%0Aroute")
        with closing(connect(server)) as connection, server.model.held():
            connection.request("POST", COMPLETIONS, '{"prompt": "hidden"}', KEYED)
            wait_for(lambda: server.service._parts.admissions.open)
            connection.close()
            wait_for(lambda: "499" in lines[-1])
        metadata = [("authorization", KEYED["Authorization"]), ("x-request-id", "call")]
        server.stub.Generate(request("hidden", max_tokens=1), metadata=metadata)
        refused(grpc.StatusCode.UNAUTHENTICATED, server.stub.Generate, request("hidden"))
        wait_for(lambda: "UNAUTHENTICATED" in lines[-1])
        server.model.script = [NON_FINITE]
        ask(server, stream=True)
        metrics = send(server, "GET", "/metrics").text
    http, call = f"127.0.0.1 POST '{COMPLETIONS}':", "gRPC '/jaxllm.v1.InferenceService/Generate':"
    assert [line for line in lines if "127.0.0.1" in line] == [
        f"{http} 200 in X, request 'mine'",
        f"{http} 401 in X, request 'X'",
        f"{http} 400 ('suffix') in X, request 'X'",
        r"127.0.0.1 POST '/no\nroute': 404 in X, request 'X'",
        f"{http} 499 in X, request 'X'",
        f"ipv4:127.0.0.1:X {call} OK in X, request 'call'",
        f"ipv4:127.0.0.1:X {call} UNAUTHENTICATED in X",
        f"{http} 200, then 500 in X, request 'X'",
    ]
    assert "hidden" not in "".join(lines) + metrics
    counted = r'http_requests_total{handler="(.*)",method="POST",status="(.*)"} (\d+)'
    assert sorted(re.findall(counted, metrics)) == [
        ("/tokenize", "2xx", "1"),
        (COMPLETIONS, "2xx", "1"),
        (COMPLETIONS, "4xx", "3"),
        (COMPLETIONS, "5xx", "1"),
        ("none", "4xx", "1"),
    ]


def test_the_id_that_a_client_gets_is_the_one_in_the_log(reciter_model, caplog, monkeypatch):
    monkeypatch.setattr(progress.log, "propagate", True)
    with served(reciter_model, enable_request_id_headers=True) as server:
        caplog.set_level(logging.INFO, "jaxllm")
        for response in (ask(server), ask(server, "/absent")):
            wait_for(lambda: repr(response.headers["X-Request-Id"]) in caplog.text)  # noqa: B023


def test_invocations_is_a_chat_or_a_completion_and_needs_the_key(reciter_model):
    with served(reciter_model, api_key=["hidden-key"]) as server:
        assert send(server, "POST", "/ping").status == 200
        assert ask(server, "/invocations").json["choices"][0]["text"] == "ab"
        chat = ask(server, "/invocations", prompt=None, messages=HELLO).json
        assert chat["choices"][0]["message"]["content"] == "ab"
        for path in ("/invocations", "/start_profile", "/stop_profile"):
            ask(server, path, JSON).refused(401)
        assert "--profiler-config" in ask(server, "/start_profile").refused(403)["message"]


def test_the_dashboard_queries_only_metrics_that_the_server_has(reciter_model):
    with served(reciter_model) as server:
        ask(server)
        served_names = set(re.findall(r"^[\w:]+", send(server, "GET", "/metrics").text, re.M))
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        names = set(re.findall(r"([\w:]+)[{\[]", target["expr"]))
        assert names and names <= served_names


@contextmanager
def collecting():
    """Yield the address of an OTLP collector, and the list of the spans that it gets."""
    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
            spans.extend(span for scope in scopes for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", spans
    finally:
        server.stop(0)


def test_each_answer_is_a_span_under_its_callers(reciter_model, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    trace_id, parent_id = "ab" * 16, "cd" * 8
    parent = {"traceparent": f"00-{trace_id}-{parent_id}-01", "x-request-id": "mine"}
    with collecting() as (url, spans), served(reciter_model, otlp_traces_endpoint=url) as server:
        ask(server, headers=JSON | parent)
        server.stub.Generate(request("hidden prompt", max_tokens=2), metadata=[*parent.items()])
        server.model.script = [NON_FINITE]
        post(server, CHAT, messages=HELLO)
    *answered, failed = spans
    assert len(answered) == 2 and "hidden" not in str(spans)
    for span in answered:
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace_id, parent_id)
        values = {each.key.removeprefix("gen_ai."): each.value for each in span.attributes}
        assert (span.name, values["request.id"].string_value) == ("llm_request", "mine")
        assert values["usage.prompt_tokens"].int_value == len("hidden prompt") + 1
        assert values["usage.completion_tokens"].int_value == 2
        first, last = (values[f"latency.{name}"] for name in ("time_to_first_token", "e2e"))
        assert 0 < first.double_value <= last.double_value
    assert failed.status.code == failed.status.STATUS_CODE_ERROR and not failed.parent_span_id


def test_traces_without_the_extra_stop_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ConfigError, match="otel"), in_process(None, otlp_traces_endpoint="unused"):
        pass


def test_a_long_phase_logs_its_count(lines, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.01)
    with progress.phase("Warming up", 40, "program") as advance:
        advance(1)
        advance(2)
        wait_for(lambda: lines[-1].endswith("at program 3 of 40"))


@pytest.mark.parametrize(
    "config",
    [
        {"profiler": "cuda"},
        {"profiler": "torch"},
        {"torch_profiler_dir": "traces"},
        {"profiler": "torch", "torch_profiler_dir": "traces", "max_iterations": 5},
    ],
    ids=str,
)
def test_a_profile_that_cannot_be_made_is_refused(config):
    with pytest.raises(ConfigError, match="--profiler-config"):
        ServerOptions(profiler_config=config)


@pytest.mark.slow
def test_a_profile_holds_the_steps_between_its_start_and_its_stop(model, tmp_path):
    config = json.dumps({"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")})
    with serving(tmp_path, model, "--profiler-config", config) as server:
        assert "could not stop" in post(server.ready(), "/stop_profile").refused()["message"]
        assert post(server, "/start_profile").status == 200
        assert "could not start" in post(server, "/start_profile").refused()["message"]
        assert ask(server).status == post(server, "/stop_profile").status == 200
        assert ask(server).status == 200
    [trace] = (tmp_path / "traces").rglob("*.xplane.pb")
    assert b"jit_forward" in trace.read_bytes()
