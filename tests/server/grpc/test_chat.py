"""Tools and reasoning over gRPC, which must come to what they do over HTTP."""

import json

import httpx
import openai
import pytest
from grpc import StatusCode

from jaxllm.v1 import inference_pb2 as pb
from tests.server.harness import in_process, refused, request
from tests.server.reciter import CONTEXT, reciting

TEMPLATE = "{{ tools | tojson }}{{ messages | tojson }}{{ mood }} {{ tone }}"
SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
TOOL = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
HELLO = [{"role": "user", "content": "Hi"}]
SAID = (
    '<think>Hm.</think>One moment.<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    '<tool_call>{"name": "look", "arguments": {"a": "é}"}}</tool_call>'
)


@pytest.fixture(scope="module")
def server(reciter_model):
    options = {
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "reasoning_parser": "qwen3",
        "default_chat_template_kwargs": {"mood": "calm", "tone": "dry"},
    }
    with (
        reciting(reciter_model, chat_template=TEMPLATE) as client,
        in_process(client, **options) as server,
    ):
        client.reciter.recite(SAID)
        yield server


def chat(messages=HELLO, **fields):
    tools = [TOOL | {"parameters": json.dumps(SCHEMA)}]
    return pb.Chat(messages=messages, **{"tools": tools} | fields)


def test_whole_and_streamed_calls_are_the_same(server):
    asked = request(chat(), n=2)
    deltas = [chunk.delta for chunk in server.stub.GenerateStream(asked)]
    for whole in server.stub.Generate(asked).choices:
        own = [delta for delta in deltas if delta.index == whole.index]
        assert "".join(delta.reasoning for delta in own) == whole.reasoning == "Hm."
        assert "".join(delta.text for delta in own) == whole.text == "One moment."
        assert own[-1].finish_reason == whole.finish_reason == pb.FINISH_REASON_TOOL_CALLS
        assert [json.loads(call.arguments) for call in whole.tool_calls] == [{}, {"a": "é}"}]
        for call in whole.tool_calls:
            first, *rest = (c for delta in own for c in delta.tool_calls if c.index == call.index)
            assert first.id and call.id and first.name == call.name == "look"
            assert not any(piece.id or piece.name for piece in rest)
            assert "".join(piece.arguments for piece in (first, *rest)) == call.arguments


def test_the_choice_of_tools_is_obeyed(server):
    (one,) = server.stub.Generate(request(chat(parallel_tool_calls=False))).choices
    assert len(one.tool_calls) == 1
    (none,) = server.stub.Generate(request(chat(tool_mode=pb.TOOL_MODE_NONE))).choices
    assert "<tool_call>" in none.text and not none.tool_calls and none.reasoning == "Hm."
    assert server.stub.Generate(request("no chat")).choices[0].text == SAID


def test_reasoning_can_be_left_out_with_all_that_shows_it(server):
    asked = request(chat(include_reasoning=False), logprobs=0)
    deltas = [chunk.delta for chunk in server.stub.GenerateStream(asked)]
    for parts in (deltas, server.stub.Generate(asked).choices):
        assert "".join(part.text for part in parts) == "One moment."
        assert not any(part.reasoning or part.token_ids or part.logprobs for part in parts)


def test_a_prompt_is_cut_as_asked(server):
    def seen(max_tokens=1, **fields):
        asked = request([5, 6, 7, 8, 9], max_tokens=max_tokens, prompt_logprobs=0, stop=["<"])
        asked.MergeFrom(pb.GenerateRequest(**fields))
        return [at.token.token_id for at in server.stub.Generate(asked).prompt_logprobs]

    # Nothing predicts the first of the tokens that are kept.
    assert seen(truncate_prompt_tokens=3) == [8, 9]
    assert seen(truncate_prompt_tokens=3, truncation_side=pb.TRUNCATION_SIDE_RIGHT) == [6, 7]
    assert seen(CONTEXT - 2, truncate_prompt_tokens=-1) == [9]
    assert seen(CONTEXT, truncate_prompt_tokens=-1) == [6, 7, 8, 9]
    for wrong in (-2, CONTEXT):
        details = refused(StatusCode.INVALID_ARGUMENT, seen, truncate_prompt_tokens=wrong)
        assert "truncate_prompt_tokens" in details
    refused(StatusCode.UNIMPLEMENTED, seen, truncation_side=99)


def test_a_template_sees_the_same_as_over_http(server):
    call = {"name": "look", "arguments": '{"z": 1}'}
    result = {"role": "tool", "content": "2", "tool_call_id": "c1", "name": "look"}
    turn = {"role": "assistant", "content": ""}
    asked = chat(
        [*HELLO, turn | {"tool_calls": [call | {"id": "c1"}]}, result],
        chat_template_kwargs={"tone": "warm"},
    )
    ids = server.stub.Tokenize(pb.TokenizeRequest(chat=asked)).token_ids
    calls = [{"id": "c1", "type": "function", "function": call}]
    with httpx.Client(trust_env=False) as direct:
        answer = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=direct
        ).chat.completions.create(
            model=server.service.model_names[0],
            messages=[*HELLO, turn | {"tool_calls": calls}, result],
            tools=[{"type": "function", "function": TOOL}],
            max_tokens=1,
            extra_body={"chat_template_kwargs": {"tone": "warm"}, "return_token_ids": True},
        )
    text = server.client.frontend.decode(ids)
    assert text == server.client.frontend.decode(answer.prompt_token_ids)
    assert text.endswith("calm warm") and json.dumps(SCHEMA) in text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"name": "f", "parameters": "{"}]}, "tools[0].parameters"),
        ({"tools": [{"name": "f", "parameters": "[" * 100_000}]}, "tools[0].parameters"),
        ({"tools": [{"name": "f", "parameters": " " * (2**21 + 1)}]}, "at most 2097152"),
        ({"tools": [{"name": "f"}] * 1025}, "at most 1024"),
        ({"tools": [{}]}, "name"),
        ({"tool_name": "absent"}, "'absent'"),
        ({"tools": [], "tool_mode": pb.TOOL_MODE_REQUIRED}, "at least one"),
    ],
)
def test_bad_tools_are_refused(server, fields, cause):
    asked = request(chat(**fields))
    assert cause in refused(StatusCode.INVALID_ARGUMENT, server.stub.Generate, asked)


def test_a_later_tool_mode_and_two_names_for_the_model_are_refused(server):
    refused(StatusCode.UNIMPLEMENTED, server.stub.Generate, request(chat(tool_mode=99)))
    both = pb.GenerateRequest(text="Hi", model="a", adapter="b")
    assert "not both" in refused(StatusCode.INVALID_ARGUMENT, server.stub.Generate, both)
