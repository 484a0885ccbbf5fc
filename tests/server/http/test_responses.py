"""/v1/responses through the `openai` package. The model's tokens are scripted."""

import itertools
import json
from functools import partial

import openai
import pydantic
import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.responses.store import ResponseStore, Stored
from jaxllm.types.step import NON_FINITE
from tests import harmony
from tests.server.agents import CITY, KEY, OTHER_KEY, agent_server, calling, named_events
from tests.server.http.support import JSON, send
from tests.server.reciter import tokens

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
KEYED = JSON | {"Authorization": f"Bearer {KEY}"}


def post(server, **fields):
    return send(server, "POST", "/v1/responses", json.dumps(fields), KEYED)


def whole(server, **fields):
    return server.openai.responses.create(model="m", **fields)


def streamed(server, **fields):
    """Stream with the SDK's helper, and check that the events add up to the last one."""
    with server.openai.responses.stream(model="m", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].item.id, own[-1].item.id) == (item.id, item.id)
        assert "".join(getattr(event, "delta", "") for event in own) == said(item)[1]
    return response


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def said(item):
    if item.type in ("message", "reasoning"):
        return item.type, "".join(part.text for part in item.content)
    return item.name, item.arguments if item.type == "function_call" else item.input


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"Sun {call.arguments}"}
        for call in calls
    ]


@both_ways
@pytest.mark.parametrize("history", ["stored", "sent", "referred to"])
def test_a_tool_loop_gives_the_model_its_own_turns_back_and_hits_the_cache(agents, ask, history):
    oslo, rome, bern = (calling("weather", city=city) for city in ("Oslø", "Rome", "Bern"))
    lines = [f"<think>Both.</think>Wait.{oslo}{rome}", f"<think>One\nmore</think>{bern}", "Sunny."]
    agents.model.will_say(*lines)
    items, answers, previous = [{"role": "user", "content": f"{history} {ask}?"}], [], {}
    while not answers or results(answers[-1]):
        answer = ask(agents, instructions="Be brief.", input=items, tools=[WEATHER], **previous)
        answers.append(answer)
        if history == "stored":
            items, previous = [], {"previous_response_id": answer.id}
        elif history == "sent":
            items += answer.output
        else:
            items += [{"type": "item_reference", "id": item.id} for item in answer.output]
        items += results(answer)

    assert list(map(said, answers[0].output)) == [
        ("reasoning", "Both."),
        ("message", "Wait."),
        ("weather", '{"city": "Oslø"}'),
        ("weather", '{"city": "Rome"}'),
    ]
    assert (answers[2].output_text, answers[2].status) == ("Sunny.", "completed")
    first, second, third = agents.prompts()
    assert first.count("Be brief.") == third.count("Be brief.") == 1
    assert second.startswith(f'{first}{lines[0]}</s><|turn|>tool:Sun {{"city": "Oslø"}}')
    assert third.startswith(second + lines[1])
    for before, after in itertools.pairwise(answers):
        assert after.usage.input_tokens_details.cached_tokens > before.usage.input_tokens
    usage = answers[1].usage
    assert usage.output_tokens == len(lines[1]) + 1
    assert usage.output_tokens_details.reasoning_tokens == len("<think>One\nmore")


@both_ways
def test_harmony_channels_become_items_and_go_back_as_channels(harmony_model, logged, ask):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.weather<|message|>{"city":"Oslo"}<|call|>'
    with agent_server(harmony_model, {"max_model_len": 4096}) as server:
        final = "<|channel|>final<|message|>Sun.<|return|>"
        server.model.will_say(harmony.tokens(thought + call), harmony.tokens(final))
        ask = partial(ask, server, tools=[WEATHER], reasoning={"effort": "high"})
        first = ask(input="Oslo?")
        second = ask(input=results(first), previous_response_id=first.id)
        prompt = server.prompts()[1]
    assert list(map(said, first.output)) == [("reasoning", "Hm."), ("weather", '{"city":"Oslo"}')]
    assert first.usage.output_tokens_details.reasoning_tokens == len(
        harmony.tokens("<|channel|>analysis<|message|>Hm.")
    )
    assert second.output_text == "Sun."
    assert "Reasoning: high" in prompt and thought in prompt
    assert "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Sun" in prompt


@both_ways
def test_custom_and_namespaced_tools_are_called_under_the_clients_names(agents, ask):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "PATCH.*"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "maps", "description": "Places.", "tools": [WEATHER]},
    ]
    line = calling("patch", input='a\n"b"') + calling("maps__weather", city="Rome")
    agents.model.will_say(line, "Done.")
    answer = ask(agents, input="Go.", tools=tools)
    patch, weather = answer.output
    assert (patch.type, patch.input) == ("custom_tool_call", 'a\n"b"')
    assert (weather.namespace, weather.name) == ("maps", "weather")
    done = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"}
    ask(agents, input=[done], tools=tools, previous_response_id=answer.id)
    prompt = agents.prompts()[1]
    assert "PATCH.*" in prompt and "Places." in prompt
    assert f"{line}</s><|turn|>tool:Patched" in prompt


