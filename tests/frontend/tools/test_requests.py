"""Tool definitions, tool_choice, and what they ask of the sampler and the detokenizer."""

import copy
import json
import random

import pytest
from jsonschema import Draft202012Validator

from jaxllm import ConfigError, RequestError, SamplingParams
from jaxllm.frontend.tools import Answer
from jaxllm.frontend.tools.definitions import MAX_TOOLS, MAX_TOOLS_CHARACTERS
from jaxllm.frontend.tools.plan import _warn_of_constrained_calls
from tests.frontend.json_schema.support import forget_warnings
from tests.frontend.support import feed, frontend_of
from tests.frontend.tools.support import STYLES, parsed, planned, summary, tool

NAMED = {"type": "function", "function": {"name": "f"}}


def with_unit(unit, **more):
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "properties": {"const": {"$ref": "#/$defs/Unit"}, **more},
        "required": ["const"],
        "additionalProperties": False,
        "$defs": {"Unit": unit},
    }


# Two meanings of one name in $defs, a reference to the root, and keywords as data and as names.
AWKWARD = [
    tool("f", with_unit({"enum": ["C", "F"]}, inner={"$ref": "#"})),
    tool("g", with_unit({"const": {"$ref": "#"}})),
    tool("h"),
]


@pytest.fixture(scope="module")
def marked_frontend(tmp_path_factory):
    """A frontend whose tokenizer has every marker as a special token."""
    from transformers import AutoTokenizer

    from jaxllm.frontend.tools import TOOL_CALL_PARSERS
    from tests.server.reciter import write_model

    folder = write_model(tmp_path_factory.mktemp("marked"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    markers = {marker for each in TOOL_CALL_PARSERS.values() for marker in each.markers}
    tokenizer.add_tokens([*sorted(markers), "<think>", "</think>", "<|x|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": len(tokenizer)}
    (folder / "config.json").write_text(json.dumps(config))
    return frontend_of(folder, load_format="dummy")


@pytest.mark.parametrize(("parser", "write"), STYLES.values(), ids=STYLES)
@pytest.mark.parametrize("skip", [True, False])
def test_markers_reach_the_parser_though_special_tokens_are_skipped(
    marked_frontend, parser, write, skip
):
    text = f"<think>Hm.</think>So<|x|>: {write([('f', {'a': 'é'})])}"
    params = SamplingParams(max_tokens=None, skip_special_tokens=skip)
    params, new_parser = planned(parser, params=params, reasoning_parser="qwen3")
    generation = marked_frontend.start(marked_frontend.prompt("Hi"), params)
    token_ids = marked_frontend.encode(text, add_special_tokens=False)
    deltas = feed(generation, [*token_ids, marked_frontend.tokenizer.eos_token_id], "stop")
    parse = new_parser().feed
    answer = Answer.joined(parse(delta.text, delta.finish_reason) for delta in deltas)
    content = "So: " if skip else "So<|x|>: "
    assert summary(answer) == ("Hm.", content, [("f", '{"a": "é"}')], "tool_calls")


@pytest.mark.parametrize(
    ("calls", "valid"),
    [
        ([("f", {"const": "C", "inner": {"const": "F"}})], True),
        ([("g", {"const": {"$ref": "#"}}), ("h", {})], True),
        ([], False),
        ([("g", {"const": "C"})], False),
        ([("f", {"const": "C", "inner": {"const": "K"}})], False),
        ([("h", {"a": 1})], False),
        ([("i", {})], False),
    ],
)
def test_required_allows_exactly_the_calls_that_the_tools_do(calls, valid):
    before = copy.deepcopy(AWKWARD)
    params, _ = planned(tools=AWKWARD, tool_choice="required")
    answer = [{"name": name, "parameters": arguments} for name, arguments in calls]
    assert Draft202012Validator(params.structured_outputs.json).is_valid(answer) == valid
    assert before == AWKWARD


def random_answer(frontend, params, rng):
    """The text of a model that draws any token that the grammar allows."""
    [request] = frontend.start(frontend.prompt("Hi"), params).requests
    matcher = frontend.constraints.vocabulary.matcher(request.constraint.grammar)
    token_ids = []
    while not matcher.is_accepting():
        allowed = [index for index, bias in enumerate(matcher.compute_logit_bias()) if bias]
        token_ids.append(rng.choice(allowed))
        assert matcher.consume_token(token_ids[-1])
    return frontend.decode(token_ids)


@pytest.mark.parametrize(
    ("choice", "parallel", "names", "reason"),
    [
        ("required", True, "fgh", "tool_calls"),
        ("required", False, "fgh", "tool_calls"),
        (NAMED, True, "f", "stop"),
    ],
)
def test_whatever_the_grammar_allows_parses_to_valid_calls(
    marked_frontend, choice, parallel, names, reason
):
    options = {"tools": AWKWARD, "tool_choice": choice, "parallel_tool_calls": parallel}
    schemas = {each["function"]["name"]: each["function"]["parameters"] or {} for each in AWKWARD}
    rng, seen, counts = random.Random(0), set(), set()
    for _ in range(25):
        text = random_answer(marked_frontend, planned(**options)[0], rng)
        _, content, calls, finish_reason = parsed(text, **options)
        assert (content, finish_reason, len(calls)) == ("", reason, text.count('"name"') or 1)
        counts.add(len(calls))
        for name, arguments in calls:
            seen.add(name)
            Draft202012Validator(schemas[name]).validate(json.loads(arguments))
    assert seen == set(names)
    assert (max(counts) > 1) == (parallel and choice == "required")


@pytest.mark.parametrize(
    ("prompt", "start_after"),
    [("assistant\n", "</think>"), ("<think>\n", "</think>"), ("<think>\n\n</think>\n\n", None)],
)
@pytest.mark.parametrize("choice", ["none", "auto", "required", NAMED])
def test_a_constraint_waits_for_the_end_of_the_reasoning(prompt, start_after, choice):
    asked = SamplingParams(structured_outputs={"regex": "a+"}, seed=3)
    params, _ = planned(
        "hermes", prompt=prompt, params=asked, tool_choice=choice, reasoning_parser="qwen3"
    )
    constraint = params.clone().structured_outputs
    assert (constraint.start_after, params.seed) == (start_after, 3)
    assert constraint.regex == ("a+" if choice in ("none", "auto") else None)
    assert asked == SamplingParams(structured_outputs={"regex": "a+"}, seed=3)


def test_a_forced_call_follows_the_reasoning_and_is_never_made_of_it():
    options = {"tool_choice": NAMED, "reasoning_parser": "qwen3"}
    assert parsed("<think>a</think>\n {}", **options) == ("a", "", [("f", "{}")], "stop")
    assert parsed("<think>a", None, "length", **options) == ("a", "", [], "length")
    assert parsed("unconstrained", **options) == ("unconstrained", "", [], "stop")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": {}}, "tools must be a list"),
        ({"tools": ["f"]}, r"tools\[0\] must be"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, r"tools\[0\] must be"),
        ({"tools": [tool(None)]}, r"tools\[0\].function.name must be a string"),
        ({"tools": [tool("f"), tool("a b")]}, r"tools\[1\].function.name must have 1 to 256"),
        ({"tools": [tool("a" * 257)]}, "1 to 256"),
        ({"tools": [tool("f", "{}")]}, "parameters must be a JSON schema"),
        ({"tools": [tool("f"), tool("f", {"type": "object"})]}, "Two different tools"),
        ({"tools": [tool("f")] * (MAX_TOOLS + 1)}, f"at most {MAX_TOOLS} entries"),
        ({"tools": [tool("f", {"title": "a" * MAX_TOOLS_CHARACTERS})]}, "characters as JSON"),
        ({"tools": [tool("f", nested(64))]}, "at most 64 deep"),
        ({"tools": [tool("f", {"maximum": float("nan")})]}, "not valid JSON"),
        ({"tools": [tool("f", {"title": "\ud83e"})]}, "lone surrogate"),
        ({"tools": [tool("f", {"type": "string"})], "tool_choice": NAMED}, 'type "object"'),
        ({"tools": [], "tool_choice": "required"}, "needs at least one"),
        ({"tools": [tool("g")], "tool_choice": NAMED}, "'f', which is not in tools"),
        ({"tool_choice": "f"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
        ({"enable_auto_tool_choice": False}, "--enable-auto-tool-choice and --tool-call-parser"),
        ({"parser": None}, "--enable-auto-tool-choice and --tool-call-parser"),
        ({"params": SamplingParams(detokenize=False)}, "detokenize=True"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(RequestError, match=message):
        planned(**{"parser": "hermes"} | options)


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"--tool-call-parser must be one of .*hermes"):
        planned("qwen")


@pytest.mark.parametrize("choice", ["required", NAMED])
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("uniqueItems", True),
        ("not", {"pattern": "a"}),
        ("oneOf", [{"pattern": "a"}, {"pattern": "b"}]),
        ("pattern", "^(?!a)"),
        ("propertyNames", {"format": "email"}),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(
    marked_frontend, caplog, choice, keyword, value
):
    tools = [tool("f", {"properties": {"a": {keyword: value}}}), tool("g")]
    forget_warnings()
    for _ in range(2):
        params, _ = planned(tools=tools, tool_choice=choice)
        marked_frontend.start(marked_frontend.prompt("Hi"), params)
    assert caplog.text.count(f'"{keyword}" that is not fully enforced') == 1
    tools[0]["function"]["strict"] = True
    with pytest.raises(RequestError, match="cannot be used"):
        params, _ = planned(tools=tools, tool_choice=choice)
        marked_frontend.start(marked_frontend.prompt("Hi"), params)


def test_a_form_that_rules_out_calls_is_logged_once(caplog):
    _warn_of_constrained_calls.cache_clear()
    params = SamplingParams(structured_outputs={"json_object": True})
    for choice, count in [("none", 0), ("required", 0), ("auto", 1), (None, 1)]:
        planned("hermes", params=params, tool_choice=choice)
        assert caplog.text.count("can call no tool") == count
