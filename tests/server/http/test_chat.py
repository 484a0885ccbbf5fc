import json

import openai
import pytest

from jaxllm.server.http.openai import conversations, fields
from tests.server.http.support import CHAT, HELLO, both_ways, post, served
from tests.server.reciter import tokens
from tests.tiny_models import BOS, EOS, TURN

HELLO_IDS = [BOS, TURN, *tokens("user\nHi"), EOS, TURN, *tokens("assistant\n")]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "find")]
ARGUMENTS = {"a": {"n": 42}, "s": "é}"}
TWO_CALLS = (
    'Let me see.<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "find", "arguments": {json.dumps(ARGUMENTS, ensure_ascii=False)}}}\n'
    "</tool_call>"
)
TEMPLATE = (
    "{{ [mood, enable_thinking, reasoning_effort] | join(',') }}|{{ documents | tojson }}|"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}|"
    "{% for message in messages %}{{ message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    ";{% endfor %}"
)


@pytest.fixture(scope="module")
def agent(reciter_model):
    with served(
        reciter_model,
        {"chat_template": TEMPLATE},
        enable_auto_tool_choice=True,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        default_chat_template_kwargs={"mood": "calm", "enable_thinking": True},
        response_role="bot",
    ) as server:
        yield server


def test_the_openai_package_chats_with_one_bos(api):
    api.model.recite("Héllo")
    answer = api.openai.chat.completions.create(model="m", messages=HELLO, n=2)
    openai.types.chat.ChatCompletion.model_validate(answer.model_dump())
    said = [
        (each.message.role, each.message.content, each.finish_reason) for each in answer.choices
    ]
    assert said == [("assistant", "Héllo", "stop")] * 2
    assert api.model.requests[0].prompt_token_ids == HELLO_IDS
    assert post(api, "/tokenize", messages=HELLO).json["tokens"] == HELLO_IDS
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(HELLO_IDS), 14)

    chunks = list(api.openai.chat.completions.create(model="m", messages=HELLO, stream=True))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.model_dump())
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Héllo"


def test_a_call_that_was_cut_off_can_be_sent_back(agent):
    said = '<tool_call>{"name": "find", "arguments": {"s": "Os'
    agent.model.recite(said + 'lo"}}</tool_call>')
    first = post(agent, CHAT, messages=HELLO, tools=TOOLS, max_tokens=len(said)).json
    messages = [*HELLO, first["choices"][0]["message"], {"role": "tool", "content": "Bad JSON"}]
    again = post(agent, CHAT, messages=messages, max_tokens=1, return_prompt_text=True).json
    assert json.dumps({"unparsed_arguments": '{"s": "Os'}) in again["prompt_text"]


@pytest.mark.parametrize(
    ("part", "is_image"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}}, True),
        ({"type": "input_image", "image_url": "data:,"}, True),
        ({"type": "image", "image": "data:,"}, True),
        ({"image": "data:,"}, True),
        ({"type": "text", "text": "a", "image_url": None}, False),
        ({"type": ["image"]}, False),
        ("image", False),
    ],
)
def test_every_form_of_image_is_found_before_the_request_is_prepared(part, is_image):
    conversation = fields.Conversation(messages=[{"role": "user", "content": [part]}])
    assert conversations.image_urls(conversation) == ["data:,"] * is_image


def test_blank_settings_are_unset(api):
    for blank, text in [
        ({"stop": ""}, "abc"),
        ({"stop": [""]}, "abc"),
        ({"stop": ["", "c"]}, "ab"),
        ({"response_format": {}}, "abc"),
    ]:
        (choice,) = post(api, CHAT, messages=HELLO, max_tokens=3, **blank).json["choices"]
        assert choice["message"]["content"] == text


