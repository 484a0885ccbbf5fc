"""The rules on tokens, and priorities, reach the engine from every protocol."""

import json

import pytest

from jaxllm.v1 import inference_pb2 as pb
from tests.server.harness import in_process
from tests.server.http.support import JSON, Scorer, engine_for, send
from tests.server.reciter import tokens

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
}
RULES = {"allowed_token_ids": tokens("abc"), "bad_words": ["cc"], "thinking_token_budget": 7}


@pytest.fixture(scope="module")
def server(reciter_model):
    model = Scorer()
    with (
        engine_for(reciter_model, lambda *_, **__: model, scheduling_policy="priority") as client,
        in_process(client, reasoning_parser="qwen3", served_model_name=["m"]) as server,
    ):
        server.model = model
        yield server


def assert_reached(server):
    request = server.model.requests[-1]
    rules, encode = request.rules, server.client.frontend.encode
    assert (request.priority, rules.allowed_token_ids) == (-4, tokens("abc"))
    assert tokens("cc") in rules.bad_words and tokens(" cc") in rules.bad_words
    assert rules.thinking.tokens == 7
    assert rules.thinking.ending == encode("</think>", add_special_tokens=False)


@pytest.mark.parametrize("path", BODIES)
def test_over_http(server, path):
    body = json.dumps(BODIES[path] | RULES | {"priority": -4, "model": "m"})
    response = send(server, "POST", path, body, JSON)
    assert response.status == 200, response.text
    assert_reached(server)


def test_over_grpc(server):
    server.stub.Generate(
        pb.GenerateRequest(text="Hi", priority=-4, sampling=RULES | {"max_tokens": 2})
    )
    assert_reached(server)


@pytest.mark.parametrize("field", [*RULES, "priority"])
@pytest.mark.parametrize("value", ["x", 2**70, -(2**70), [2**70], [None], ["\ud800"], {}, 1.5])
def test_a_malformed_field_gets_400(server, field, value):
    body = json.dumps(BODIES["/v1/completions"] | {field: value})
    assert send(server, "POST", "/v1/completions", body, JSON).status == 400
