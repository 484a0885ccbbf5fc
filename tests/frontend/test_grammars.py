"""Which texts each kind of constraint allows, and which constraints are refused."""

import enum
import json
import select
import socket
from functools import reduce
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from jaxllm import RequestError, SamplingParams
from jaxllm.engine.grammar_matcher import GrammarMatcher, Workers
from jaxllm.frontend import Prompt
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.types.structured import MAX_CONSTRAINT_CHARACTERS, MAX_SCHEMA_NESTING
from tests.engine.grammars import Lane
from tests.frontend.support import frontend_of, write_sentencepiece_tokenizer
from tests.tiny_models import EOS, TURN, byte_token

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CALL = {"structures": [{"begin": "<f=a>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f="]}


class Pet(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=30)
    friend: "Pet | None" = None


def request_of(frontend, constraint, **settings):
    params = SamplingParams(structured_outputs=constraint, **settings)
    return frontend.start(Prompt([5], None), params).requests[0]


def allowed_after(frontend, request, token_ids):
    """Return the ids that the engine allows after these tokens, or none if it rejects them."""
    lane, vocabulary = Lane(), frontend.constraints.vocabulary
    matcher = GrammarMatcher(request, vocabulary, Workers(lane, lane, lane))

    def allowed():
        lane.work()
        mask = matcher.mask.result(0)
        bits = -1 if mask is None else int.from_bytes(mask, "little")
        return {id_ for id_ in range(vocabulary.size) if bits >> id_ & 1}

    for token_id in token_ids:
        if token_id not in allowed():
            return set()
        matcher.advance(token_id)
    return allowed()


def tokens(text):
    return [byte_token(byte) for byte in text.encode()]


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json": FLAG}, ['{"ok": true}', '{\n    "ok":false\n}'], ["{}", '{"ok":1}']),
        ({"json": json.dumps(FLAG)}, ['{"ok":true}'], ['{"ok":true} ', '{\n\n"ok":true}']),
        ({"json": Pet}, ['{"age":3,"friend":{"age":30}}'], ['{"age":31}']),
        ({"json": {}}, ["1", '"é"', "[null]"], ["", "a"]),
        ({"json_object": True}, ['{"a": [1]}'], ["[1]", "{" + " " * 2 + "}"]),
        ({"json": FLAG, "disable_any_whitespace": True}, ['{"ok":true}'], ['{"ok": true}']),
        ({"json": FLAG, "whitespace_pattern": " {3}"}, ['{"ok":   true}'], ['{"ok": true}']),
        (
            {"json": {"items": {"anyOf": [FLAG]}}, "disable_additional_properties": True},
            ['[{"ok":true}]'],
            ['[{"ok":true,"a":1}]'],
        ),
        ({"regex": r"^\d+/\w$"}, ["12/_"], ["12/", "٣/a"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": ["\0"]}, ["\0"], [""]),
        ({"json": {"type": "string", "format": "date"}}, ['"2024-01-31"'], ['"x"']),
        ({"choice": ["", "a", 'a"\n\\é😀\x7f', "b|c"]}, ["", "a", 'a"\n\\é😀\x7f', "b|c"], ["b"]),
        ({"choice": [f"w{n}" for n in range(3000)]}, ["w2999", "w2"], ["w3000"]),
        (
            {"grammar": '# A\r\nroot ::= a-a "a"\r\n | "\\u00e9" [\\-/]{2} . |\r\na-a ::= "a"+'},
            ["aa", "é-/\n", ""],
            ["a", "é-.a"],
        ),
        ({"grammar": 'root ::= "(" root ")" | [^()]{1,}'}, ["((1))", "ab"], ["(1", "()"]),
        ({"grammar": "?start: 'GET ' id // it's\nid: /[a-z']+/"}, ["GET a'"], ["GET "]),
        ({"grammar": 'root: n ("+" n)*\nn: INT\n%import common.INT'}, ["1+22"], ["1+"]),
        ({"grammar": 'start: "x" %json {"type": "array"}'}, ["x[1, 2]"], ["x[1,  2]"]),
        ({"structural_tag": json.dumps(CALL)}, ["", 'a <f=a>{"ok":true}</f>.'], ["<f=a>{}</f>"]),
    ],
)
def test_each_constraint_allows_its_texts_and_no_others(tiny_frontend, constraint, good, bad):
    request = request_of(tiny_frontend, constraint)
    ends = [t for t in good + bad if EOS in allowed_after(tiny_frontend, request, tokens(t))]
    assert ends == good


@pytest.mark.parametrize(
    "grammar",
    ['start: "a" <|turn|> "b"', f'start: "a" <[{TURN}]> "b"', 'root ::= "a" <|turn|> "b"'],
)
def test_a_grammar_may_name_a_special_token(tiny_frontend, grammar):
    request = request_of(tiny_frontend, {"grammar": grammar})
    assert allowed_after(tiny_frontend, request, tokens("a")) == {TURN}
    assert allowed_after(tiny_frontend, request, [*tokens("a"), TURN, *tokens("b")]) == {EOS}


def test_text_that_looks_like_a_special_token_stays_text(tiny_frontend):
    request = request_of(tiny_frontend, {"choice": ["a<|turn|>b"]})
    assert allowed_after(tiny_frontend, request, tokens("a<|turn|>b")) == {EOS}


def test_a_constraint_starts_after_the_reasoning(tiny_frontend):
    request = request_of(tiny_frontend, {"choice": ["a"], "start_after": "<|turn|>"})
    assert len(allowed_after(tiny_frontend, request, tokens("hm"))) == 259
    assert allowed_after(tiny_frontend, request, [*tokens("hm"), TURN]) == {*tokens("a")}


@pytest.mark.parametrize(
    ("settings", "after", "letters", "others"),
    [
        ({"stop_token_ids": [TURN, *tokens("b")]}, "", "a", []),
        ({"stop_token_ids": [TURN]}, "a", "ab", [EOS, TURN]),
        ({"min_tokens": 2}, "a", "ab", []),
        ({"min_tokens": 2}, "aa", "ab", [EOS]),
        ({"min_tokens": 9}, "aaa", "", [EOS]),
        ({"ignore_eos": True, "stop_token_ids": [TURN]}, "aa", "ab", [TURN]),
        ({"ignore_eos": True}, "aaa", "", [EOS]),
    ],
)
def test_an_answer_may_end_only_where_the_grammar_is_complete(
    tiny_frontend, settings, after, letters, others
):
    request = request_of(tiny_frontend, {"regex": "[ab]{1,3}"}, **settings)
    assert allowed_after(tiny_frontend, request, tokens(after)) == {*tokens(letters), *others}
    assert EOS in request.stop_token_ids


@pytest.mark.parametrize("size", [250, 300])
def test_grammars_take_several_eos_tokens_and_a_vocabulary_of_another_size(model_copy, size):
    (model_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, TURN]}))
    frontend = frontend_of(model_copy, hf_overrides={"vocab_size": size})
    request = request_of(frontend, {"grammar": 'start: "a" | "b" <[*]>'})
    assert allowed_after(frontend, request, tokens("a")) == {EOS, TURN}
    assert allowed_after(frontend, request, tokens("b")) == set(range(min(size, 259)))


