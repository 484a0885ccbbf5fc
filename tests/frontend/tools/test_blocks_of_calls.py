"""DeepSeek's, Kimi's and MiniMax's answers, in which one block holds several calls."""

import json
import random

import pytest

from jaxllm import SamplingParams
from jaxllm.frontend.tools import Answer
from jaxllm.types.structured import StructuredOutputsParams
from tests.frontend.tools.support import (
    SECTION_STYLES,
    TYPED_STYLES,
    as_json,
    parsed,
    planned,
    streamed,
    summary,
    tool,
)
from tests.frontend.tools.test_streaming import random_calls, random_cuts, random_text
from tests.frontend.tools.test_tagged_calls import TOOLS

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

INVOKING = {name: TYPED_STYLES[name] for name in ("deepseek_v32", "minimax_m2")}
invoking = pytest.mark.parametrize(("parser", "write"), INVOKING.items(), ids=INVOKING)


@invoking
def test_two_calls_parse_alike_when_cut_or_ended_at_every_position(parser, write):
    calls = [("f", {"text": " 1\n", "items": [1, "é"]}), ("g", {})]
    text, whole = f"Hm</think>So{write(calls)}", [(name, as_json(each)) for name, each in calls]
    _, new_parser = planned(parser, tools=TOOLS, prompt="<think>", reasoning_parser="deepseek_v3")
    for cut in range(len(text) + 1):
        pieces = streamed(new_parser, text, [cut])
        assert summary(Answer.joined(pieces)) == ("Hm", "So", whole, "tool_calls")
        ended = summary(new_parser().feed(text[:cut], "length"))[2]
        assert ended[:-1] == whole[: len(ended[:-1])]
        if ended:  # its last value is as the model wrote it so far
            assert whole[len(ended) - 1][1].startswith(ended[-1][1].rpartition(": ")[0])


@invoking
def test_damaged_invocations_parse_alike_from_any_cutting(parser, write):
    rng, (_, new_parser) = random.Random(0), planned(parser)
    for _ in range(150):
        text = write(random_calls(rng))
        at = rng.randrange(len(text) + 1)
        text = text[:at] + random_text(rng) + text[at + rng.choice([0, 1, 3, 1000]) :]
        pieces = streamed(new_parser, text, random_cuts(rng, text))
        assert summary(Answer.joined(pieces)) == summary(new_parser().feed(text, "stop")), text


def test_deepseeks_values_keep_the_types_that_it_marks_with_no_schema():
    rng = random.Random(1)
    for _ in range(60):
        calls = random_calls(rng)
        answer = parsed(INVOKING["deepseek_v32"](calls), "deepseek_v32")
        assert [(name, json.loads(arguments)) for name, arguments in answer[2]] == calls


def test_deepseeks_values_yield_to_a_schema_that_has_no_place_for_their_type():
    text = INVOKING["deepseek_v32"]([("f", {"count": "5", "text": 5, "either": "5", "note": None})])
    [(_, arguments)] = parsed(text, "deepseek_v32", tools=TOOLS)[2]
    assert json.loads(arguments) == {"count": 5, "text": "5", "either": "5", "note": None}


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<invoke name=f><parameter name='count'>1</parameter></invoke>", "", ['{"count": 1}']),
        ('<invoke name="unknown"></invoke>', '<invoke name="unknown"></invoke>', []),
        (
            '<minimax:tool_call><invoke name="f"><parameter name="text">a\n'
            '<parameter name="count">1\n</invoke>\n</minimax:tool_call>So',
            "So",
            ['{"text": "a", "count": 1}'],
        ),
    ],
)
def test_minimaxs_quotes_and_tags_may_be_missing(text, content, calls):
    assert parsed(text, "minimax_m2", tools=TOOLS)[1:3] == (content, [("f", c) for c in calls])


@pytest.mark.parametrize(
    ("call_id", "name"),
    [("functions.a.b:12", "a.b"), (" f:0 ", "f"), ("functions.f", "f"), ("functions.a:1:0", "a:1")],
)
def test_kimis_name_is_read_from_its_id_and_no_arguments_are_an_empty_object(call_id, name):
    text = f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|> <|tool_call_end|>"
    assert parsed(text, "kimi_k2", tools=[tool(name)]) == ("", "", [(name, "{}")], "tool_calls")


def test_kimis_calls_end_reasoning_that_it_leaves_open():
    text = "<think>Hm" + SECTION_STYLES["kimi_k2"]([("f", {})])
    assert parsed(text, "kimi_k2", reasoning_parser="kimi_k2")[:3] == ("Hm", "", [("f", "{}")])


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected", "start_after"),
    [
        ("deepseek_v3", "<｜Assistant｜><think>", "a</think>b", ("a", "b"), "</think>"),
        ("deepseek_v3", "<｜Assistant｜></think>", "b", ("", "b"), None),
        ("deepseek_v3", "<｜tool▁output▁end｜>", "b", ("", "b"), None),
        ("kimi_k2", "<|im_middle|>", "<think>a</think>b", ("a", "b"), "</think>"),
        ("kimi_k2", "<think></think>", "b", ("", "b"), None),
        ("minimax_m2", "<think>\n", "a\n</think>\n\nb", ("a", "b"), "</think>"),
        ("minimax_m2_append_think", "<think>", "a</think>", ("", "<think>a</think>"), "</think>"),
        ("mistral", "[/INST]", "[THINK]a[/THINK]b", ("a", "b"), None),
        ("mistral", "[/INST]", "b", ("", "b"), None),
        ("nemotron_v3", "<think>\n", "a", ("a", ""), "</think>"),
        ("nano_v3", "<think></think>", "b", ("", "b"), None),
    ],
)
def test_the_prompt_decides_on_reasoning_and_where_a_form_begins(
    name, prompt, text, expected, start_after
):
    options = {"prompt": prompt, "reasoning_parser": name, "tools": None}
    assert parsed(text, **options)[:2] == expected
    form = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
    assert planned(params=form, **options)[0].structured_outputs.start_after == start_after
