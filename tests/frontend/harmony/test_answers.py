"""Harmony's answers, from token ids to reasoning, content and calls."""

import random

import pytest

from jaxllm import SamplingParams
from jaxllm.frontend.tools import Answer
from jaxllm.types.errors import RequestError
from tests.frontend.support import feed
from tests.frontend.tools.support import summary, tool
from tests.harmony import IDS, NAMES, tokens

HELLO = [{"role": "user", "content": "Hi"}]
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LINKED = {"$defs": {"N": NUMBER}, "properties": {"in": {"$ref": "#/$defs/N"}}, "required": ["in"]}
TOOLS = [tool("f", NUMBER), tool("f-2", LINKED)]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
ONE = '{"n":1}'
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    listed = {"mode": mode, "tools": list(map(named, names))}
    return {"type": "allowed_tools", "allowed_tools": listed}


@pytest.fixture
def start(harmony_frontend):
    def start(messages=HELLO, *, tools=TOOLS, chat=None, tool_choice=None, **sampling):
        prompt = harmony_frontend.render_chat(messages, tools=tools, **chat or {})
        params = SamplingParams(max_tokens=None, **sampling)
        params, new_parser = prompt.answer_format.plan(params, tool_choice=tool_choice)
        return harmony_frontend.start(prompt, params), new_parser

    return start


@pytest.fixture
def parsed(start):
    """Parse an answer token by token and whole, check that both agree, and return the summary."""

    def parsed(text, *args, **options):
        generation, new_parser = start(*args, **options)
        ids = tokens(text)
        reason = "stop" if ids[-1] in generation.requests[0].stop_token_ids else "length"
        parser = new_parser()
        deltas = feed(generation, ids, reason)
        streamed = Answer.joined(parser.feed(each.text, each.finish_reason) for each in deltas)
        [whole] = generation.whole_deltas()
        assert summary(new_parser().feed(whole.text, whole.finish_reason)) == summary(streamed)
        return summary(streamed)

    return parsed


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>commentary to=functions.f <|constrain|> json",
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.f",
        "<|channel|>commentary? to=functions.f??",
        "<|channel|>commentary functions.f",
        "<|channel|>commentary to=f",
    ],
)
def test_a_call_is_read_from_any_header_that_models_write(parsed, header):
    answer = parsed(f"{THOUGHT}{header}<|message|>{ONE}<|call|>")
    assert answer == ("Hm.", "", [("f", ONE)], "tool_calls")


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Yes.", "Hm.\nHm.", "Wait.\nYes."),
        (f"{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>[]", "Hm.", "[]"),
        (f"{FINAL}«<|end|>»«<|start|>» or «<|call|>»", "", "<|end|><|start|> or <|call|>"),
        (f"<|channel|>analysis<|message|>Hm.<|end|>{FINAL}Yes.", "Hm.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>H<|message|>m.<|end|>Yes.", "Hm.", "Yes."),
        (f"{THOUGHT}<|channel|>final Yes.", "Hm.", "Yes."),
        ("I can't.", "", "I can't."),
        ("code " * 200, "", "code " * 200),
        (f"<|channel|>We must think.{NEXT}{FINAL}Yes.", "We must think.", "Yes."),
        (f"Let me see{FINAL}Yes.", "Let me see", "Yes."),
        (f"{FINAL}Yes.<|end|><|start|>user<|message|>Thanks", "Thanks", "Yes."),
        ("<|end|><|start|>functions.f to=assistant<|channel|>commentary<|message|>9", "9", ""),
    ],
)
def test_text_goes_by_its_channel_and_none_is_lost(parsed, text, reasoning, content):
    assert parsed(text + "<|return|>") == (reasoning, content, [], "stop")


@pytest.mark.parametrize("channel", ["analysis", "commentary"])
@pytest.mark.parametrize("name", ["browser.search", "python", "container.exec"])
def test_a_built_in_tool_is_called_only_if_it_was_offered(parsed, channel, name):
    text = f"{THOUGHT}<|channel|>{channel} to={name} code<|message|>1+1<|call|>"
    assert parsed(text) == ("Hm.\n1+1", "", [], "stop")
    assert parsed(text, tools=[tool(name)]) == ("Hm.", "", [(name, "1+1")], "tool_calls")


