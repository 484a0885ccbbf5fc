"""Keys, limits, and clients that misbehave, on both protocols. No model is run."""

import ssl
import subprocess
import threading
import urllib.request
import weakref
from shutil import which

import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from jaxllm.server import service
from jaxllm.server.admission import controller, outputs
from jaxllm.types.errors import ConfigError
from jaxllm.v1 import inference_pb2 as pb
from jaxllm.v1.inference_pb2_grpc import InferenceServiceStub
from tests.server.calls import GrpcCall, HttpCall, get, health, metric
from tests.server.harness import PATIENCE, connect, in_process, refused, request, wait_for
from tests.server.reciter import CONTEXT, MAX_NUM_SEQS, alphabet, reciting

ENDLESS = CONTEXT - 10


@pytest.fixture(scope="module")
def client(reciter_model):
    with reciting(reciter_model) as client:
        yield client


@pytest.fixture(autouse=True)
def nothing_is_left_or_logged(client, caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    wait_until_idle(client)


@pytest.fixture
def server(client):
    with in_process(client) as server:
        yield server


def wait_until_idle(client):
    wait_for(lambda: (now := client.stats()).num_running + now.num_waiting == 0)
    assert client.stats().num_free_pages == client.stats().num_pages


def admissions(server):
    return server.service._parts.admissions


def test_a_request_needs_one_of_the_keys(client, call):
    with in_process(client, api_key=["first", "second"]) as server:
        for key in (None, "firs", "first2", "first second"):
            for stream in (True, False):
                status, message = call(server, key=key, stream=stream, max_tokens=1).outcome()
                assert status == 401 and "API key" in message and "first" not in message
        for key in ("first", "second"):
            assert call(server, key=key, max_tokens=3).outcome() == (200, "abc")


def test_only_health_and_metrics_need_no_key(client):
    with in_process(client, api_key=["secret"]) as server:
        assert health(server) and get(server, "/metrics").status == 200
        assert get(server, "/v1/models").status == get(server, "/version").status == 401
        described = pb.DESCRIPTOR.services_by_name["InferenceService"]
        for method in described.methods:
            send = server.channel.unary_stream(f"/{described.full_name}/{method.name}")
            assert send(b"").code() == StatusCode.UNAUTHENTICATED
        reflect = reflection_pb2_grpc.ServerReflectionStub(server.channel).ServerReflectionInfo
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        assert reflect(iter(asked)).code() == StatusCode.UNAUTHENTICATED
        assert list(reflect(iter(asked), metadata=[("authorization", "bearer secret")]))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    (folder / "both.pem").write_bytes(cert.read_bytes() + key.read_bytes())
    return cert


@pytest.mark.parametrize(("cert", "key"), [("cert.pem", "key.pem"), ("both.pem", None)])
def test_a_certificate_covers_both_protocols(client, certificate, cert, key):
    cert, key = (name and str(certificate.with_name(name)) for name in (cert, key))
    with in_process(client, ssl_certfile=cert, ssl_keyfile=key) as server:
        trust = grpc.ssl_channel_credentials(certificate.read_bytes())
        with grpc.secure_channel(server.address, trust, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = InferenceServiceStub(channel).Generate(request("Hi", max_tokens=2))
        assert answer.choices[0].text == "ab"
        refused(StatusCode.UNAVAILABLE, server.stub.Generate, request("Hi"))
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))
        with opener.open(server.url.replace("http", "https") + "/health") as response:
            assert response.status == 200


def test_a_certificate_without_its_key_is_refused(certificate):
    with (
        pytest.raises(ConfigError, match=r"--ssl-certfile.*cert\.pem"),
        in_process(None, ssl_certfile=str(certificate)),
    ):
        pass


def test_a_request_may_use_any_served_model_name(client, call):
    with in_process(client, served_model_name=["one", "two"]) as server:
        for name in ("one", "two", ""):
            assert call(server, model=name, max_tokens=1).outcome() == (200, "a")
        status, message = call(server, model=client.config.options.model).outcome()
        assert status == 404 and "['one', 'two']" in message
        assert server.stub.GetModelInfo(pb.GetModelInfoRequest()).served_names == ["one", "two"]


