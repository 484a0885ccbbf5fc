"""Each format's own syntax, and text that is not quite a call."""

import ast
import json
import re

import pytest

from tests.frontend.tools.support import parsed, planned


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "1 < 2, <tool> and <tool_cal"),
        ("hermes", "Write <tool_call> and then </tool_call>."),
        ("hermes", '{"name": "f", "arguments": {}}'),
        ("hermes", "<tool_call>\n{'name': 'f', 'arguments': {}}\n</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud83e", "arguments": {}}</tool_call>'),
        ("hermes", " \n"),
        ("llama3_json", '{"name": "Alice", "parameters": {"age": 3}}'),
        ("llama3_json", '{"name": "f"}'),
        ("llama3_json", '[{"name": "f", "size": 3}, [1, 2]] {x} {{'),
        ("llama3_json", "<|python_tag|>print(2 + 2)"),
        ("llama3_json", "[" * 2000 + "{" * 2000),
        ("pythonic", "See [1], [f], [f(x)] and [a link](https://example.com)."),
        ("pythonic", "[print(end='')] f(a=1) []"),
        ("pythonic", "[f(**options)]"),
        ("mistral", "[TOOL_CALLS] I cannot."),
        ("mistral", "[TOOL_CALLS][] [TOOL_CALLS]f[ARGS] [TOOL_"),
    ],
    ids=lambda value: value[:30],
)
def test_text_that_only_looks_like_a_call_is_content(parser, text):
    assert parsed(text, parser) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', "", ['f{"a":1}']),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>\n', "", ["f{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}', "", ["f{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", ['f{"a": 1}']),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}', "", ["unknown{}"]),
        ("hermes", '<tool_call><tool_call>{"name": "f"}', "<tool_call>", ["f{}"]),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {}}', "", ["f{}"]),
        ("llama3_json", '{"name": "f", "arguments": {}}; {"a": 1}', '; {"a": 1}', ["f{}"]),
        ("pythonic", "[\n  f( a = 1, ),\n  f(),\n]", "", ['f{"a": 1}', "f{}"]),
        ("pythonic", "[f(a=true, b={1: null})]", "", ['f{"a": true, "b": {"1": null}}']),
        ("llama4_pythonic", "<|python_start|>unknown()<|python_end|>", "", ["unknown{}"]),
        # Once a call has begun, its arguments end where they go wrong, and the rest is content.
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": [1}</tool_call><tool_call>{"name": "f"}',
            "",
            ['f{"a": [1}', "f{}"],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", ["f{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, b: 1}', ", b: 1}", ["f{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}}}</tool_call>', "}", ["f{}"]),
        ("mistral", '[TOOL_CALLS]f{"a": 1[TOOL_CALLS]f{}', "", ['f{"a": 1', "f{}"]),
        ("pythonic", "[f(a=1 + 2)]", " + 2)]", ['f{"a": 1']),
        ("pythonic", "[f(a=(1))]", "))]", ['f{"a": [1']),
        ("pythonic", "[f(a=1e999)]", "1e999)]", ['f{"a": ']),
        ("pythonic", "[f(a=" + "[" * 70, "[" * 6, ['f{"a": ' + "[" * 64]),
    ],
)
def test_variants_of_a_call_and_mistakes_in_it_are_parsed(parser, text, content, calls):
    _, found_content, found, reason = parsed(text, parser)
    assert (found_content, ["".join(call) for call in found]) == (content, calls)
    assert reason == "tool_calls"


@pytest.mark.parametrize(
    "literal",
    [
        r"'it\'s \"so\" \\ \n\t\a\0\101\x41\u00e9\U0001F992\N{DEGREE SIGN}'",
        "'''a 'b' \"c\"\nd''' ",
        '"""a"" """',
        r"r'\d\'+'",
        "'a\\\nb'",
        "['', \"\", (), (1,), (1, 2), [[]], {}, {'a': {'b': None},}]",
        "[0, -0.5, +3, 1_000, 0x1F, .5, 5., 1e-3, 2E+2, True, False]",
    ],
)
def test_python_literals_mean_what_they_do_in_python(literal):
    _, content, [(_, arguments)], _ = parsed(f"[f(a={literal})]", "pythonic")
    assert (content, arguments) == (
        "",
        json.dumps({"a": ast.literal_eval(literal)}, ensure_ascii=False),
    )


