"""Gemma 4's calls and its channel for thoughts."""

import json
import random

import pytest

from tests.frontend.tools.support import TYPED_STYLES, parsed, planned, tool
from tests.frontend.tools.test_streaming import random_text
from tests.frontend.tools.test_tagged_calls import TOOLS

Q, CALL, END = '<|"|>', "<|tool_call>call:f", "<tool_call|>"
TURN = "<|turn>model\n"
OPENED = "<|channel>thought\n"


def arguments_of(written, tools=TOOLS):
    _, content, [(_, arguments)], reason = parsed(CALL + written + END, "gemma4", tools=tools)
    assert (content, reason) == ("", "tool_calls")
    return json.loads(arguments)


def test_random_values_come_back_with_no_schema():
    rng = random.Random(1)

    def value(depth):
        size = range(rng.randrange(3))
        match rng.randrange(4 if depth < 3 else 2):
            case 0:
                return rng.choice([None, True, False, 0, -7, 10**30, 1.5, -2e-9, "1", "null"])
            case 1:
                return random_text(rng).replace(Q, "")
            case 2:
                return [value(depth + 1) for _ in size]
        return {rng.choice(["a", "b c", "größe", "$x[0]"]): value(depth + 1) for _ in size}

    for _ in range(100):
        calls = [("f", {"a": value(0), "b": value(0)}), ("get-time", {})]
        answer = parsed(f"So {TYPED_STYLES['gemma4'](calls)}", "gemma4")
        assert answer[1:3] == ("So ", [(n, json.dumps(a, ensure_ascii=False)) for n, a in calls])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (f"{{count:{Q}5{Q},flag:{Q}true{Q},text:5}}", {"count": 5, "flag": True, "text": "5"}),
        (f"{{either:{Q}5{Q},note:{Q}null{Q}}}", {"either": "5", "note": "null"}),
        (
            "{place:{near:{city:10115,near:None}}}",
            {"place": {"near": {"city": "10115", "near": None}}},
        ),
        (f"{{count:{Q}many{Q},text: New York }}", {"count": "many", "text": "New York"}),
        (f'{{ {Q}a:b{Q}: [1, 2,], "text": "c, \\"d}}"}}', {"a:b": [1, 2], "text": 'c, "d}'}),
        ("{count:1", {"count": 1}),
    ],
)
def test_values_get_the_schemas_types_however_they_are_quoted(written, arguments):
    assert arguments_of(written) == arguments


def test_the_items_of_arrays_and_of_maps_are_typed_too():
    zips = {"type": "array", "items": {"type": "string"}}
    tools = [tool("f", {"additionalProperties": zips})]
    assert arguments_of("{a:[1,true]}", tools) == {"a": ["1", "true"]}


def test_a_nested_string_is_streamed_as_it_grows():
    parser = planned("gemma4", tools=TOOLS)[1]()
    texts = (f"{CALL}{{place:{{city:{Q}a", '"<', "b")
    pieces = [parser.feed(text).tool_calls[0].arguments for text in texts]
    assert pieces == ['{"place": {"city": "a', '\\"', "<b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|tool_call>f(1){END}", (f"<|tool_call>f(1){END}", [])),
        (f"{CALL}{{a:[1}}{END} So", ("} So", [("f", '{"a": [1')])),
        (f"{CALL}{{a:{'[' * 2000}", ("[" * 1900, [("f", '{"a": ' + "[" * 100)])),
    ],
    ids=["no call", "wrong bracket", "too deep"],
)
def test_a_call_that_goes_wrong_keeps_what_was_written(text, expected):
    assert parsed(text, "gemma4")[1:3] == expected


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning"),
    [
        (TURN, f"{OPENED}Hm.\n<channel|>Yes", "Hm."),
        (TURN, "<|channel>thoughts differ<channel|>Yes", "thoughts differ"),
        (TURN, "Yes", ""),
        (TURN, "<channel|>Yes", ""),
        (f"<tool_response|>{OPENED}", "thought\nHm.<channel|>Yes", "thought\nHm."),
        (f"{TURN}{OPENED}<channel|>", "Yes", ""),
        (f"{TURN}{OPENED}<channel|>", "<|channel>thought<channel|>Yes", ""),
    ],
)
def test_thoughts_are_reasoning_whoever_opens_their_channel(prompt, text, reasoning):
    answer = parsed(text, prompt=prompt, reasoning_parser="gemma4", tools=None)
    assert answer == (reasoning, "Yes", [], "stop")
