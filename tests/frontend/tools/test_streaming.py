"""What holds for every format, however the text is cut into deltas."""

import json
import random
import sys

import pytest

from jaxllm.frontend.tools import TOOL_CALL_PARSERS, Answer, reader
from tests.frontend.tools.support import STYLES, as_json, parsed, planned, streamed, summary

every_style = pytest.mark.parametrize(("parser", "write"), STYLES.values(), ids=STYLES)
every_parser = pytest.mark.parametrize("parser", ["hermes", "llama3_json", "pythonic", "mistral"])

MARKERS = sorted({marker for each in TOOL_CALL_PARSERS.values() for marker in each.markers})
SCRAPS = [
    *MARKERS,
    *"{}[]()<>\"'\\,;:= \né🦒\0",
    *["<think>", "</think>", "<tool_", "[TOOL", '"""', "\\u00", "\\ud83e", "\\N{", "1e9", "None"],
    *['{"name": ', '"f"', '"arguments": {', '"parameters": ', "[f(", "a=", "word"],
]


def random_text(rng, most=6):
    return "".join(rng.choices(SCRAPS, k=rng.randrange(most)))


def random_value(rng, depth=0):
    size = range(rng.randrange(3))
    match rng.randrange(5 if depth < 3 else 3):
        case 0:
            return rng.choice([None, True, False, 0, -7, 10**30, 1.5, -2e-9, 1e22])
        case 3:
            return [random_value(rng, depth + 1) for _ in size]
        case 4:
            return {random_text(rng): random_value(rng, depth + 1) for _ in size}
    return random_text(rng)


def random_calls(rng):
    return [
        (rng.choice(["f", "get-time"]), {key: random_value(rng) for key in rng.sample("abr", size)})
        for size in rng.choices(range(4), k=rng.randint(1, 3))
    ]


def random_cuts(rng, text):
    return sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))


@every_style
def test_text_and_two_calls_cut_at_every_position(parser, write):
    arguments = {"a": {"n": 42}, "s": "é}"}
    text = "Let me see. " + write([("f", {}), ("get-time", arguments)])
    expected = ("", "Let me see. ", [("f", "{}"), ("get-time", as_json(arguments))], "tool_calls")
    assert parsed(text, parser) == expected
    _, new_parser = planned(parser)
    for cut in range(len(text) + 1):
        pieces = streamed(new_parser, text, [cut])
        assert summary(Answer.joined(pieces)) == expected
        heads = [call for piece in pieces for call in piece.tool_calls if call.id or call.name]
        assert [(call.index, call.name) for call in heads] == [(0, "f"), (1, "get-time")]
        assert len({call.id for call in heads} - {None}) == 2
        assert pieces[0].finish_reason is None


@every_style
def test_random_calls_come_back_from_any_cutting(parser, write):
    rng = random.Random(4)
    _, new_parser = planned(parser, reasoning_parser="qwen3")
    for _ in range(60):
        calls = random_calls(rng)
        thought = f"I {random_text(rng).replace('</think>', '')}."
        text = f"<think>\n{thought}\n</think>\n\nSo: {write(calls)} Done."
        answer = Answer.joined(streamed(new_parser, text, random_cuts(rng, text)))
        assert [(each.name, json.loads(each.arguments)) for each in answer.tool_calls] == calls
        assert (answer.reasoning, answer.content) == (thought, "So:  Done."), text


@every_style
def test_damaged_answers_parse_alike_from_any_cutting(parser, write):
    rng = random.Random(5)
    _, new_parser = planned(parser, reasoning_parser="qwen3")
    without_calls = 0
    for _ in range(150):
        text = write(random_calls(rng))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + random_text(rng) + text[at + rng.choice([0, 1, 3, 1000]) :]
        whole = new_parser().feed(text, "length")
        pieces = streamed(new_parser, text, random_cuts(rng, text), "length")
        assert summary(Answer.joined(pieces)) == summary(whole), text
        repr(whole).encode()  # no half of a surrogate pair
        if not whole.tool_calls and "<think>" not in text:
            without_calls += 1
            assert whole.content == text
    assert 10 < without_calls < 140


@every_style
def test_an_answer_that_is_cut_off_keeps_what_was_written(parser, write):
    arguments = {"city": "Tromsø"}
    text = write([("f", arguments)])
    _, new_parser = planned(parser)
    for end in range(len(text)):
        _, content, calls, reason = summary(new_parser().feed(text[:end], "length"))
        assert reason == "length"
        if calls:
            assert as_json(arguments).startswith(calls[0][1])
        else:
            assert content == text[:end]
    cut_off = parsed(text[: text.index("ø")], parser, "length")
    assert cut_off == ("", "", [("f", '{"city": "Troms')], "length")


@every_style
def test_text_and_arguments_flow_as_they_come(parser, write):
    before, after = write([("f", {"code": "#@"})]).split("@")
    feed = planned(parser)[1]().feed
    assert feed("Sure, ") == Answer(content="Sure, ")
    [call] = feed(before).tool_calls
    assert (call.name, call.arguments) == ("f", '{"code": "#')
    for word in ("import", " os"):
        assert [(call.id, call.arguments) for call in feed(word).tool_calls] == [(None, word)]
    assert feed(after).tool_calls[0].arguments == '"}'


@every_style
def test_without_parallel_calls_only_the_first_is_kept(parser, write):
    text = write([("f", {"a": 1}), ("get-time", {"b": 2})])
    answer = parsed(text, parser, parallel_tool_calls=False)
    assert answer == ("", "", [("f", '{"a": 1}')], "tool_calls")


@every_style
def test_with_tool_choice_none_calls_are_text(parser, write):
    text = write([("f", {})])
    assert parsed(text, parser, tool_choice="none") == ("", text, [], "stop")


def work(new_parser, deltas):
    """Count the lines that run, and the characters that the reader copies."""
    total = 0

    def count(frame, event, result):
        nonlocal total
        total += 1
        if event == "return" and frame.f_code is reader.Reader.add.__code__:
            total += len(frame.f_locals["self"]._text)
        elif event == "return" and isinstance(result, str):
            total += len(result)
        return count

    parser, tracer = new_parser(), sys.gettrace()
    sys.settrace(count)
    try:
        for delta in deltas:
            parser.feed(delta)
        parser.feed("", "length")
    finally:
        sys.settrace(tracer)
    return total


@every_parser
@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "word "),
        ("", " "),
        ("", '{"parameters": '),
        ("", "[f"),
        ("<think>", "\n"),
        ("<think>", '<tool_call>{"a": [\\"'),
        ("<think>", '<tool_call>{"name": "f"}[TOOL_CALLS]f{}[f()]'),
        ("[TOOL_CALLS]", "name"),
        ('[TOOL_CALLS]<tool_call>{"name": "f", "arguments": {"a": "', "x\\n"),
        ('[TOOL_CALLS]{"arguments": {"a": [', "1, "),
        ("[f(a=[", "'x\\n', "),
    ],
)
def test_work_is_linear_in_the_length(parser, start, repeated):
    _, new_parser = planned(parser, reasoning_parser="qwen3")
    work(new_parser, [start, repeated])  # compiles its patterns
    short, long = (work(new_parser, [start, *[repeated] * count]) for count in (40, 320))
    assert long < 8.5 * short