@both_ways
def test_a_named_tool_is_forced(agents, ask):
    agents.model.will_say('{"city":"Rome"}')
    choice = {"type": "function", "name": "weather"}
    answer = ask(
        agents, input="Go.", tools=[WEATHER], tool_choice=choice, reasoning={"effort": "none"}
    )
    assert list(map(said, answer.output)) == [("weather", '{"city":"Rome"}')]
    assert agents.model.requests[0].constraint is not None


def test_text_format_constrains_the_answer(agents):
    class Place(pydantic.BaseModel):
        city: str

    agents.model.will_say('{"city":"Rome"}')
    parse = agents.openai.responses.parse
    answer = parse(model="m", input="Where?", text_format=Place, reasoning={"effort": "none"})
    assert answer.output_parsed == Place(city="Rome")
    assert agents.model.requests[0].constraint is not None


@both_ways
def test_a_response_that_is_cut_off_is_incomplete_and_so_is_its_call(agents, ask):
    agents.model.will_say(line := "Wait." + calling("weather", city="Rome"))
    answer = ask(agents, input="Go.", tools=[WEATHER], max_output_tokens=line.index("Rome"))
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in answer.output] == ["completed", "incomplete"]


def test_reasoning_comes_back_through_encrypted_content_alone(agents):
    agents.model.will_say("<think>Hé.</think>Yes")
    thought, message = whole(agents, input="Hi", include=["reasoning.encrypted_content"]).output
    bare = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    whole(agents, input=[bare, message, {"role": "user", "content": "More"}])
    assert "<think>Hé.</think>Yes" in agents.prompts()[1]


def test_later_instructions_stay_in_their_place(agents):
    turns = [("developer", "First"), ("user", "Hi"), ("assistant", "Yes"), ("developer", "Later")]
    items = [{"role": role, "content": text} for role, text in turns]
    answer = whole(agents, input=items, instructions="Top")
    [prompt] = agents.prompts()
    assert "system:Top\n\nFirst</s>" in prompt and "Yes</s><|turn|>user:Later" in prompt
    count = agents.openai.responses.input_tokens.count(model="m", input=items, instructions="Top")
    assert count.input_tokens == answer.usage.input_tokens


def test_nothing_of_one_key_is_found_with_another(agents):
    answer = whole(agents, input="A secret. " * 20)
    own, other = agents.openai.responses, agents.openai.with_options(api_key=OTHER_KEY).responses
    for attempt in (
        partial(other.retrieve, answer.id),
        partial(other.delete, answer.id),
        partial(other.create, model="m", input="Hi", previous_response_id=answer.id),
        partial(other.create, model="m", input=[{"id": answer.output[0].id}]),
        partial(other.input_tokens.count, model="m", previous_response_id=answer.id),
    ):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            attempt()
    again = other.create(model="m", input="A secret. " * 20)
    assert again.usage.input_tokens_details.cached_tokens == 0
    assert own.retrieve(answer.id) == answer
    own.delete(answer.id)
    for gone in (answer, whole(agents, input="Hi", store=False)):
        with pytest.raises(openai.NotFoundError):
            own.retrieve(gone.id)


def test_a_full_store_drops_the_least_used_of_the_key_that_holds_the_most():
    entry = Stored(b"[]", b" " * 1000)
    store = ResponseStore(3 * entry.size)
    for owner, name in [(0, "quiet"), (1, "used"), (1, "unused")]:
        store.put(owner, name, entry)
    store.get(1, "used", "id")
    store.put(1, "new", entry)
    store.put(0, "huge", Stored(b"[]", b" " * store.max_bytes))
    assert store.get(0, "quiet", "id") == store.get(1, "used", "id") == store.get(1, "new", "id")
    for owner, name in [(1, "unused"), (0, "huge")]:
        with pytest.raises(HttpError):
            store.get(owner, name, "id")


@pytest.mark.parametrize("before", ["", "Well"])
def test_a_failure_in_a_stream_is_a_failed_response_and_an_error(agents, before):
    agents.model.will_say([*tokens(before), NON_FINITE])
    first, *_, failed, error = named_events(post(agents, input="Hi", stream=True))
    assert (first["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["message"] == error["message"] != ""
    with pytest.raises(openai.APIError, match=error["message"][:20]):
        streamed(agents, input="Hi")


@pytest.mark.parametrize(
    ("given", "param", "words"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]", "runs no tool itself"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "runs no tool itself"),
        ({"background": True}, "background", "Stream"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]", "call_id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "as its text",
        ),
        ({"input": "a" * 5000, "truncation": "auto"}, "input_tokens", "maximum context length"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_served_is_refused_with_its_place(agents, given, param, words):
    error = post(agents, **{"input": "Hi"} | given).refused()
    assert error["param"] == param and words in error["message"]


def test_no_field_of_openais_api_is_unknown(agents, logged):
    for name in ResponseCreateParamsBase.__annotations__:
        post(agents, **{"input": "Hi", "max_output_tokens": 1, name: "x"})
    assert not [record.getMessage() for record in logged if "unknown" in record.getMessage()]