@pytest.mark.parametrize("metaspace", [False, True])
def test_sentencepiece_marks_are_spaces(model_copy, metaspace):
    write_sentencepiece_tokenizer(model_copy, metaspace=metaspace)
    frontend = frontend_of(model_copy, hf_overrides={"vocab_size": 400})
    request = request_of(frontend, {"regex": "[ a-z]+"})
    decoded = {frontend.decode([20, id_])[1:] for id_ in allowed_after(frontend, request, [])}
    assert {" world", "world"} <= decoded and " Hello" not in decoded


def nested(depth):
    return reduce(lambda inner, _: {"items": inner}, range(depth - 1), {})


CHAIN = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(5000)} | {"a5000": {}}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"type": "nope"}}, "json cannot be used: .*Invalid type: nope"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems.*Leave those"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "in a circle"),
        ({"grammar": "start: start"}, "no token can come next"),
        ({"json": {"$ref": "#/$defs/a0", "$defs": CHAIN}}, "references lead too deep"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": '{"const": "\\ud800"}'}, "lone surrogate"),
        ({"json": nested(MAX_SCHEMA_NESTING + 1)}, "at most 64 deep"),
        ({"json": "[" * 200_000}, "at most 64 deep"),
        ({"json": {"title": "a" * MAX_CONSTRAINT_CHARACTERS}}, "at most 262144 characters"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "a)|(b"}, "unopened group"),
        ({"regex": 7}, "must be a string"),
        ({"choice": []}, "at least one"),
        ({"choice": "ab"}, "must be a list"),
        ({"grammar": "root ::= a"}, "needs a rule named 'a'"),
        ({"grammar": 'a ::= "a"'}, "needs a rule named 'root'"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": '\nroot ::= "a'}, "not GBNF at line 2"),
        ({"grammar": 'root ::= "\\ud800"'}, "names no character"),
        ({"grammar": "start: <nope>"}, 'unknown special token: "<nope>"\\.$'),
        ({"grammar": "start: %json {"}, "is not JSON"),
        ({"grammar": "say yes"}, "must be GBNF"),
        ({"structural_tag": CALL | {"triggers": ["x"]}}, "begin with a trigger"),
        ({"structural_tag": {"format": {}}}, "missing required field"),
        ({"regex": "a", "start_after": "</think>"}, "one token of this model"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"json_object": False}, "got none"),
        ({"regexp": "a"}, "no field 'regexp'"),
        ("a", "must be a StructuredOutputsParams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_before_the_engine_sees_it(tiny_frontend, constraint, message):
    with pytest.raises(RequestError, match=message):
        request_of(tiny_frontend, constraint)


def test_the_limits_let_through_what_is_within_them(tiny_frontend):
    request_of(tiny_frontend, {"json": nested(MAX_SCHEMA_NESTING)})
    long = {"grammar": 'start: "a" //' + "a" * (MAX_CONSTRAINT_CHARACTERS - 20)}
    request_of(tiny_frontend, long, n=100)
    with pytest.raises(RequestError, match="several requests"):
        request_of(tiny_frontend, long, n=200)


def test_a_ref_fetches_nothing(tiny_frontend, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/a.json"):
            with pytest.raises(RequestError, match="only point within the schema"):
                request_of(tiny_frontend, {"json": {"$ref": address}})
        assert not select.select([server], [], [], 0)[0]


def test_a_constraint_needs_a_tokenizer_that_llguidance_can_read(model_copy):
    with pytest.raises(RequestError, match="--skip-tokenizer-init"):
        request_of(frontend_of(model_copy, skip_tokenizer_init=True), {"regex": "a"})
    file = model_copy / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": None}))
    frontend = frontend_of(model_copy)
    assert frontend.constraints.prepare() is None  # a server still starts
    with pytest.raises(RequestError, match="cannot use this model's tokenizer"):
        request_of(frontend, {"regex": "a"})


def test_the_callers_schema_is_left_alone_and_not_shared(tiny_frontend):
    schema = {"properties": {"a": {}}}
    given = StructuredOutputsParams(schema, disable_additional_properties=True)
    params = SamplingParams(structured_outputs=given)
    tiny_frontend.start(Prompt([5], None), params)
    params.clone().structured_outputs.json["properties"].clear()
    assert schema == params.structured_outputs.json == {"properties": {"a": {}}}


def test_openai_response_formats_become_constraints():
    convert = StructuredOutputsParams.from_response_format
    assert convert(None) is convert({"type": "text"}) is None
    assert convert({"type": "json_object"}).json_object
    assert convert({"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}).json == {}
    assert convert({"type": "structural_tag", **CALL}).kind == "structural_tag"
    for bad in ({"type": "json_schema", "json_schema": {"name": "a"}}, {"type": "xml"}, "json"):
        with pytest.raises(RequestError, match="response_format"):
            convert(bad)


class Unit(enum.StrEnum):
    METRE = "m"
    ODD = 'a.b|"é'


def one_field(kind):
    return pydantic.create_model("Model", v=(kind, ...)).model_json_schema()


def one_property(schema):
    return {"properties": {"v": schema}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (one_field(dict[Unit, int]), [{}, {"m": 1}, {Unit.ODD: 1}, {"m": "1"}, {"mm": 1}]),
        (one_field(dict[Literal["a"], int]), [{"a": 1}, {"b": 1}]),
        *((one_field(kind), ["x", 1]) for kind in (Path, bytes, pydantic.Json[int])),
        (one_property({"propertyNames": {"type": "string"}, "type": "object"}), [{"a": 1}, 1]),
        (one_property(FLAG | {"propertyNames": {"pattern": "^o"}}), [{"ok": True}, {"ok": 1}]),
        (one_property({"propertyNames": {"pattern": "^o"}}), [{"on": 1}, {"no": 1}]),
        (one_property({"type": "array", "uniqueItems": False, "minContains": 2}), [[1, 1], 1]),
        (one_property({"type": "null", "if": {}, "deprecated": True}), [None, 1]),
        (one_property({"const": {"format": "path"}}), [{"format": "path"}, {}]),
        (one_property({"properties": {"format": FLAG}}), [{"format": {"ok": True}}, {"format": 1}]),
    ],
)
def test_generated_schemas_allow_what_a_validator_does(tiny_frontend, schema, values):
    request = request_of(tiny_frontend, {"json": schema})
    for value in values:
        text = json.dumps({"v": value}, ensure_ascii=False)
        ends = EOS in allowed_after(tiny_frontend, request, tokens(text))
        assert ends == Draft202012Validator(schema).is_valid({"v": value}), text
