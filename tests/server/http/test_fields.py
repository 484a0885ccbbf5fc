"""No field that would change the answer is accepted and then ignored."""

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat

from jaxllm.server.http.openai import fields
from tests.server.http.support import CHAT, COMPLETIONS, HELLO, both_ways, post, served

TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<tool_call>{"reason": "sum", "name": "add", "arguments": {"x": 1}}</tool_call>'
NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": NUMBER}}


@pytest.fixture(scope="module")
def thinker(reciter_model):
    """A server whose template opens the reasoning, unless `enable_thinking` is false."""
    template = "{{ messages[-1].content }}{{ '' if enable_thinking is false else '<think>' }}"
    with served(
        reciter_model,
        {"chat_template": template},
        enable_auto_tool_choice=True,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        default_chat_template_kwargs={"enable_thinking": False},
    ) as server:
        yield server


def test_every_field_of_openais_api_is_taken_refused_or_known_to_change_nothing():
    for api, kinds in [
        (chat, [fields.Chat, fields.Conversation]),
        (completion, [fields.Completion]),
    ]:
        taken = {name for kind in kinds for name in kind.__struct_fields__}
        assert not api.CompletionCreateParamsBase.__annotations__.keys() - taken - fields._KNOWN


@pytest.mark.parametrize(
    ("path", "given"),
    [
        (CHAT, {"verbosity": "low"}),
        (CHAT, {"moderation": {"model": "a"}}),
        (CHAT, {"return_assistant_tokens_mask": True}),
        (CHAT, {"extra_body": {"top_k": 1}}),
        (CHAT, {"max_output_tokens": 1}),
        (CHAT, {"structural_tag": "{}"}),
        (CHAT, {"prompt": "Hi"}),
        (COMPLETIONS, {"return_token_offsets": True}),
        (COMPLETIONS, {"stop_sequences": ["a"]}),
        (COMPLETIONS, {"tools": TOOLS}),
        (COMPLETIONS, {"top_logprobs": 2}),
        ("/tokenize", {"prompt": "Hi"}),
    ],
    ids=str,
)
def test_a_field_that_would_be_ignored_is_refused_by_name(api, path, given):
    source = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": HELLO}
    assert post(api, path, **source, **given).refused()["param"] in given


def test_values_that_change_nothing_pass_in_silence(api, logged):
    harmless = {"verbosity": "medium", "store": False, "metadata": {"a": "b"}, "tools": []}
    assert post(api, CHAT, messages=HELLO, max_tokens=1, **harmless).status == 200
    assert not [record for record in logged if "unknown" in record.getMessage()]
    assert post(api, CHAT, messages=HELLO, max_tokens=1, max_new_tokens=1).status == 200
    assert post(api, CHAT, messages=HELLO, max_completion_tokens=1, max_new_tokens=1).status == 200


def test_max_completion_tokens_holds_for_a_completion(api):
    answer = both_ways(api, COMPLETIONS, prompt="Hi", max_completion_tokens=2)
    assert answer["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    "given",
    [
        {"response_format": FORMAT, "guided_json": TEXT},
        {"response_format": FORMAT, "structured_outputs": {"json": TEXT}},
        {"guided_regex": "a", "structured_outputs": {"regex": "b"}},
    ],
)
def test_one_constraint_does_not_silently_replace_another(api, given):
    assert "two different" in post(api, CHAT, messages=HELLO, **given).refused()["message"]


def test_thinking_is_turned_on_and_off_as_asked(thinker):
    def prompt(**given):
        answer = post(thinker, CHAT, messages=HELLO, max_tokens=1, return_prompt_text=True, **given)
        return answer.json["prompt_text"]

    assert prompt(enable_thinking=True) == "Hi<think>"
    assert prompt(chat_template_kwargs={"enable_thinking": None}) == "Hi"
    refusal = post(thinker, CHAT, messages=HELLO, reasoning_effort="none", enable_thinking=True)
    assert refusal.refused()["param"] == "reasoning_effort"


def test_a_call_ends_reasoning_that_is_never_closed(thinker):
    thinker.model.recite(f"I need the tool.\n{CALL}")
    answer = both_ways(thinker, CHAT, messages=HELLO, tools=TOOLS, reasoning_effort="low")
    [choice] = answer["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == ("I need the tool.", None)
    [call] = message["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": '{"x": 1}'}
    assert choice["finish_reason"] == "tool_calls"


def test_a_marker_that_the_user_typed_opens_no_reasoning_in_a_continued_message(reciter_model):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    messages = [{"role": "user", "content": "<think>?"}, {"role": "assistant", "content": "It"}]
    with served(reciter_model, {"chat_template": template}, reasoning_parser="qwen3") as server:
        server.model.recite(" opens.")
        answer = both_ways(server, CHAT, messages=messages, continue_final_message=True)
    assert answer["choices"][0]["message"]["content"] == " opens."


def test_stop_strings_end_the_answer_and_not_the_reasoning(thinker):
    thinker.model.recite("I wait.\nThen act.</think>\n\nAct\nmore")

    def said(stop):
        answer = both_ways(thinker, CHAT, messages=HELLO, reasoning_effort="low", stop=stop)
        [choice] = answer["choices"]
        return choice["message"]["reasoning"], choice["message"]["content"], choice["stop_reason"]

    assert said("\n") == ("I wait.\nThen act.", "Act", "\n")
    assert said("</think>") == ("I wait.\nThen act.", None, "</think>")


def test_continuous_usage_needs_no_last_chunk_of_usage(api):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    chunks = post(api, CHAT, messages=HELLO, max_tokens=2, **options).events
    assert all(chunk["choices"] for chunk in chunks)
    assert chunks[-1]["usage"]["completion_tokens"] == 2