def test_logprobs_list_the_likeliest_in_order_and_bytes_rebuild_characters(api):
    api.model.recite("Yé")
    answer = both_ways(api, CHAT, messages=HELLO, n=2, logprobs=True, top_logprobs=2, max_tokens=3)
    content = answer["choices"][1]["logprobs"]["content"]
    assert bytes(byte for each in content for byte in each["bytes"]).decode() == "Yé"
    assert [each["logprob"] for each in content] == [-0.5, *(-id for id in tokens("é"))]
    for each in content:
        top = [(entry["token"], entry["logprob"]) for entry in each["top_logprobs"]]
        assert top == [("X", -0.25), ("Y", -0.5)]
    bare = both_ways(api, CHAT, messages=HELLO, logprobs=True, max_tokens=1)
    assert bare["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []


def test_vllms_extra_fields_describe_the_prompt(api):
    extras = {"return_token_ids": True, "return_prompt_text": True, "max_completion_tokens": 2}
    whole = both_ways(api, CHAT, messages=HELLO, max_tokens=9, prompt_logprobs=0, **extras)
    first, *rest = post(api, CHAT, messages=HELLO, stream=True, **extras).events
    for answer in (whole, first):
        assert answer["prompt_token_ids"] == HELLO_IDS
        assert answer["prompt_text"] == "<s><|turn|>user\nHi</s><|turn|>assistant\n"
    assert not any("prompt_text" in chunk for chunk in rest)
    assert whole["choices"][0]["token_ids"] == tokens("ab")
    assert whole["prompt_logprobs"][:2] == [
        None,
        {str(TURN): {"logprob": -TURN, "rank": 9, "decoded_token": "<|turn|>"}},
    ]
    doubled = post(api, "/tokenize", messages=HELLO, add_special_tokens=True)
    assert doubled.json["tokens"] == [BOS, *HELLO_IDS]


def test_a_last_message_is_continued_and_echoed(api):
    messages = [*HELLO, {"role": "assistant", "content": "Say "}]
    answer = both_ways(
        api, CHAT, messages=messages, continue_final_message=True, echo=True, max_tokens=3
    )
    assert answer["choices"][0]["message"]["content"] == "Say abc"
    assert api.model.requests[0].prompt_token_ids == [*HELLO_IDS, *tokens("Say ")]


def test_the_template_gets_the_operators_variables_under_the_requests(agent):
    def rendered(**fields):
        answer = post(agent, CHAT, messages=HELLO, max_tokens=1, return_prompt_text=True, **fields)
        assert answer.json["choices"][0]["message"]["role"] == "bot"
        return answer.json["prompt_text"]

    assert rendered() == "calm,True,|null||Hi;"
    assert rendered(reasoning_effort="none", tools=TOOLS) == "calm,False,none|null|now find |Hi;"
    assert rendered(chat_template_kwargs={"mood": "sad"}, documents=[{"a": "b"}]) == (
        'sad,True,|[{"a": "b"}]||Hi;'
    )


def test_streamed_tool_calls_equal_whole_ones(agent):
    agent.model.recite(f"<think>Hm.</think>{TWO_CALLS}")
    for choice in both_ways(agent, CHAT, messages=HELLO, tools=TOOLS, n=2)["choices"]:
        message = choice["message"]
        assert (message["reasoning"], message["content"]) == ("Hm.", "Let me see.")
        calls = [call["function"] for call in message["tool_calls"]]
        assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
            ("now", {}),
            ("find", ARGUMENTS),
        ]
        assert len({call["id"] for call in message["tool_calls"]}) == 2
        assert choice["finish_reason"] == "tool_calls"


def test_the_openai_package_gathers_streamed_calls_and_sends_them_back(agent):
    agent.model.recite("<think>Hm.</think>" + TWO_CALLS.removeprefix("Let me see."))
    chat = agent.openai.chat.completions
    with chat.stream(model="m", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    message = chat.create(model="m", messages=HELLO, tools=TOOLS).choices[0].message
    assert message.content is None
    assert [call.function.arguments for call in streamed.tool_calls] == [
        call.function.arguments for call in message.tool_calls
    ]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    again = chat.create(
        model="m", messages=[*HELLO, message, result], extra_body={"return_prompt_text": True}
    )
    assert again.prompt_text.endswith('Hi;Hm.{}{"a": {"n": 42}, "s": "é}"};noon;')


def test_calls_can_be_turned_off_limited_to_one_or_cut_short(agent):
    agent.model.recite(TWO_CALLS)

    def choice(**fields):
        return both_ways(agent, CHAT, messages=HELLO, tools=TOOLS, **fields)["choices"][0]

    assert choice(tool_choice="none")["message"]["content"] == TWO_CALLS
    assert len(choice(parallel_tool_calls=False)["message"]["tool_calls"]) == 1
    assert choice(max_tokens=len(TWO_CALLS) - 20)["finish_reason"] == "length"


def test_reasoning_can_be_withheld_with_all_that_would_show_it(agent):
    agent.model.recite("<think>secret</think>Yes")
    hidden = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    (choice,) = both_ways(agent, CHAT, messages=HELLO, **hidden)["choices"]
    assert choice["message"] == {"role": "bot", "content": "Yes", "reasoning": None}
    assert choice["logprobs"] is None and "token_ids" not in choice


@pytest.mark.parametrize(
    "wrong, named",
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [7]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"image_pil": "a"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": [{"image_url": "data:,"}]}]}, "vision tower"),
        ({"top_logprobs": 1000000, "logprobs": True}, "top_logprobs"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"max_tokens": 4096}, "maximum context length"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"tools": TOOLS}, "--enable-auto-tool-choice"),
        ({"tools": [7]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"functions": [{"name": "now"}]}, "Use tools"),
    ],
)
def test_a_bad_chat_is_refused_by_name(api, wrong, named):
    assert named in post(api, CHAT, **{"messages": HELLO} | wrong).refused()["message"]
    assert not api.model.requests
