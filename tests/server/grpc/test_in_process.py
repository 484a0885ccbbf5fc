"""The gRPC server on a thread of this process, where the engine's statistics can be read."""

import json
import math
import re

import grpc
import pytest
from grpc import StatusCode

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.v1 import inference_pb2 as pb
from jaxllm.v1 import inference_pb2_grpc
from tests.server.harness import (
    CONTEXT,
    MAX_NUM_SEQS,
    connect,
    in_process,
    refused,
    request,
    wait_for,
)

POISON = 5
LONG = CONTEXT - 10
TEMPLATE = (
    "{% if complain %}{{ raise_exception('Not this: ' + messages[0].content + ' Sorry.') }}"
    "{% endif %}{{ messages[0].content }} {{ times }} {{ tags | join('+') }}"
)


def poison(model):
    model.get_input_embeddings().weight[POISON] = math.nan


@pytest.fixture(scope="module")
def client(tiny):
    options = EngineOptions(
        model=tiny(edit=poison, max_position_embeddings=CONTEXT),
        chat_template=TEMPLATE,
        max_num_seqs=MAX_NUM_SEQS,
        max_num_batched_tokens=16,
    )
    with Client.in_thread(Frontend(resolve(options)), warm_up=True) as client:
        yield client


@pytest.fixture(scope="module")
def address(client):
    with in_process(client) as server:
        yield server.address


@pytest.fixture
def stub(address, caplog):
    with connect(address) as channel:
        yield inference_pb2_grpc.InferenceServiceStub(channel)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def endless(**sampling):
    return request("Go on", max_tokens=LONG, logit_bias={50: 100}, **sampling)


def assert_aborted(client, before):
    stats = wait_for(lambda: (now := client.stats()).num_running + now.num_waiting == 0 and now)
    assert before.num_steps < stats.num_steps < before.num_steps + LONG
    wait_for(lambda: client.stats().num_free_pages == stats.num_pages)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("streamed", [True, False])
def test_cancelling_frees_the_pages(client, stub, streamed, n):
    before = client.stats()
    call = (stub.GenerateStream if streamed else stub.Generate.future)(endless(n=n))
    wait_for(lambda: client.stats().num_running == n)
    assert client.stats().num_free_pages < before.num_pages
    call.cancel()
    assert_aborted(client, before)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_deadline_frees_the_pages(client, stub, streamed):
    before = client.stats()
    call, timeout = stub.GenerateStream if streamed else stub.Generate.future, 0.05
    while client.stats().num_steps == before.num_steps:  # until one lives to reach the engine
        assert call(endless(n=3), timeout=timeout).code() == StatusCode.DEADLINE_EXCEEDED
        timeout *= 2
    assert_aborted(client, before)


def test_a_queued_request_is_dropped(client, stub):
    before = client.stats()
    running = stub.GenerateStream(endless(n=MAX_NUM_SEQS))
    wait_for(lambda: client.stats().num_running == MAX_NUM_SEQS)
    queued = stub.GenerateStream(endless(n=3))
    wait_for(lambda: client.stats().num_waiting == 3)
    queued.cancel()
    wait_for(lambda: client.stats().num_waiting == 0)
    assert client.stats().num_running == MAX_NUM_SEQS
    running.cancel()
    assert_aborted(client, before)


def test_a_dropped_connection_frees_the_pages(client, address):
    before = client.stats()
    with connect(address) as channel:
        stream = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(endless())
        next(stream)
    assert_aborted(client, before)


def test_a_request_that_fails_while_running_is_internal(stub):
    for call in (stub.GenerateStream, stub.Generate.future):
        assert call(request([10, POISON], n=2)).code() == StatusCode.INTERNAL
    assert stub.Generate(request([10, 11], max_tokens=1)).usage.completion_tokens == 1


def test_template_variables_keep_their_json_types(client, stub):
    chat = pb.Chat(
        messages=[{"role": "user", "content": "Hi"}],
        chat_template_kwargs={"times": 3, "tags": ["a", "b"], "complain": False},
    )
    ids = stub.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids
    assert client.frontend.decode(ids) == "Hi 3 a+b"


def test_details_that_quote_the_user_still_fit_a_trailer(stub):
    chat = pb.Chat(
        messages=[{"role": "user", "content": "🦒\r\n%" * 20000}],
        chat_template_kwargs={"complain": True},
    )
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(request(chat))
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT
    assert "Not this: 🦒" in caught.value.details()
    assert len(caught.value.details().encode()) <= 1024


FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-[ab]"}, "[0-9]{3}-[ab]"),
        ({"choice": {"values": ["yes", "no"]}}, "yes|no"),
        ({"grammar": 'root ::= "<" [xy] ">"'}, "<[xy]>"),
        ({"json": json.dumps(FLAG), "disable_any_whitespace": True}, r'\{"ok": ?(true|false)\}'),
    ],
)
def test_structured_outputs_are_enforced(stub, constraint, pattern):
    asked = request("Say", structured_outputs=constraint, seed=1, max_tokens=50)
    (choice,) = stub.Generate(asked).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == pb.FINISH_REASON_STOP
    assert "".join(chunk.delta.text for chunk in stub.GenerateStream(asked)) == choice.text


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [({"json": '{"type": "nope"}'}, "nope"), ({"json_object": False}, "one of"), ({}, "one of")],
)
def test_a_bad_constraint_is_refused(stub, constraint, cause):
    asked = request("Say", structured_outputs=constraint)
    assert cause in refused(StatusCode.INVALID_ARGUMENT, stub.Generate, asked)


def test_a_named_tool_is_called_by_its_schema(stub):
    tools = [{"name": "other"}, {"name": "flag", "parameters": json.dumps(FLAG)}]
    chat = pb.Chat(messages=[{"role": "user", "content": "Hi"}], tools=tools, tool_name="flag")
    (call,) = stub.Generate(request(chat, seed=1, max_tokens=500)).choices[0].tool_calls
    assert call.name == "flag" and json.loads(call.arguments) in ({"ok": True}, {"ok": False})
