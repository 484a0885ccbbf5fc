"""Which calls a tool_choice allows."""

import re

import pytest
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel

from jaxllm import RequestError
from jaxllm.frontend.grammars.constraints import Constraints
from tests.frontend.json_schema.support import allows, compiled
from tests.frontend.tools.support import SECTION_STYLES, STYLES, TYPED_STYLES, parsed, planned, tool

TOOLS = [tool("a"), tool("b"), tool("c")]
IDS = [1180591620717411303, 1180591620717411999]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    tools = list(map(named, names))
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def grammar(tools, choice, **options):
    params, _ = planned(tools=tools, tool_choice=choice, **options)
    return compiled(params.clone().structured_outputs)


def calls(*names, **arguments):
    return [{"name": name, "parameters": arguments} for name in names]


def test_allowed_tools_that_are_required_are_the_only_ones_called():
    matcher = grammar(TOOLS, allowed("required", "b", "c"))
    assert [n for n in ("", "a", "b", "cb", "ba") if allows(matcher, calls(*n))] == ["b", "cb"]
    single = grammar(TOOLS, allowed("required", "b"), parallel_tool_calls=False)
    assert allows(single, calls("b")) and not allows(single, calls("b", "b"))
    text = '[{"name": "b", "parameters": {}}]'
    answer = parsed(text, tools=TOOLS, tool_choice=allowed("required", "b"))
    assert answer == ("", "", [("b", "{}")], "tool_calls")


@pytest.mark.parametrize(("parser", "write"), STYLES.values(), ids=STYLES)
def test_with_auto_a_call_of_a_tool_that_is_not_allowed_is_text(parser, write):
    options = {"tools": TOOLS, "tool_choice": allowed("auto", "b")}
    assert parsed(write([("b", {})]), parser, **options) == ("", "", [("b", "{}")], "tool_calls")
    assert parsed(text := write([("a", {})]), parser, **options) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (allowed("required"), "needs a tool"),
        (allowed("auto", "d"), "'d', which is not in tools"),
        (allowed("none", "a"), '"auto" or "required"'),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, "tool_choice.allowed_tools must"),
        (allowed("auto") | {"allowed_tools": {"mode": "auto", "tools": ["a"]}}, r"tools\[0\] must"),
    ],
)
def test_bad_allowed_tools_are_refused(choice, message):
    with pytest.raises(RequestError, match=message):
        planned("hermes", tools=TOOLS, tool_choice=choice)


def test_descriptions_do_not_count_against_required_tools(tiny_frontend):
    def described(number):
        field = {"type": "string", "description": "d" * 250}
        return tool(f"t{number}", {"properties": {f"p{number}_{n}": field for n in range(8)}})

    params, _ = planned(tools=list(map(described, range(128))), tool_choice="required")
    tiny_frontend.start(tiny_frontend.prompt("Hi"), params)
    matcher = compiled(params.structured_outputs)
    assert allows(matcher, calls("t127", p127_7="")) and not allows(matcher, calls("t1", p0_0=""))


@pytest.mark.parametrize("field", [{"type": "text"}, {"type": "string", "pattern": "a{2,1}"}])
def test_an_error_in_a_schema_names_tools(tiny_frontend, field):
    with pytest.raises(RequestError, match="in tools cannot be used"):
        params, _ = planned(tools=[tool("f", {"properties": {"a": field}})], tool_choice="required")
        tiny_frontend.start(tiny_frontend.prompt("Hi"), params)


def test_long_ids_are_kept_beside_other_tools():
    by_id = tool("f", {"properties": {"id": {"type": "integer", "enum": IDS}}})
    by_id["function"]["strict"] = True
    labels = {"type": "object", "patternProperties": {"^x": {"type": "array"}}}
    matcher = grammar([by_id, tool("g", {"properties": {"labels": labels}})], "required")
    assert allows(matcher, calls("f", id=IDS[0]) + calls("g", labels={"x": [1]}))
    assert not allows(matcher, calls("f", id=int(float(IDS[0]))))


@pytest.mark.parametrize("properties", [{}, {"name": {"type": "string"}}])
def test_a_function_gets_no_argument_that_it_does_not_list(properties):
    matcher = grammar([tool("f", {"type": "object", "properties": properties})], named("f"))
    assert allows(matcher, {}) and not allows(matcher, {"age": 1})


@pytest.mark.parametrize(("parser", "write"), STYLES.values(), ids=STYLES)
def test_a_forced_call_is_kept_if_the_model_makes_it_in_its_reasoning(parser, write):
    def answer(choice, *names):
        options = {"prompt": "<think>", "reasoning_parser": "qwen3", "tools": TOOLS}
        text = "So\n" + write([(name, {}) for name in names])
        return parsed(text, parser, tool_choice=choice, **options)

    assert answer("required", "a", "b") == ("So", "", [("a", "{}"), ("b", "{}")], "tool_calls")
    assert answer(named("b"), "b", "b") == ("So", "", [("b", "{}")], "stop")
    for choice in (named("b"), allowed("required", "b"), allowed("auto", "b")):
        assert answer(choice, "a") == ("So\n" + write([("a", {})]), "", [], "stop")


@pytest.mark.parametrize(
    "style",
    [
        "hermes",
        "llama3-tagged",
        "pythonic-tagged",
        "mistral-v3",
        "mistral-v11",
        *TYPED_STYLES,
        *SECTION_STYLES,
    ],
)
@pytest.mark.parametrize("special", [False, True])
def test_with_auto_the_model_can_begin_only_calls_that_are_allowed(style, special):
    parser, write = STYLES.get(style) or (style, TYPED_STYLES[style])
    names = ["b", *(f"größe_{number**5}" for number in range(200))]
    tools, choice = list(map(tool, ["a", "bb", *names])), allowed("auto", *names)
    params, _ = planned(parser, tools=tools, tool_choice=choice, reasoning_parser="qwen3")
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<end>", *(params.markers if special else ())])
    constraints = Constraints(backend, backend.get_vocab_size(), {256})
    constraint = constraints.of(params.clone().structured_outputs, 1, [])

    def can_begin(text):
        matcher = constraints.vocabulary.matcher(constraint.grammar)
        for token in backend.encode(text.removesuffix("<end>")).ids:
            if not matcher.compute_logit_bias()[token] or not matcher.consume_token(token):
                return False
        return matcher.is_accepting() or not text.endswith("<end>")

    call = write([("b", {"name": "a"})])
    mention = "call" if "glm" in style else "<tool_call>"  # its opener needs a name
    for text in ("", 'Größe: {"name": "a"}', call, f"<think>In {mention} tags</think>{call}"):
        assert can_begin(f"{text}<end>"), text
    for name in ("a", "bb", "z"):
        start = write([(name, {"q": 1})])
        start = start[: re.search(rf"\b{name}\b", start).end()]
        assert not can_begin(start) and not can_begin(f"Well.\n{call}\n{start}"), start
