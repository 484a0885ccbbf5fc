"""Calls that a model writes a little otherwise than its format says, or that are cut short."""

import json
import random

import pytest

from jaxllm.frontend.tools import REASONING_PARSERS
from jaxllm.frontend.tools.stops import StopStringsAfterReasoning
from tests.frontend.tools.support import STYLES, parsed, planned

every_style = pytest.mark.parametrize(("parser", "write"), STYLES.values(), ids=STYLES)
every_json_format = pytest.mark.parametrize(
    ("parser", "form"),
    [
        ("hermes", "<tool_call>\n%s\n</tool_call>"),
        ("llama3_json", "%s"),
        ("llama4_json", "<|python_start|>%s<|python_end|>"),
        ("llama4_pythonic", "<|python_start|>%s<|python_end|>"),
        ("llama4_pythonic", "[%s]"),
        ("mistral", "[TOOL_CALLS][%s]"),
    ],
)
ONE_CALL = ("", "", [("f", '{"x": 1}')], "tool_calls")


@every_json_format
@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_extra_key_in_a_call_is_passed_over(parser, form, place):
    for extra in [
        ("reason", "sum"),
        ("id", 0),
        ("type", None),
        ("confidence", -1.5e-7),
        ('"é', [True, {"name": "get-time", "arguments": {"y": "}</tool_call>"}}]),
    ]:
        entries = [("name", "f"), ("arguments", {"x": 1})]
        entries.insert(place, extra)
        assert parsed(form % json.dumps(dict(entries)), parser) == ONE_CALL, extra


@every_json_format
@pytest.mark.parametrize(
    "call",
    [
        '{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}, "id": "a"}',
        '{"function": {"arguments": "{\\"x\\": 1}", "name": "f"}}',
        '{"name": "f", "arguments": {"x": 1}, "parameters": {"type": "object"}}',
        '{"name": "f", "arguments": {"x": 1},}',
    ],
)
def test_other_shapes_of_the_object_give_the_same_call(parser, form, call):
    assert parsed(form % call, parser) == ONE_CALL


def test_a_repeated_definition_is_not_taken_for_the_arguments():
    call = '{"name": "f", "parameters": {"type": "object"}, "arguments": {"x": 1}}'
    assert parsed(f"<tool_call>{call}</tool_call>", "hermes") == ONE_CALL
    assert parsed(f"[TOOL_CALLS][{call}]", "mistral") == ONE_CALL


@every_json_format
@pytest.mark.parametrize("call", ['{"name": "f", "args": {"x": 1}}', '{"name": "f", "x": 1}'])
def test_arguments_in_an_unknown_place_give_no_call_without_them(parser, form, call):
    assert parsed(form % call, parser) == ("", form % call, [], "stop")


@every_json_format
@pytest.mark.parametrize(
    "call", ['{"name": "f", "arguments": %s}', '{"arguments": %s, "name": "f"}']
)
def test_a_raw_line_break_in_a_string_is_escaped(parser, form, call):
    arguments = '{\n"code": "if a:\n\tb(\\"\\n\\")"\n}'
    _, _, [(_, found)], _ = parsed(form % call % arguments, parser)
    assert json.loads(found) == json.loads(arguments, strict=False)


@every_style
def test_no_part_of_a_call_that_is_cut_off_is_content(parser, write):
    text = write([("f", {"first": True, "second": [None]})])
    _, new_parser = planned(parser)
    for end in range(text.index("first") + len("first="), len(text)):
        answer = new_parser().feed(text[:end], "length")
        assert (answer.content, len(answer.tool_calls)) == ("", 1), text[:end]


@every_style
def test_a_stop_inside_the_arguments_is_not_reported_as_a_finished_call(parser, write):
    text = write([("f", {"a": "b#c"})]).partition("#")[0]
    assert parsed(text, parser) == ("", "", [("f", '{"a": "b')], "stop")


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("stop", ["\n", "Observation:", "<"])
def test_stop_strings_wait_for_the_answer(is_open, stop):
    rng = random.Random(0)
    thought = f"{'' if is_open else ' <think>'}\nI will write {stop} now.\n</think>\n\n"
    cases = [(f"{thought}Act{stop}more", f"{thought}Act", stop), (thought[:-9], thought[:-9], None)]
    if not is_open:
        cases.append((f" Act{stop}more", " Act", stop))
    for text, expected, found in cases * 20:
        stops = StopStringsAfterReasoning(
            [stop], include_in_output=False, reasoning=REASONING_PARSERS["qwen3"], is_open=is_open
        )
        shown = ""
        while text and stops.found is None:
            size = rng.choice([1, 1, 3, 40])
            shown, text = shown + stops.add(text[:size], may_stop=True), text[size:]
        assert (shown + ("" if stops.found else stops.finish()), stops.found) == (expected, found)


THINKING = {"prompt": "assistant\n<think>\n", "reasoning_parser": "qwen3"}


@every_style
def test_reasoning_that_no_answer_follows_ends_at_a_call(parser, write):
    call = write([("f", {"x": 1})])
    for thought in ("I need the tool.", "Use <tool_call> or [TOOL_CALLS] tags, [1] and {a}."):
        assert parsed(f"{thought}\n{call}", parser, **THINKING) == (thought, *ONE_CALL[1:])
    for text in (f"<think>So{call}", f"<think>So\n{call}\n</think>\n\n"):
        assert parsed(text, parser, reasoning_parser="qwen3") == ("So", *ONE_CALL[1:])


@every_style
def test_a_call_that_was_only_thought_about_is_not_made(parser, write):
    thought = f"Perhaps\n{write([('f', {'x': 1})])}\nNo."
    assert parsed(f"{thought}\n</think>Hi", parser, **THINKING) == (thought, "Hi", [], "stop")
    assert parsed(thought, parser, "length", **THINKING) == (thought, "", [], "length")
    assert parsed(thought, parser, tool_choice="none", **THINKING) == (thought, "", [], "stop")


def test_reasoning_that_only_mentions_a_call_flows_and_can_be_closed():
    feed = planned("hermes", **THINKING)[1]().feed
    assert feed("In <tool_call> tags").reasoning == "In <tool_call> tags"
    assert parsed('<tool_call>{"na</think>Hi', "hermes", **THINKING)[:2] == (
        '<tool_call>{"na',
        "Hi",
    )


@pytest.mark.parametrize(
    ("parser", "text", "count"),
    [
        ("hermes", '<tool_call>\n{{"name": "f", "arguments": {}}}\n</tool_call>', 1),
        ("hermes", '<tool_call>{"name": "f", "arguments": []}</tool_call>', 1),
        ("llama3_json", '{"name": "f", "parameters": {}};', 1),
        ("llama4_pythonic", "<|python_start|>f(), f()<|python_end|>", 2),
        ("mistral", "[TOOL_CALLS] f [ARGS] {}", 1),
    ],
)
def test_stray_or_missing_punctuation_loses_no_call(parser, text, count):
    assert parsed(text, parser) == ("", "", [("f", "{}")] * count, "tool_calls")
