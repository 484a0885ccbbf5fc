"""/v1/messages through the `anthropic` package. The model's tokens are scripted."""

import itertools
import json
from functools import partial

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsBase

from jaxllm.types.step import NON_FINITE
from tests import harmony
from tests.server.agents import CITY, KEY, OTHER_KEY, agent_server, calling, named_events
from tests.server.http.support import HELLO, JSON, send

WEATHER = {"name": "weather", "input_schema": CITY}
DEFAULTS = {"model": "m", "max_tokens": 500, "messages": HELLO}


def post(server, **fields):
    body = json.dumps(DEFAULTS | fields)
    return send(server, "POST", "/v1/messages", body, JSON | {"x-api-key": KEY})


def whole(server, **fields):
    return server.anthropic.messages.create(**DEFAULTS | fields)


def streamed(server, **fields):
    with server.anthropic.messages.stream(**DEFAULTS | fields) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def said(block):
    if block.type == "tool_use":
        return block.name, block.input
    return block.type, getattr(block, block.type)


def followed_by_results(message):
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": f"Sun in {call.input['city']}"}
        for call in calls
    ]
    return [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_gives_the_model_its_own_turns_back_and_hits_the_cache(agents, ask, display):
    oslo, rome, bern = (calling("weather", city=city) for city in ("Oslø", "Rome", "Bern"))
    lines = [f"<think>Both.</think>Wait.{oslo}{rome}", f"<think>One more</think>{bern}", "Sunny."]
    agents.model.will_say(*lines)
    messages, answers = [{"role": "user", "content": f"{display} {ask}?"}], []
    while not answers or answers[-1].stop_reason == "tool_use":
        # As Claude Code does: a first block that varies, and instructions in each turn.
        texts = [f"x-anthropic-billing-header: cch={len(answers)};", "Be brief."]
        system = [{"type": "text", "text": text} for text in texts]
        messages.append({"role": "system", "content": f"Turn {len(answers)}"})
        thinking = {"type": "adaptive", "display": display}
        answer = ask(agents, system=system, messages=messages, tools=[WEATHER], thinking=thinking)
        answers.append(answer)
        messages += followed_by_results(answer)

    assert list(map(said, answers[0].content)) == [
        ("thinking", "" if display == "omitted" else "Both."),
        ("text", "Wait."),
        ("weather", {"city": "Oslø"}),
        ("weather", {"city": "Rome"}),
    ]
    assert (said(*answers[2].content), answers[2].stop_reason) == (("text", "Sunny."), "end_turn")
    first, second, third = agents.prompts()
    assert second.startswith(f"{first}{lines[0]}</s><|turn|>tool:Sun in Oslø</s><|turn|>tool:Sun")
    assert third.startswith(second + lines[1])
    for before, after in itertools.pairwise(answers):
        assert after.usage.cache_read_input_tokens > prompt_tokens(before)
    lengths = [len(request.prompt_token_ids) for request in agents.model.requests]
    assert list(map(prompt_tokens, answers)) == lengths
    assert answers[1].usage.output_tokens == len(lines[1]) + 1


def test_a_streams_events_are_valid_and_one_block_is_open_at_a_time(agents):
    agents.model.will_say(f"<think>Hm</think>Wait.{calling('weather', city='Rome')}Then")
    events = named_events(post(agents, tools=[WEATHER], stream=True))
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)
    start, *blocks, delta, stop = events
    assert [each["type"] for each in (start, delta, stop)] == [
        *("message_start", "message_delta", "message_stop")
    ]
    open_index = None
    for event in blocks:
        assert (open_index is None) == (event["type"] == "content_block_start")
        assert open_index in (None, event["index"])
        open_index = None if event["type"] == "content_block_stop" else event["index"]
    assert open_index is None


@both_ways
def test_harmony_channels_become_blocks_and_go_back_as_channels(harmony_model, logged, ask):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.weather<|message|>{"city":"Oslo"}<|call|>'
    with agent_server(harmony_model, {"max_model_len": 4096}) as server:
        final = f"{thought}<|channel|>final<|message|>Sun.<|return|>"
        server.model.will_say(harmony.tokens(thought + call), harmony.tokens(final))
        ask = partial(ask, server, tools=[WEATHER], output_config={"effort": "low"})
        first = ask()
        second = ask(messages=HELLO + followed_by_results(first), thinking={"type": "disabled"})
        prompt = server.prompts()[1]
    assert list(map(said, first.content)) == [("thinking", "Hm."), ("weather", {"city": "Oslo"})]
    assert list(map(said, second.content)) == [("text", "Sun.")]
    assert "Reasoning: low" in prompt and thought in prompt
    assert '{"city":"Oslo"}<|call|><|start|>functions.weather to=assistant' in prompt


