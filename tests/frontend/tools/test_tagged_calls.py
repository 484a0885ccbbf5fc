"""GLM's calls, whose values get their types from the tool's schema."""

import json
import random
from typing import Literal

import pydantic
import pytest

from tests.frontend.tools.support import STYLES_OF_GLM, parsed, planned, tool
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
every_style = pytest.mark.parametrize("write", STYLES_OF_GLM.values(), ids=STYLES_OF_GLM)


def one(key, value):
    return f"<tool_call>f\n<arg_key>{key}</arg_key>\n<arg_value>{value}"


@every_style
def test_random_arguments_come_back_with_their_types(write):
    rng = random.Random(0)
    for _ in range(100):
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
        if "</arg_value>" in json.dumps(arguments):  # which the format cannot hold
            continue
        text = f"\n<think>Hm.</think>\nSo:{write([('f', arguments), ('g', {})])}"
        answer = parsed(text, "glm45", tools=TOOLS, reasoning_parser="glm45")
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