BAD_REQUESTS = [
    ({"prompt": []}, "prompt"),
    ({"prompt": [259]}, "prompt"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": "", "add_special_tokens": False}, "prompt"),
    ({"logit_bias": {259: 1}}, "logit_bias"),
    ({"stop_token_ids": [259]}, "stop_token_ids"),
    ({"logprobs": 1_000_000}, "logprobs"),
    ({"n": 16385}, "n must"),
    ({"stop": ["x"] * 65}, "stop"),
    ({"stop": ["x" * 1025]}, "stop"),
    ({"structured_outputs": {"regex": "x" * (2**18 + 1)}}, "regex"),
    ({"structured_outputs": {"json": '{"not":' * 65 + "{}" + "}" * 65}}, "at most 64 deep"),
]


def test_bad_requests_name_their_field_and_harm_nobody(client, server, call):
    good = call(server, max_tokens=50)
    with client.reciter.held():
        wait_for(lambda: admissions(server).open)
        for fields, named in BAD_REQUESTS:
            for stream in (True, False):
                status, message = call(server, stream=stream, **fields).outcome()
                assert status == 400 and named in message, fields
    assert good.outcome() == (200, alphabet(50))
    wait_for(lambda: admissions(server).num_taken == 0)


@pytest.mark.parametrize("stream", [True, False])
def test_the_abort_takes_a_few_steps_with_all_middleware_on(client, call, stream, monkeypatch):
    switches = ("allow_credentials", "enable_request_id_headers", "enable_log_requests")
    options = {"api_key": ["key"], "root_path": "/llm", "allowed_origins": ["https://app.example"]}
    with in_process(client, **options, **dict.fromkeys(switches, True)) as server:
        leaving = call(server, stream=stream, key="key", n=3, max_tokens=ENDLESS)
        wait_for(lambda: client.stats().num_running == 3)
        steps, dispatch = [], client.reciter.dispatch
        with client.reciter.held():  # or the count would depend on the speed of the machine
            monkeypatch.setattr(
                client.reciter, "dispatch", lambda p: steps.append(p) or dispatch(p)
            )
            leaving.drop()
            wait_for(lambda: admissions(server).num_taken == 0)
        wait_until_idle(client)
    assert len(steps) <= 3


def test_a_grpc_message_that_cannot_be_decoded_is_refused(server):
    send = server.channel.unary_unary("/jaxllm.v1.InferenceService/Tokenize")
    assert "UTF-8" in refused(StatusCode.INVALID_ARGUMENT, send, b"\x0a\x01\xff")

    def nested(depth):
        asked = pb.TokenizeRequest(chat={"messages": [{"role": "user", "content": "Hi"}]})
        struct = asked.chat.chat_template_kwargs
        for _ in range(depth - 1):
            struct = struct.get_or_create_struct("inner")
        struct["last"] = 1
        return asked.SerializeToString()

    assert send(nested(32))
    assert "32 deep" in refused(StatusCode.INVALID_ARGUMENT, send, nested(40))


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_aborted_running_or_queued(client, server, call, stream, n):
    running = call(server, stream=stream, n=MAX_NUM_SEQS, max_tokens=ENDLESS)
    wait_for(lambda: client.stats().num_running == MAX_NUM_SEQS)
    queued = call(server, stream=stream, n=n, max_tokens=ENDLESS)
    wait_for(lambda: metric(server, "vllm:num_requests_waiting") == n)
    assert metric(server, "vllm:num_requests_running") == MAX_NUM_SEQS
    assert metric(server, "vllm:kv_cache_usage_perc") > 0
    queued.drop()
    wait_for(lambda: client.stats().num_waiting == 0)
    assert client.stats().num_running == MAX_NUM_SEQS
    running.drop()
    wait_until_idle(client)
    aborted = metric(server, "vllm:request_success_total", finished_reason="abort")
    assert aborted == MAX_NUM_SEQS + n
    assert admissions(server).num_taken == 0


def test_at_tenfold_overload_the_admitted_finish_and_health_answers(client):
    places = MAX_NUM_SEQS + 6
    with in_process(client, max_queued_requests=6) as server:
        with client.reciter.held():
            calls = [
                (GrpcCall, HttpCall)[index % 2](server, stream=index % 3 > 0, max_tokens=30)
                for index in range(10 * places)
            ]
            wait_for(lambda: metric(server, "jaxllm:requests_refused_total") == 9 * places)
            assert health(server)
        outcomes = [each.outcome() for each in calls]
        assert outcomes.count((200, alphabet(30))) == places
        refusals = [text for status, text in outcomes if status == 429]
        assert len(refusals) == 9 * places and "--max-queued-requests" in refusals[0]
        assert GrpcCall(server, max_tokens=1).outcome() == (200, "a")


def test_each_of_n_takes_a_place_and_a_refusal_costs_no_preparation(client, call, monkeypatch):
    with in_process(client, max_queued_requests=2) as server, client.reciter.held():
        calls = []
        for n, taken in [(3, 3), (2, 5), (1, 6)]:
            calls.append(call(server, n=n, max_tokens=ENDLESS))
            wait_for(lambda taken=taken: admissions(server).num_taken == taken)
        # A request has its first place before it is tokenized.
        wait_for(lambda: all(each.outputs for each in list(admissions(server).open)))
        monkeypatch.setattr(client.frontend, "encode", None)
        assert call(server).outcome().status == 429
        for each in calls:
            each.drop()


def test_others_are_served_during_a_request_that_is_larger_than_the_queue(client, call):
    with in_process(client, max_queued_requests=2) as server:
        large = call(server, n=2000, max_tokens=20).begun()
        assert call(server, max_tokens=2).outcome() == (200, "ab")
        assert server.stub.Tokenize(pb.TokenizeRequest(text="Hi")).token_ids
        assert admissions(server).num_taken == 3  # it is still under way
        assert client.stats().num_waiting <= 2 * MAX_NUM_SEQS
        large.drop()


@pytest.mark.parametrize("ending", [{"max_tokens": 1}, {"stop": ["b"]}])
def test_a_request_that_is_larger_than_the_queue_is_answered_in_full(client, call, ending):
    with in_process(client, max_queued_requests=2) as server:
        assert call(server, n=31, **ending).outcome() == (200, "a" * 31)
        wait_for(lambda: admissions(server).num_taken == 0)


def test_only_unsent_output_counts_towards_a_requests_limit(server, call, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_BYTES", 50_000)  # 18 tokens with 20 logprobs each
    status, message = call(server, stream=False, logprobs=20, max_tokens=ENDLESS).outcome()
    assert status == 400 and "lower n, max_tokens or logprobs" in message
    unbounded = {"stream": False, "logprobs": 20, "max_tokens": ENDLESS, "stop": ["k"]}
    assert call(server, **unbounded).outcome() == (200, alphabet(10))
    wait_for(lambda: not admissions(server).open)
    streamed = call(server, max_tokens=ENDLESS).begun()
    (admitted,) = admissions(server).open
    with server.client.reciter.held():
        wait_for(lambda: admitted.outputs.num_bytes == 0)
    streamed.drop()


def test_a_stream_keeps_nothing_that_it_has_sent(server, call, monkeypatch):
    started, start = [], server.client.frontend.start

    def keeping(*arguments):
        started.append(start(*arguments))
        return started[0]

    monkeypatch.setattr(server.client.frontend, "start", keeping)
    assert call(server, logprobs=0, max_tokens=5).outcome() == (200, "abcde")
    (choice,) = started[0]._choices
    assert choice.texts == choice.token_ids == choice.logprobs == []


@pytest.mark.slow
def test_the_largest_answer_is_dropped_when_all_outgrow_their_limit(server, call, monkeypatch):
    monkeypatch.setattr(controller, "MAX_BYTES_OF_ALL_ANSWERS", 500_000)
    small = call(server, stream=False, max_tokens=2000)
    status, message = call(server, stream=False, logprobs=20, max_tokens=ENDLESS).outcome()
    assert status == 429 and "the largest" in message
    assert small.outcome() == (200, alphabet(2000))


def test_large_requests_that_arrive_together_cannot_overfill_the_queue(client, call, monkeypatch):
    together, start = threading.Barrier(2), client.frontend.start

    def start_together(*arguments):
        together.wait(PATIENCE)
        return start(*arguments)

    monkeypatch.setattr(client.frontend, "start", start_together)
    with in_process(client, max_queued_requests=2) as server:
        with client.reciter.held():
            calls = [call(server, n=6, max_tokens=1) for _ in range(2)]
            wait_for(lambda: metric(server, "jaxllm:requests_refused_total") == 1)
        assert sorted(each.outcome().status for each in calls) == [200, 429]


def test_large_grpc_requests_share_a_budget_of_bytes(server, monkeypatch):
    monkeypatch.setattr("jaxllm.server.grpc.calls.MAX_BYTES_OF_ALL_REQUESTS", 100_000)
    large = {"stop": ["x" * 1000] * 60, "max_tokens": ENDLESS}
    first = GrpcCall(server, **large).begun()
    assert GrpcCall(server, **large).outcome().status == 429
    assert GrpcCall(server, max_tokens=1).outcome() == (200, "a")
    first.drop()
    wait_for(lambda: GrpcCall(server, **large | {"max_tokens": 1}).outcome() == (200, "a"))


def test_the_operators_max_new_tokens_caps_every_answer(reciter_model, call):
    with (
        reciting(reciter_model, override_generation_config={"max_new_tokens": 3}) as client,
        in_process(client) as server,
    ):
        for asked, text in [(None, "abc"), (2, "ab"), (50, "abc"), (2 * CONTEXT, "abc")]:
            assert call(server, max_tokens=asked).outcome() == (200, text)


def test_a_slow_preparation_holds_up_no_other_request(client, server, call, monkeypatch):
    entered, may_end, encode = threading.Event(), threading.Event(), client.frontend.encode

    def slow(text, **how):
        entered.set()
        assert may_end.wait(PATIENCE)
        return encode(text, **how)

    monkeypatch.setattr(client.frontend, "encode", slow)
    first = call(server, max_tokens=1)
    assert entered.wait(PATIENCE)
    assert call(server, [7], max_tokens=2).outcome() == (200, "ab") and health(server)
    may_end.set()
    assert first.outcome() == (200, "a")


@pytest.fixture
def unread(client, monkeypatch):
    """Starts a stream too large for the transport's buffers, and returns once it is generated."""
    monkeypatch.setattr(client.reciter, "step_seconds", 0)
    monkeypatch.setattr(client.reciter, "script", [7])
    monkeypatch.setitem(client.frontend._tokenizer.pieces, 7, "x" * 20_000)

    def start(call, server):
        before = metric(server, "vllm:generation_tokens_total")
        stalled = call(server, max_tokens=1000).begun()
        wait_for(lambda: metric(server, "vllm:generation_tokens_total") == before + 1000)
        return stalled

    return start


@pytest.fixture
def narrow(client):
    """A server with a gRPC client that buffers little."""
    with (
        in_process(client, max_queued_requests=1) as server,
        connect(server.address, **{"http2.bdp_probe": 0}) as channel,
    ):
        server.stub = InferenceServiceStub(channel)
        yield server


def test_a_slow_reader_holds_no_place_and_loses_nothing(narrow, call, unread):
    stalled = unread(call, narrow)
    assert (len(admissions(narrow).open), admissions(narrow).num_taken) == (1, 0)
    assert call(narrow, max_tokens=1).outcome().status == 200
    status, text = stalled.outcome()
    assert (status, len(text)) == (200, 20_000_000)


@pytest.mark.parametrize("limit", ["time", pytest.param("number", marks=pytest.mark.slow)])
def test_readers_that_have_stopped_are_dropped(narrow, call, unread, monkeypatch, limit):
    monkeypatch.setattr(service, "TICK_SECONDS", 0.02)
    stalled = unread(call, narrow)
    held = weakref.ref(next(iter(admissions(narrow).open)).outputs._exchange._generations[0])
    if limit == "time":
        monkeypatch.setattr(controller, "MAX_STALL_SECONDS", 0)
    else:
        monkeypatch.setattr(admissions(narrow), "num_places", 0)
    wait_for(lambda: not admissions(narrow).open)
    wait_for(lambda: held() is None)
    assert metric(narrow, "jaxllm:slow_clients_dropped_total") == 1
    assert stalled.outcome().status in ("cut off", StatusCode.DEADLINE_EXCEEDED)


def test_a_dropped_reader_may_then_vanish(narrow, call, unread, monkeypatch):
    stalled = unread(call, narrow)
    monkeypatch.setattr(controller, "MAX_STALL_SECONDS", 0)
    wait_for(lambda: not admissions(narrow).open)
    monkeypatch.setattr(controller, "MAX_STALL_SECONDS", PATIENCE)
    stalled.drop()
    assert call(narrow, max_tokens=1).outcome().status == 200