@both_ways
def test_stop_reasons_say_why_the_answer_ended(agents, ask):
    agents.model.will_say(line := "One. Two." + calling("weather", city="Rome"))
    stopped = ask(agents, stop_sequences=["Two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Two")
    assert ask(agents, tools=[WEATHER], max_tokens=line.index("Rome")).stop_reason == "max_tokens"
    full = ask(agents, messages=[{"role": "user", "content": "a" * 4070}])
    assert full.stop_reason == "model_context_window_exceeded"


@both_ways
def test_a_named_tool_is_forced(agents, ask):
    agents.model.will_say('{"city":"Rome"}')
    choice = {"type": "tool", "name": "weather"}
    answer = ask(agents, tools=[WEATHER], tool_choice=choice, thinking={"type": "disabled"})
    assert (said(*answer.content), answer.stop_reason) == (
        ("weather", {"city": "Rome"}),
        "tool_use",
    )


def test_a_thinking_budget_is_enforced_unless_it_could_never_be_reached(agents):
    for budget in (100, DEFAULTS["max_tokens"] - 1):
        whole(agents, thinking={"type": "enabled", "budget_tokens": budget})
    limited, unlimited = agents.model.requests
    assert limited.rules.thinking.tokens == 100 and unlimited.rules is None


def test_an_output_format_constrains_the_answer(agents):
    class Place(pydantic.BaseModel):
        city: str

    agents.model.will_say('{"city":"Rome"}')
    parse = agents.anthropic.messages.parse
    answer = parse(**DEFAULTS, output_format=Place, thinking={"type": "disabled"})
    assert answer.parsed_output == Place(city="Rome")
    assert agents.model.requests[0].constraint is not None


def test_documents_failed_tools_and_a_begun_answer_reach_the_prompt_and_the_count(agents):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "No city"},
        {"type": "document", "title": "Title", "source": source},
    ]
    messages = [{"role": "user", "content": blocks}, {"role": "assistant", "content": "It is"}]
    answer = whole(agents, messages=messages)
    assert agents.prompts() == [
        "<s><|turn|>tool:Error:\nNo city</s><|turn|>user:Title\nBody</s><|turn|>assistant:It is"
    ]
    count = agents.anthropic.messages.count_tokens(model="m", messages=messages)
    assert count.input_tokens == prompt_tokens(answer)


def test_each_key_has_its_own_cache_and_a_wrong_one_gets_anthropics_error(agents):
    asked = DEFAULTS | {"system": "A secret. " * 20}
    hits = [
        agents.anthropic.with_options(api_key=key).messages.create(**asked).usage
        for key in (KEY, KEY, OTHER_KEY)
    ]
    assert [bool(usage.cache_read_input_tokens) for usage in hits] == [False, True, False]
    stranger = agents.anthropic.with_options(api_key="wrong").messages
    for attempt in (partial(stranger.create, max_tokens=1), stranger.count_tokens):
        with pytest.raises(anthropic.AuthenticationError) as caught:
            attempt(model="m", messages=HELLO)
        assert caught.value.body["error"]["type"] == "authentication_error"


def test_a_failure_in_a_stream_is_raised_by_the_sdk(agents):
    agents.model.will_say([NON_FINITE])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        streamed(agents)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "runs no tool itself"),
        ({"mcp_servers": [{"name": "a"}]}, "in the client"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "in the client"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]},
            "reads no PDFs",
        ),
        ({"system": "a" * 5000}, "prompt is too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_served_is_refused_in_anthropics_shape(agents, given, words):
    response = post(agents, **given)
    assert (response.status, response.json["type"]) == (400, "error")
    error = response.json["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"]


def test_no_field_of_anthropics_api_is_unknown(agents, logged):
    headers = {"user_profile_id", "workspace_id"}
    for name in MessageCreateParamsBase.__annotations__.keys() - headers:
        post(agents, **{"max_tokens": 1, name: "x"})
    assert not [record.getMessage() for record in logged if "unknown" in record.getMessage()]