def test_a_surrogate_pair_in_escapes_is_one_character():
    _, _, [(_, arguments)], _ = parsed(r"[f(a='\ud83e\udd92')]", "pythonic")
    assert json.loads(arguments.encode()) == {"a": "🦒"}


def test_what_a_model_writes_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert parsed(f"[f(a={code})]", "pythonic")[1:3] == (f"{code})]", [("f", '{"a": ')])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("parser", "pattern"), [("mistral", "[A-Za-z0-9]{9}"), ("hermes", "chatcmpl-tool-[0-9a-f]{16}")]
)
def test_ids_follow_the_format_even_when_a_call_is_forced(parser, pattern):
    _, new_parser = planned(parser, tool_choice={"type": "function", "function": {"name": "f"}})
    ids = {new_parser().feed("{}", "stop").tool_calls[0].id for _ in range(20)}
    assert len(ids) == 20
    assert all(re.fullmatch(pattern, each) for each in ids)


OPENED, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
CALL = '<tool_call>{"name": "f"}</tool_call>'


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "reasoning", "content"),
    [
        ("qwen3", "", "<think>\na\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        ("qwen3", "", "\n<think>\n\n</think>\n\nc", "", "c"),
        ("qwen3", "", " Use <think> and </think>.", "", " Use <think> and </think>."),
        ("qwen3", "", "<think>a\n</thi", "a\n</thi", ""),
        ("qwen3", "", "<thin", "", "<thin"),
        ("qwen3", "", f"<think>{CALL}</think>b</think>", CALL, "b</think>"),
        ("qwen3", OPENED, "a</think>b", "a", "b"),
        ("qwen3", OPENED, "<think>a</think>b", "a", "b"),
        ("qwen3", OPENED, " a", " a", ""),
        ("qwen3", CLOSED, "<think>a</think>b", "", "<think>a</think>b"),
        ("qwen3", "user: what is <think>?\nassistant\n", "a", "", "a"),
        ("qwen3", f"{CLOSED}Hi.\nuser: Hi.\nassistant\n", "<think>a</think>b", "a", "b"),
        ("deepseek_r1", "", "a</think>b", "a", "b"),
        ("deepseek_r1", CLOSED, "b", "", "b"),
        (None, OPENED, "a</think>b", "", "a</think>b"),
    ],
)
def test_reasoning_is_split_from_the_answer(parser, prompt, text, reasoning, content):
    answer = parsed(text, "hermes", prompt=prompt, reasoning_parser=parser)
    assert answer == (reasoning, content, [], "stop")


def test_a_continued_message_goes_on_in_its_reasoning_or_its_content():
    options = {"reasoning_parser": "qwen3", "continued": "a", "tools": None}
    assert parsed("b</think>c", prompt=f"{OPENED}a", **options)[:2] == ("b", "c")
    assert parsed("b</think>c", prompt=f"{CLOSED}a", **options)[:2] == ("", "b</think>c")


@pytest.mark.parametrize(
    ("continued", "reasoning", "content"),
    [
        ("It is", "", "b"),
        ("The <think> tag", "", "b"),
        ("", "", "b"),
        ("<think>a</think>It is", "", "b"),
        ("<think>\na", "b", ""),
    ],
)
def test_only_the_continued_message_can_open_its_reasoning(continued, reasoning, content):
    prompt = f"user\nWhat is <think>?\nassistant\n{continued}"
    answer = parsed("b", prompt=prompt, continued=continued, reasoning_parser="qwen3", tools=None)
    assert answer[:2] == (reasoning, content)