def test_an_answer_that_is_cut_off_shows_no_part_of_a_header(parsed):
    text = f"{THOUGHT}{PREAMBLE} to=functions.f<|channel|>commentary json<|message|>{ONE}"
    for end in range(1, len(text)):
        if text[:end].count("<") == text[:end].count(">"):  # between two tokens
            reasoning, content, calls, reason = parsed(text[:end])
            assert "Hm.".startswith(reasoning) and "Wait.".startswith(content)
            assert all(name == "f" and ONE.startswith(arguments) for name, arguments in calls)
            assert reason == "length" and bool(calls) == ("json<|message|>" in text[:end])


def test_odd_calls_are_kept(parsed):
    bare = "<|channel|>commentary to=functions.g"
    assert parsed(f"{bare}<|message|><|call|>")[2:] == ([("g", "{}")], "tool_calls")
    assert parsed(f"{bare} {ONE}<|endoftext|>")[2:] == ([("g", ONE)], "tool_calls")
    assert parsed(f"{CALL}{ONE}{NEXT}{CALL}[]<|call|>")[2] == [("f", ONE), ("f", "[]")]
    assert parsed(f"{CALL}{ONE}<|call|>", tools=None) == (ONE, "", [], "stop")


def test_stop_strings_end_content_and_arguments_but_no_header_or_reasoning(parsed):
    stops = {"stop": ["m", "final", "functions", ".Y", "s!", ":1"]}
    text = f"{THOUGHT}{PREAMBLE}{FINAL}Yes, yes! No.<|return|>"
    assert parsed(text, **stops) == ("Hm.", "Wait.\nYes, ye", [], "stop")
    assert parsed(text, **stops, include_stop_str_in_output=True)[1] == "Wait.\nYes, yes!"
    assert parsed(f"{CALL}{ONE}<|call|>", **stops)[2:] == ([("f", '{"n"')], "stop")
    assert parsed("Yes! No.<|return|>", **stops)[1] == "Ye"


def test_damaged_answers_keep_their_words_with_and_without_stop_strings(parsed):
    draw = random.Random(0)
    markers = [name for name in NAMES if name not in ("<|return|>", "<|call|>", "<|endoftext|>")]
    pieces = [*markers, *markers, "assistant", "analysis", "final", " to=functions.f", " ", "é"]
    for _ in range(300):
        words = [f" ¡W{n} x!" for n in range(3)]
        drawn = draw.choices(pieces, k=10) + words
        text = "".join(draw.sample(drawn, len(drawn))) + draw.choice(["<|return|>", "<|end|>"])
        reasoning, content, calls, _ = answer = parsed(text)
        assert parsed(text, stop=["!?", "<"]) == answer
        kept = "".join([reasoning, content, *(arguments for _, arguments in calls)])
        assert all(word.strip() in kept for word in words) and kept.encode()


def test_a_continued_message_goes_on_in_its_channel(parsed):
    for stop in ([], ["?"]):
        thinking = [*HELLO, {"role": "assistant", "reasoning": "So"}]
        text = f" far{NEXT}{FINAL}Yes<|return|>"
        assert parsed(text, thinking, chat=CONTINUED, stop=stop)[:2] == (" far", "Yes")
        saying = [*HELLO, {"role": "assistant", "content": "So"}]
        assert parsed(" far<|return|>", saying, chat=CONTINUED, stop=stop)[:2] == ("", " far")


@pytest.fixture
def grammar(start, harmony_frontend):
    """Return a test of whether the request's constraint lets the model write a text and stop."""

    def grammar(*args, **options):
        constraint = start(*args, **options)[0].requests[0].constraint

        def allows(text):
            matcher = harmony_frontend.constraints.vocabulary.matcher(constraint.grammar)
            ids = tokens(text)
            return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

        return allows

    return grammar


