"""Qwen3.5's, Gemma 4's, DeepSeek's, Kimi's and MiniMax's answers through the `openai` client.

Their own chat templates are not ours to keep. The test that needs them runs if
JAXLLM_TEST_TEMPLATES names `chat_templates/` in the `trl` package.
"""

import json
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from tokenizers import Tokenizer

from jaxllm.frontend.tools import TOOL_CALL_PARSERS
from tests.frontend.tools.support import SECTION_STYLES, TYPED_STYLES, as_json, tool
from tests.frontend.tools.test_choices import allowed, named
from tests.server.http.support import HELLO, served
from tests.server.reciter import write_model
from tests.server.test_harmony import answer
from tests.tiny_fp8 import alter_config
from tests.tiny_models import EOS


class Family(NamedTuple):
    reasoning_parser: str
    special_tokens: list[str]
    template: str
    thought: str  # with thinking on


FAMILIES = {
    "qwen3_coder": Family(
        "qwen3",
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        "{{ messages[0].content }}<think>\n{{ '' if enable_thinking else '\n</think>\n\n' }}",
        "Hm é\n</think>",
    ),
    "gemma4": Family(
        "gemma4",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>"],
        "{{ '<|think|>' if enable_thinking else '' }}{{ messages[0].content }}<|turn>model\n",
        "<|channel>thought\nHm é\n<channel|>",
    ),
}
QUICK = [*FAMILIES, "deepseek_v32"]
for parser, reasoning in {
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
}.items():
    markers = TOOL_CALL_PARSERS[parser].markers
    markers = markers[-1:] if parser == "deepseek_v32" else markers  # only a part of its tags
    FAMILIES[parser] = FAMILIES["qwen3_coder"]._replace(
        reasoning_parser=reasoning, special_tokens=["<think>", "</think>", *markers]
    )
# In the order of their names, as Gemma's templates write them.
ARGUMENTS = {"days": 3, "hot": False, "near": [{"x": 1.5}], "note": None, "zip": "0150"}
TYPES = {"days": "integer", "hot": "boolean", "near": "array", "note": ["string", "null"]}
PROPERTIES = {key: {"type": TYPES.get(key, "string")} for key in ARGUMENTS}
TOOLS = [tool("weather", {"type": "object", "properties": PROPERTIES}), tool("time")]
CALLS = [("weather", ARGUMENTS), ("time", {})]
EXPECTED = [[name, as_json(arguments)] for name, arguments in CALLS]


@contextmanager
def serving(folder, parser, template=None):
    """A server whose tokenizer has a family's markers as special tokens."""
    family, file = FAMILIES[parser], str(write_model(folder) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.add_special_tokens(family.special_tokens)
    tokenizer.save(file)
    alter_config(folder, lambda values: values.update(vocab_size=1024))
    (folder / "chat_template.jinja").write_text(template or family.template)
    parsers = {"tool_call_parser": parser, "reasoning_parser": family.reasoning_parser}
    with served(folder, {"max_model_len": 8192}, enable_auto_tool_choice=True, **parsers) as server:
        server.model.step_seconds = 0
        server.script = lambda text: [*tokenizer.encode(text, add_special_tokens=False).ids, EOS]
        server.thought, server.write = family.thought, (TYPED_STYLES | SECTION_STYLES)[parser]
        yield server


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES
    ],
)
def server(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("model"), request.param) as server:
        yield server


def ask(server, text, *, thinking=True, **fields):
    variables = {"chat_template_kwargs": {"enable_thinking": thinking}}
    return answer(server, server.script(text), extra_body=variables, **{"tools": TOOLS} | fields)


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_an_answer_cut_at_any_token_begins_the_whole_one(server, stride):
    text = server.thought + server.write(CALLS)
    assert ask(server, text) == ["Hm é", "", EXPECTED, "tool_calls"]
    for count in range(1, len(server.script(text)), stride):
        reasoning, content, calls, reason = ask(server, text, max_tokens=count)
        assert reason == "length" and "Hm é\n".startswith(reasoning.rstrip("\ufffd"))
        assert content.strip() in text  # a call that is cut off before its arguments
        assert calls[:-1] == EXPECTED[: len(calls[:-1])]
        if calls:
            (name, arguments), (whole_name, whole) = calls[-1], EXPECTED[len(calls) - 1]
            # The last value is as the model wrote it so far.
            assert name == whole_name and whole.startswith(arguments.rpartition(": ")[0])
    assert calls


