"""DeepSeek V3.2's chats.

Its own encoder is not ours to keep. The comparison runs if JAXLLM_TEST_DEEPSEEK_ENCODER names
the checkpoint's `encoding_dsv32.py`.
"""

import os
import random
import runpy

import pytest
from tokenizers import Tokenizer

from jaxllm import ConfigError, RequestError
from jaxllm.frontend.deepseek.prompts import TOKENS
from tests.frontend.support import frontend_of
from tests.frontend.tools.support import as_json, parsed, tool
from tests.server.reciter import write_model
from tests.tiny_fp8 import alter_config

# ruff: noqa: RUF001 (the tokens have full-width bars)

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MODE = {"tokenizer_mode": "deepseek_v32"}
THINKING = {"chat_template_kwargs": {"thinking": True}}
TOOLS = [tool("f", {"type": "object", "description": "é"}), tool("g", {})]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, **arguments):
    function = {"name": "f", "arguments": as_json(arguments)}
    return {"id": call_id, "type": "function", "function": function}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(TOKENS))
    tokenizer.save(file)
    (folder / "chat_template.jinja").unlink()
    alter_config(folder, lambda values: values.update(vocab_size=512, max_position_embeddings=9999))
    return folder


@pytest.fixture(scope="module")
def render(folder):
    frontend = frontend_of(folder)  # which chooses the format by itself
    return lambda *messages, **options: frontend.render_chat(list(messages), **options).text


def test_reasoning_is_opened_on_request_and_dropped_from_earlier_turns(render):
    chat = [said("user", "a"), said("assistant", "b", reasoning="r"), said("user", "c")]
    start = f"{BOS}s<｜User｜>a<｜Assistant｜></think>b{EOS}<｜User｜>c"
    assert render(said("system", "s"), *chat) == f"{start}<｜Assistant｜></think>"
    assert render(*chat, said("developer", "s"), **THINKING) == f"{start}<｜Assistant｜><think>"
    assert render(said("system", "s"), *chat, add_generation_prompt=False) == start


def test_a_final_answer_is_continued(render):
    options = {"continue_final_message": True, "add_generation_prompt": False} | THINKING
    text = render(said("user", "a"), said("assistant", "b", reasoning="r"), **options)
    assert text == f"{BOS}<｜User｜>a<｜Assistant｜><think>r</think>b"


def test_calls_are_written_as_they_are_parsed_and_results_follow_their_order(render):
    answer = said("assistant", "b", reasoning="r", tool_calls=[call("x", n=1, s="1"), call("y")])
    results = [said("tool", each.upper(), tool_call_id=each) for each in "yx"]
    prompt = render(said("user", "a"), tools=TOOLS, **THINKING)
    text = render(said("user", "a"), answer, *results, tools=TOOLS, **THINKING)
    turn, rest = text.removeprefix(prompt).split(EOS)
    calls = [("f", '{"n": 1, "s": "1"}'), ("f", "{}")]
    read = parsed(turn, "deepseek_v32", prompt=prompt, reasoning_parser="deepseek_v3")
    assert read == ("r", "b\n\n", calls, "tool_calls")
    listed = "<result>X</result>\n<result>Y</result>"
    assert rest == f"\n\n<function_results>\n{listed}\n</function_results>\n\n<think>"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([said("human", "a")], {}, "no role 'human'"),
        ([said("user", "a"), said("tool", "b")], {}, "1 tool messages .* 0 tool calls"),
        ([said("user", "a")], {"chat_template_kwargs": {"thinking": "no"}}, "true or false"),
        ([said("user", "a")], {"chat_template_kwargs": {"documents": ["d"]}}, "documents"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(render, messages, options, message):
    with pytest.raises(RequestError, match=message):
        render(*messages, **options)


def test_the_mode_needs_the_formats_tokens_and_no_other_template(folder, tiny):
    assert frontend_of(folder, **MODE).render_chat([said("user", "a")]).text.startswith(BOS)
    with pytest.raises(ConfigError, match="needs the token"):
        frontend_of(tiny(), **MODE)
    with pytest.raises(ConfigError, match="--chat-template has no effect"):
        frontend_of(folder, chat_template="{{ messages }}", **MODE)


@pytest.mark.skipif("JAXLLM_TEST_DEEPSEEK_ENCODER" not in os.environ, reason="needs the encoder")
def test_random_chats_match_deepseeks_encoder(render):
    encode = runpy.run_path(os.environ["JAXLLM_TEST_DEEPSEEK_ENCODER"])["encode_messages"]
    rng = random.Random(0)
    for _ in range(300):
        system, chat = said("system", rng.choice(["", "s"])), []
        for turn in range(rng.randint(1, 4)):
            if turn and rng.random() < 0.8:
                chat.append(said("assistant", "b", reasoning_content="r"))
            chat.append(said("user", "é\n"))
            for _ in range(rng.randrange(3)):
                calls = [call("x", a=[1, None], s="é"), call("y")][: rng.randint(1, 2)]
                thought = {"reasoning_content": rng.choice(["", "r"])}
                chat.append(said("assistant", rng.choice(["", "b"]), tool_calls=calls, **thought))
                chat += [said("tool", each["id"], tool_call_id=each["id"]) for each in calls]
        tools, thinking = rng.choice([None, TOOLS]), rng.random() < 0.5
        expected = encode([system | {"tools": tools}, *chat], "thinking" if thinking else "chat")
        variables = {"enable_thinking": thinking}
        assert render(system, *chat, tools=tools, chat_template_kwargs=variables) == expected
