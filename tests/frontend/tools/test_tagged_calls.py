"""GLM's and Qwen's calls, whose values get their types from the tool's schema."""

import json
import random
import re
from typing import Literal

import pydantic
import pytest

from tests.frontend.tools.support import TAGGED_STYLES, parsed, planned, tool
from tests.frontend.tools.test_streaming import random_text, random_value


class Place(pydantic.BaseModel):
    city: str
    near: "Place | None" = None


class Arguments(pydantic.BaseModel):
    text: str
    note: str | None
    count: int
    ratio: float
    flag: bool
    level: Literal[1, 2]
    either: int | str
    place: Place
    items: list


TOOLS = [tool("f", Arguments.model_json_schema()), tool("g")]
every_style = pytest.mark.parametrize(("parser", "write"), TAGGED_STYLES.items(), ids=TAGGED_STYLES)


def one(key, value):
    return f"<tool_call>f\n<arg_key>{key}</arg_key>\n<arg_value>{value}"


@every_style
def test_random_arguments_come_back_with_their_types(parser, write):
    rng = random.Random(0)
    for _ in range(40):
        arguments = {
            "text": rng.choice(["1", "true", "null", '"a"', " [1]\n", random_text(rng)]),
            "note": rng.choice([None, "nul", "nulls", "7"]),
            "count": rng.choice([-7, 10**30]),
            "ratio": rng.choice([2, 1e-9]),
            "flag": rng.choice([True, False]),
            "level": 2,
            "either": rng.choice([3, "true", "x"]),
            "place": {"city": "Tromsø", "near": None},
            "items": [random_value(rng)],
            "unknown": "5",
        }
        if re.search("</arg_value>|<parameter=", json.dumps(arguments)):  # no format holds its tags
            continue
        text = f"\n<think>Hm.</think>\nSo:{write([('f', arguments), ('g', {})])}"
        answer = parsed(text, parser, tools=TOOLS, reasoning_parser="glm45")
        reasoning, content, calls, reason = answer
        assert (reasoning, content.strip(), reason) == ("Hm.", "So:", "tool_calls")
        assert calls == [("f", json.dumps(arguments, ensure_ascii=False)), ("g", "{}")]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [("count", "many", "many"), ("ratio", "NaN", "NaN"), ("flag", " True\n", True)],
)
def test_a_value_that_is_no_json_still_gives_valid_arguments(key, written, value):
    [(_, arguments)] = parsed(one(key, written) + "</arg_value>", "glm45", tools=TOOLS)[2]
    assert json.loads(arguments) == {key: value}


def test_a_string_is_streamed_as_it_grows():
    parser = planned("glm45", tools=TOOLS)[1]()
    pieces = [parser.feed(text).tool_calls[0].arguments for text in (one("note", "a"), '\n"b')]
    assert pieces == ['{"note": "a', '\\n\\"b']


@pytest.mark.parametrize(
    ("text", "finish", "expected"),
    [
        ("<tool_call>f", "length", ("<tool_call>f", [], "length")),
        ("Use <tool_call> tags.", "stop", ("Use <tool_call> tags.", [], "stop")),
        (one("text", "a"), "stop", ("", [("f", '{"text": "a')], "stop")),
        (one("items", "[1, "), "length", ("", [("f", '{"items": [1, ')], "length")),
        (one("count", "1</arg_value><arg_"), "length", ("", [("f", '{"count": 1')], "length")),
        (one("count", "1</arg_value>No"), "stop", ("No", [("f", '{"count": 1')], "tool_calls")),
    ],
)
def test_a_call_that_is_cut_off_or_goes_wrong_keeps_what_was_written(text, finish, expected):
    assert parsed(text, "glm45", finish, tools=TOOLS)[1:] == expected


def test_with_thinking_turned_off_all_is_content():
    prompt = "<|assistant|>\n<think></think>"
    assert parsed("Yes", prompt=prompt, reasoning_parser="glm45", tools=None)[:2] == ("", "Yes")


QWENS = "<tool_call>\n<function=f>\n<parameter=text>\n"
QWENS_END = "\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{QWENS}\n  a\n\n</parameter>{QWENS_END}", "", [{"text": "\n  a\n"}]),
        (f"{QWENS}</parameter>{QWENS_END}", "", [{"text": ""}]),
        (
            f"{QWENS}</function> </tool_call></parameter>",
            "",
            [{"text": "</function> </tool_call>"}],
        ),
        (f"{QWENS}a\n<parameter=count>\n1{QWENS_END}", "", [{"text": "a", "count": 1}]),
        (f"{QWENS}a\n</parameter>\n</tool_call>So", "So", [{"text": "a"}]),
        (f"{QWENS}a</parameter></function>\n<function=g>{QWENS_END}", "", [{"text": "a"}, {}]),
        (f"So <function=f><parameter=count>1</parameter>{QWENS_END}", "So ", [{"count": 1}]),
        ("<function=unknown></function>", "<function=unknown></function>", []),
        ('<tool_call>{"name": "f"}</tool_call>', '<tool_call>{"name": "f"}</tool_call>', []),
    ],
)
def test_qwens_values_keep_their_white_space_and_its_tags_may_be_missing(text, content, calls):
    answer = parsed(text, "qwen3_coder", tools=TOOLS)
    assert (answer[1], [json.loads(arguments) for _, arguments in answer[2]]) == (content, calls)


def test_qwens_string_is_streamed_but_for_a_line_break_that_may_be_its_last():
    parser = planned("qwen3_coder", tools=TOOLS)[1]()
    pieces = [parser.feed(text).tool_calls[0].arguments for text in (f"{QWENS}a\n", "b")]
    assert pieces == ['{"text": "a', "\\nb"]