@pytest.mark.parametrize("thinking", [True, False])
def test_every_tool_choice_works_with_and_without_reasoning(server, thinking):
    thought, reasoning = (server.thought, "Hm é") if thinking else ("", "")

    def answered(text, choice, **fields):
        first, *rest = ask(server, thought + text, thinking=thinking, tool_choice=choice, **fields)
        assert first == reasoning
        return rest

    native, forced = server.write(CALLS), as_json([{"name": "time", "parameters": {}}])
    assert answered("No.", "none") == ["No.", [], "stop"]
    assert answered(native, allowed("auto", "weather", "time")) == ["", EXPECTED, "tool_calls"]
    assert answered(native, "auto", parallel_tool_calls=False) == ["", EXPECTED[:1], "tool_calls"]
    assert answered(forced, "required") == ["", EXPECTED[1:], "tool_calls"]
    assert answered(forced, allowed("required", "time")) == ["", EXPECTED[1:], "tool_calls"]
    assert answered(as_json(ARGUMENTS), named("weather")) == ["", EXPECTED[:1], "stop"]
    assert answered("{}", "none", response_format={"type": "json_object"}) == ["{}", [], "stop"]
    assert answered("No. Hm", "auto", stop="Hm") == ["No. ", [], "stop"]


@pytest.mark.parametrize("server", ["gemma4"], indirect=True)
@pytest.mark.parametrize("thinking", [True, False])
def test_gemma_is_held_to_a_form_whether_or_not_it_thinks_first(server, thinking):
    form = {"response_format": {"type": "json_object"}, "tools": None}
    assert ask(server, "{}", thinking=thinking, **form) == ["", "{}", [], "stop"]
    constraint = server.model.requests[-1].constraint
    assert constraint.start_after is None

    def allows(text):
        matcher = server.client.frontend.constraints.vocabulary.matcher(constraint.grammar)
        return matcher.consume_tokens(server.script(text)[:-1])

    assert allows(server.thought + "{}") == thinking
    assert not allows("Yes") and not allows(server.thought + "Yes")


@pytest.mark.slow
@pytest.mark.skipif("JAXLLM_TEST_TEMPLATES" not in os.environ, reason="needs JAXLLM_TEST_TEMPLATES")
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_coder", "qwen3_coder_next", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"),
        *("gemma4", "gemma4_v5", "gemma4_v9", "gemma4_v10"),
        *("nemotron_3_nano", "nemotron_3_super"),
    ],
)
def test_a_turn_that_the_models_own_template_renders_is_read_and_sent_back(tmp_path, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = Path(os.environ["JAXLLM_TEST_TEMPLATES"], f"{name}.jinja").read_text()
    tools = [each | {"function": each["function"] | {"description": "d"}} for each in TOOLS]
    tools[1]["function"]["parameters"] = {"type": "object", "properties": {}}
    variables = {"enable_thinking": True, "bos_token": "<s>"}

    def rendered(messages, opened):
        write = partial(render_jinja_template, chat_template=template, tools=tools, **variables)
        return write([messages], add_generation_prompt=opened)[0][0]

    def history(ids):
        calls = [
            {"id": id_, "type": "function", "function": {"name": called, "arguments": arguments}}
            for id_, (called, arguments) in zip(ids, CALLS, strict=True)
        ]
        turn = {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm é",
            "tool_calls": calls,
        }
        return [*HELLO, turn]

    prompt, whole = rendered(HELLO, True), rendered(history("ab"), False)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).removesuffix("<|im_end|>\n").removesuffix("<|tool_response>")
    with serving(tmp_path, "gemma4" if "gemma" in name else "qwen3_coder", template) as server:
        reasoning = "" if "coder" in name else "Hm é"
        assert ask(server, text, tools=tools) == [reasoning, "", EXPECTED, "tool_calls"]

        options = {"model": "m", "tools": tools, "reasoning_effort": "high"}
        create = partial(server.openai.chat.completions.create, **options)
        message = create(messages=HELLO).choices[0].message
        ids = [call.id for call in message.tool_calls]
        results = [{"role": "tool", "tool_call_id": id_, "content": json.dumps(id_)} for id_ in ids]
        create(messages=[*HELLO, message, *results], max_tokens=1)
        expected = server.script(rendered([*history(ids), *results], True))[:-1]
        assert list(server.model.requests[-1].prompt_token_ids) == expected
