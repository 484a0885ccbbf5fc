"""What stands before the routes, and what happens to a connection."""

import json
import random
import socket
import subprocess
from contextlib import ExitStack, closing

import openai
import pytest

from jaxllm.server.http import body
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.routes import Routes
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import NON_FINITE
from tests.server.harness import in_process, wait_for
from tests.server.http.support import (
    CHAT,
    COMPLETIONS,
    HELLO,
    JSON,
    connect,
    curl,
    openai_client,
    post,
    received,
    send,
    served,
)
from tests.server.reciter import tokens

ORIGIN = "https://app.example"


def test_the_key_guards_all_but_health_and_metrics_under_either_path(reciter_model, logged):
    with served(reciter_model, api_key=["one", "two"], root_path="/llm/") as api:
        for prefix in ("", "/llm"):
            for route in Routes(api.service).under(prefix):
                is_open = route.path.removeprefix(prefix) in ("/health", "/ping", "/metrics")
                assert send(api, route.method, route.path).status == (200 if is_open else 401)
            with openai_client(api.url + prefix, "two") as client:
                assert client.completions.create(model="m", prompt="Hi").choices
        send(api, "GET", "/health/../v1/models").refused(401)
        send(api, "GET", "/version", headers={"Authorization": b"Bearer \xff"}).refused(401)
        with pytest.raises(openai.AuthenticationError, match="key is wrong"):
            api.openai.models.list()


def test_curl_is_answered_over_tls(reciter_model, tmp_path, logged):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    with served(reciter_model, ssl_certfile=str(certificate), ssl_keyfile=str(key)) as api:
        url = api.url.replace("http:", "https:") + COMPLETIONS
        assert "[DONE]" in curl(url, "--cacert", certificate, prompt="Hi", stream=True)
        with pytest.raises(ConnectionError):
            send(api, "GET", "/health")


def test_a_port_that_is_taken_stops_the_start(api):
    port = int(api.url.rpartition(":")[2])
    with pytest.raises(ConfigError, match="--port"), in_process(None, port=port, grpc_port=0):
        pass