@pytest.mark.parametrize(
    ("form", "good"),
    [
        ({"json": NUMBER}, ONE),
        ({"json_object": True}, '{"any": []}'),
        ({"regex": "[ab]+"}, "abba"),
        ({"choice": ["a", "b"]}, "b"),
        ({"grammar": 'root ::= "a" root | "b"'}, "aab"),
        ({"grammar": 'start: TEXT final\nTEXT: "a"\nfinal: "b"\n%ignore " "'}, "a  b"),
    ],
)
def test_a_structured_output_binds_only_the_final_channel(grammar, form, good):
    allows = grammar(tools=None, structured_outputs=form)
    assert allows(f"{THOUGHT}{THOUGHT}{FINAL}{good}") and allows(FINAL + good)
    assert allows(f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{good}")
    for text in (good, f"{THOUGHT}{FINAL}No", PREAMBLE + FINAL + good, CALL + ONE, THOUGHT):
        assert not allows(text)


def test_a_structural_tag_binds_the_final_channel(grammar):
    tag = {"structures": [{"begin": "<f>", "schema": NUMBER, "end": "</f>"}], "triggers": ["<f>"]}
    allows = grammar(tools=None, structured_outputs={"structural_tag": tag})
    assert allows(f"<|channel|>analysis<|message|><f>?{NEXT}{FINAL}So <f>{ONE}</f>")
    assert not allows(f"{FINAL}So <f>?</f>")


def test_with_a_structured_output_the_model_may_still_call_a_tool(grammar):
    allows = grammar(structured_outputs={"regex": "a"})
    assert allows(THOUGHT + PREAMBLE + CALL + ONE) and allows(f"{THOUGHT}{FINAL}a")
    assert not allows(f"{PREAMBLE}{FINAL}a") and not allows(f"{FINAL}b")


SECOND = ' to=functions.f-2<|channel|>commentary json<|message|>{"in": {"n": 2}}'
TRIED = {
    "first": THOUGHT + CALL + ONE,
    "second": SECOND,
    "wrong": CALL + '{"n":"x"}',
    "text": f"{THOUGHT}{PREAMBLE}{FINAL}No",
    "built-in": "<|channel|>analysis to=python code<|message|>1",
}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("none", {"text"}),
        ("required", {"first", "second"}),
        (named("f"), {"first"}),
        (allowed("required", "f-2"), {"second"}),
        (allowed("auto", "f"), {"first", "wrong", "text"}),
        (allowed("auto"), {"text"}),
    ],
)
def test_tool_choice_decides_what_may_follow_the_reasoning(grammar, choice, expected):
    allows = grammar(tool_choice=choice)
    assert {name for name, text in TRIED.items() if allows(text)} == expected


def test_with_auto_only_a_strict_tool_is_held_to_its_schema(grammar):
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    allows = grammar(tools=[strict, TOOLS[1]])
    assert allows(f"{THOUGHT}{CALL}{ONE}") and allows(f"{PREAMBLE}{FINAL}Hi")
    assert not allows(f"{THOUGHT}{CALL}{{}}") and allows(SECOND.replace("in", "out"))


def test_a_plain_chat_has_no_grammar_and_stops_at_a_call(start):
    for tools in (None, TOOLS):
        [request] = start(tools=tools)[0].requests
        assert request.constraint is None
        assert IDS["<|call|>"] in request.stop_token_ids
        assert IDS["<|end|>"] not in request.stop_token_ids


def test_a_constraint_begins_where_the_prompt_ends(grammar, start):
    form = {"tools": None, "structured_outputs": {"regex": "a"}}
    saying = [*HELLO, {"role": "assistant", "content": "So"}]
    thinking = [*HELLO, {"role": "assistant", "reasoning": "So"}]
    assert grammar(saying, chat=CONTINUED, **form)("a")
    assert grammar(thinking, chat=CONTINUED, **form)(f" far{NEXT}{FINAL}a")
    assert grammar(chat={"add_generation_prompt": False}, **form)(f"<|start|>assistant{FINAL}a")
    with pytest.raises(RequestError, match="Leave out continue_final_message"):
        start(saying, chat=CONTINUED, tool_choice="required")


@pytest.mark.parametrize(
    ("form", "message"),
    [({"regex": "a", "start_after": 5}, "start_after"), ({"regex": "("}, "output's regex")],
)
def test_a_bad_structured_output_is_refused_by_name(start, form, message):
    with pytest.raises(RequestError, match=message):
        start(structured_outputs=form)
