"""With tool_choice "auto", a model may write anything but a call that breaks a strict tool."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel

from jaxllm import RequestError
from jaxllm.frontend.grammars.constraints import Constraints
from jaxllm.frontend.tools import strict
from tests.frontend.tools.support import STYLES, TYPED_STYLES, parsed, planned, tool

PARAMETERS = {
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"stop": {"type": "object", "properties": {"at": {"type": "number"}}}},
}
GOOD = {"city": "<b>Zürich</b>\n", "days": 3, "unit": "C", "stops": [{"at": 1.5}]}
BAD = [
    {"city": "Rome"},
    GOOD | {"days": 0},
    GOOD | {"days": "many"},
    GOOD | {"unit": "K"},
    GOOD | {"stops": [{"at": "noon"}]},
    GOOD | {"other": 1},
]
WITHOUT_GRAMMAR = ("pythonic", "pythonic-tagged", "gemma4")
EVERY_STYLE = STYLES | {name: (name, write) for name, write in TYPED_STYLES.items()}


def strictly(name, parameters):
    given = tool(name, parameters)
    given["function"]["strict"] = True
    return given


TOOLS = [strictly("get", PARAMETERS), tool("get_more", PARAMETERS), strictly("now", None)]


def judge(parser, *, special, tools=TOOLS, **options):
    """Return a test of whole answers, in which markers are special tokens or else text."""
    params, _ = planned(parser, tools=tools, **options)
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    # DeepSeek's tags hold a token, and are not tokens themselves.
    tokens = [each for each in params.markers if special and "function_calls" not in each]
    backend.add_special_tokens(["<end>", *tokens])
    constraints = Constraints(backend, backend.get_vocab_size(), {256})
    constraint = constraints.of(params.clone().structured_outputs, 1, [])

    def allows(text):
        matcher = constraints.vocabulary.matcher(constraint.grammar)
        for token in backend.encode(text).ids:
            if not matcher.compute_logit_bias()[token] or not matcher.consume_token(token):
                return False
        return matcher.is_accepting()

    return allows


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("style", sorted(EVERY_STYLE.keys() - WITHOUT_GRAMMAR))
def test_only_a_strict_tool_is_held_to_its_schema(style, special):
    parser, write = EVERY_STYLE[style]
    allows = judge(parser, special=special)
    calls = [("get", GOOD), ("now", {}), ("get_more", BAD[2]), ("get", {"city": "", "days": 1})]
    for text in ("", 'It is {"name": "Ann"}.', write(calls), f"Let me see. {write(calls[:1])}"):
        assert allows(text), text
    found = parsed(write(calls), parser, tools=TOOLS)[2]
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls
    for call in [*(("get", each) for each in BAD), ("now", {"a": 1})]:
        assert not allows(write([call])) and not allows(write([calls[0], call])), call


@pytest.mark.parametrize(("prompt", "opener"), [("assistant\n", "<think>"), ("<think>\n", "")])
def test_reasoning_may_mention_the_marker_of_a_call(prompt, opener):
    write = STYLES["hermes"][1]
    allows = judge("hermes", special=True, reasoning_parser="qwen3", prompt=prompt)
    thought = f"{opener}I use <tool_call> tags.</think>\n"
    assert allows(thought + write([("get", GOOD)]))
    assert not allows(thought + write([("get", BAD[0])]))


def test_a_format_with_no_grammar_leaves_the_arguments_free_and_says_so(caplog):
    strict._warn.cache_clear()
    params, _ = planned("gemma4", tools=TOOLS)
    assert params.structured_outputs is None and "not constrained" in caplog.text


def test_tools_that_are_not_strict_cost_no_grammar():
    assert planned("hermes", tools=TOOLS[1:2])[0].structured_outputs is None


def test_a_strict_tool_that_cannot_be_enforced_is_refused():
    parameters = {"properties": {"a": {"type": "string", "pattern": "(?=a)b"}}}
    with pytest.raises(RequestError, match="'odd' in tools cannot be used"):
        planned("hermes", tools=[strictly("odd", parameters)])