def preflight(api, origin=ORIGIN, method="POST", headers="Authorization, Content-Type"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return send(api, "OPTIONS", CHAT, headers={"Origin": origin} | asked)


def test_any_page_may_call_by_default(api):
    assert preflight(api).headers["Access-Control-Allow-Headers"] == "authorization, content-type"
    for text in ('{"prompt": "Hi", "stream": true}', "{"):
        response = send(api, "POST", COMPLETIONS, text, JSON | {"Origin": ORIGIN})
        assert response.headers["Access-Control-Allow-Origin"] == "*"


def test_cors_allows_only_what_is_listed_and_asks_for_no_key():
    allowed = {
        "allowed_origins": [ORIGIN],
        "allowed_methods": ["POST"],
        "allowed_headers": ["Authorization"],
    }
    with in_process(None, api_key=["key"], allow_credentials=True, **allowed) as api:
        status, headers, _ = preflight(api)
        assert (status, headers["Vary"]) == (200, "Origin")
        assert headers["Access-Control-Allow-Origin"] == ORIGIN
        assert headers["Access-Control-Allow-Credentials"] == "true"
        stranger = preflight(api, origin="https://other.example")
        assert "--allowed-origins" in stranger.refused()["message"]
        assert "Access-Control-Allow-Origin" not in stranger.headers
        assert "--allowed-methods" in preflight(api, method="PUT").refused()["message"]
        assert "--allowed-headers" in preflight(api, headers="X-Other").refused()["message"]


def test_while_the_model_loads_only_the_version_and_metrics_answer(logged):
    with in_process(None) as api:
        for route in Routes(api.service).under(""):
            response = send(api, route.method, route.path.replace("{id}", "a"), "{}")
            if route.path in ("/version", "/metrics"):
                assert response.status == 200
            else:
                assert response.status == 503 and "loading" in response.json["error"]["message"]


def test_a_wrong_path_method_or_protocol_is_told_without_a_traceback(api):
    assert CHAT in send(api, "POST", "/v1/moderations").refused(404)["message"]
    wrong = send(api, "GET", CHAT)
    assert wrong.refused(405) and wrong.headers["Allow"] == "POST"
    assert send(api, "GET", "/health", headers={"Long": "a" * 9000}).status == 400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_reads_alike_however_it_was_saved(api, encoding):
    text = '{\r\n"prompt": "é"\r\n}\r\n'
    response = send(api, "POST", "/tokenize", text.encode(encoding))
    assert response.json["tokens"][1:] == tokens("é")


@pytest.mark.parametrize(
    "data, headers, status, named",
    [
        (b"", JSON, 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', JSON, 400, "not valid JSON"),
        (b'{"seed": ' + b"9" * 9999 + b"}", JSON, 400, "not valid JSON"),
        (b"[]", JSON, 400, "JSON object"),
        (b"{}", {"Content-Type": "text/plain"}, 400, "Content-Type"),
        (b"{}", JSON | {"Content-Encoding": "gzip"}, 415, "Content-Encoding"),
        (b"[" * 100_000, JSON, 400, "nest at most 128"),
        (b"[" + b"[]," * 2**19, JSON, 413, "objects and arrays"),
        (b"[" + b"0," * 2**22, JSON, 413, "values"),
        (b"", JSON | {"Content-Length": str(2**26 + 1)}, 413, str(2**26)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_body_is_refused(api, data, headers, status, named):
    assert named in send(api, "POST", COMPLETIONS, data, headers).refused(status)["message"]


def test_the_size_limit_holds_for_a_body_that_hides_its_size(api, monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 1000)
    for size, status in [(1000, 200), (1001, 413)]:
        data = b'{"prompt": "Hi"}'.ljust(size)
        assert send(api, "POST", COMPLETIONS, iter([data])).status == status


def test_nesting_is_measured_outside_strings_wherever_a_block_ends(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr(body, "_BLOCK", rng.randrange(20, 200))
        document, depth = [], body.MAX_NESTING + rng.randrange(2)
        for _ in range(depth - 1):
            noise = "".join(rng.choices('\\\\""[]{}\n', k=rng.randrange(6)))
            document = rng.choice([[noise, document], {noise: document}])
        data = json.dumps(document).encode()
        if depth == body.MAX_NESTING:
            body._check_structure(data)
        else:
            with pytest.raises(HttpError):
                body._check_structure(data)


def test_stalled_uploads_have_bounded_memory_and_time_and_delay_nobody(reciter_model, monkeypatch):
    budget = body.BodyBudget(free=150_000)
    monkeypatch.setattr("jaxllm.server.http.routes.BodyBudget", lambda: budget)
    large = b'{"prompt": "Hi"}'.ljust(100_000)
    with served(reciter_model) as api, closing(connect(api)) as stalled:
        stalled.request("POST", COMPLETIONS, large, JSON | {"Content-Length": "200000"})
        wait_for(lambda: budget.free == 50_000)
        send(api, "POST", COMPLETIONS, large).refused(429)
        assert post(api, COMPLETIONS, prompt="Hi").status == 200
        monkeypatch.setattr(body, "MAX_SILENCE_SECONDS", 0.01)
        stalled.send(b" ")
        received(stalled).refused(408)
        monkeypatch.undo()
        assert send(api, "POST", COMPLETIONS, large).status == 200
        assert budget.free == 150_000


def test_an_abandoned_upload_frees_its_bytes(reciter_model, monkeypatch, logged):
    budget = body.BodyBudget(free=10)
    monkeypatch.setattr("jaxllm.server.http.routes.BodyBudget", lambda: budget)
    with served(reciter_model) as api:
        with closing(connect(api)) as connection:
            connection.request("POST", COMPLETIONS, b"{", JSON | {"Content-Length": "9"})
            wait_for(lambda: budget.free == 9)
        wait_for(lambda: budget.free == 10)


def test_a_full_queue_refuses_before_the_body_has_come(reciter_model):
    with served(reciter_model, {"max_num_seqs": 1}, max_queued_requests=1) as api:
        text = json.dumps({"prompt": "Hi", "max_tokens": 90_000, "stream": True})
        with ExitStack() as stack:
            for _ in range(api.service._parts.admissions.num_places):
                busy = stack.enter_context(closing(connect(api)))
                busy.request("POST", COMPLETIONS, text, JSON)
                assert stack.enter_context(busy.getresponse()).status == 200
            response = send(api, "POST", COMPLETIONS, b"", JSON | {"Content-Length": "99"})
    assert response.refused(429)["type"] == "RateLimitError" and response.headers["Retry-After"]


def test_a_default_that_would_fail_every_chat_stops_the_start(reciter_model):
    with (
        pytest.raises(ConfigError, match=r"--default-chat-template-kwargs.*'tokenize'"),
        served(reciter_model, default_chat_template_kwargs={"tokenize": False}),
    ):
        pass


def test_the_operator_may_add_usage_and_request_ids_to_every_answer(reciter_model):
    flags = {"enable_force_include_usage": True, "enable_request_id_headers": True}
    with served(reciter_model, **flags) as api:
        text = '{"prompt": "Hi", "stream": true, "request_id": "other"}'
        response = send(api, "POST", COMPLETIONS, text, JSON | {"X-Request-Id": "mine"})
        assert send(api, "GET", "/nowhere").headers["X-Request-Id"]
        unnamed = send(api, "POST", COMPLETIONS, '{"prompt": "Hi", "stream": true}', JSON)
    assert unnamed.events[0]["id"] == f"cmpl-{unnamed.headers['X-Request-Id']}"
    assert response.headers["X-Request-Id"] == "mine"
    assert all(chunk["usage"] and chunk["id"] == "cmpl-mine" for chunk in response.events)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path, fields, running, waiting",
    [
        (COMPLETIONS, {"prompt": "Hi"}, 1, 0),
        (COMPLETIONS, {"prompt": ["Hi", "Ho"], "n": 3}, 4, 2),
        (CHAT, {"messages": HELLO, "n": 3}, 3, 0),
    ],
)
def test_a_disconnect_aborts(api, path, fields, running, waiting, stream):
    def load():
        stats = api.client.stats()
        return stats.num_running, stats.num_waiting

    free_pages = api.client.stats().num_free_pages
    before = api.client.stats().num_steps
    with closing(connect(api)) as connection:
        text = json.dumps(fields | {"max_tokens": 4000, "stream": stream})
        connection.request("POST", path, text, JSON)
        wait_for(lambda: load() == (running, waiting))
        connection.sock.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: load() == (0, 0))
    assert api.client.stats().num_steps - before < 4000
    wait_for(lambda: api.client.stats().num_free_pages == free_pages)


def test_a_failure_in_the_middle_of_a_stream_is_an_error_event(api):
    api.model.script = [*tokens("ab"), NON_FINITE]
    text = ""
    with pytest.raises(openai.APIError, match="NaN"):
        for chunk in api.openai.chat.completions.create(model="m", messages=HELLO, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "ab"
    error = post(api, COMPLETIONS, prompt="Hi").refused(500)
    assert post(api, COMPLETIONS, prompt="Hi", stream=True).events[-1] == {"error": error}
    assert post(api, COMPLETIONS, prompt="Hi", max_tokens=2).status == 200
