"""Schemas as people and generators write them, against `jsonschema`."""

import json
import re
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from jsonschema import Draft202012Validator, validators

from jaxllm import RequestError
from jaxllm.frontend.grammars.json_schema.fuel import STEPS_WITHOUT_TURN, Fuel
from jaxllm.frontend.grammars.json_schema.normalize import Normalizer
from jaxllm.sampling_params import StructuredOutputsParams
from tests.frontend.json_schema.support import (
    allows,
    allows_text,
    compiled,
    forget_warnings,
    matcher_of,
)

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
IDS = [1180591620717411303, 1180591620717411999]
ROUNDED = 1180591620717411328
DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def check(schema, values):
    validator = validators.validator_for(schema, Draft202012Validator)(schema)
    valid = list(filter(validator.is_valid, values))
    matcher = matcher_of(schema)
    assert [each for each in values if allows(matcher, each)] == valid
    assert 0 < len(valid) < len(values)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "integer", "enum": IDS}, [*IDS, ROUNDED]),
        ({"const": -(10**30) - 1}, [-(10**30) - 1, -(10**30)]),
        ({"enum": ["a", None, 0.5, IDS[0]]}, ["a", None, 0.5, *IDS, ROUNDED]),
        ({"const": {"ids": IDS}}, [{"ids": IDS}, {"ids": [ROUNDED, IDS[1]]}, {"ids": IDS[:1]}]),
        (INT64, [-(2**63) - 1, -(2**63), 0, 2**63 - 1, 2**63, 0.5]),
        ({"type": "integer", "exclusiveMinimum": IDS[0]}, [IDS[0], IDS[0] + 1, 10**30]),
        ({"type": "integer", "maximum": IDS[0]}, [IDS[0], IDS[0] + 1, ROUNDED, -1]),
        ({"type": "number", "minimum": 0, "maximum": 1e20}, [0, 2.5, 10**20, 10**20 + 1, -1]),
        ({"type": "number", "minimum": -1.7976931348623157e308}, [-2.5, 7, -(10**309)]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.25}, [0, 0.2, 0.25, 0.26]),
        ({"type": "number", "multipleOf": 0.1, "maximum": 0.25}, [0.2, 0.3]),
        (INTEGER | {"multipleOf": 5, "exclusiveMinimum": -5, "maximum": 12}, [-5, 0, 10, 12, 15]),
        (INTEGER | {"multipleOf": 5, "minimum": -7, "exclusiveMaximum": 10}, [-10, -5, 5, 10]),
        (INT64 | {"multipleOf": 5}, [-10, 11, 2**63 + 2]),
        ({"patternProperties": {"^a": INT64}}, [{"a": 7}, {"a": 2**63}]),
        (
            {"type": "array", "prefixItems": [TEXT], "items": INT64, "minItems": 2, "maxItems": 3},
            [["a"], ["a", 1], ["a", 1, 2**63 - 1], ["a", 1, 2, 3], [1, 1]],
        ),
        (
            record(["id"], tag=TEXT, id={"enum": IDS}, next={"$ref": "#"}),
            [{"id": IDS[0], "next": {"tag": "", "id": each}} for each in (IDS[1], ROUNDED)],
        ),
    ],
)
def test_numbers_are_exact(schema, values):
    check(schema, values)


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, '{\n  "a": [ 1, "b" ]}', ['{"a":  [1]}', '{"a":[  "b"]}', ' {"a":[]}']),
        ({"disable_any_whitespace": True}, '{"a":[1,"b"]}', ['{"a": []}', '{"a":[ "b"]}']),
        ({"whitespace_pattern": "[ /]*"}, '{"a":  [/1,  "b"]}', ['{\n"a":[]}']),
    ],
)
def test_white_space_is_the_same_beside_a_long_number(options, good, bad):
    matcher = matcher_of(record(a={"type": "array", "items": {"anyOf": [INT64, TEXT]}}), **options)
    assert [text for text in (good, *bad) if allows_text(matcher, text)] == [good]


def test_a_schema_within_a_grammar_keeps_its_long_numbers():
    grammar = f'start: "id=" %json {json.dumps({"enum": IDS})} "." | %json {json.dumps(TEXT)}'
    matcher = compiled(StructuredOutputsParams(grammar=grammar))
    assert allows_text(matcher, f"id={IDS[0]}.") and allows_text(matcher, '"a"')
    assert not allows_text(matcher, f"id={ROUNDED}.")


def test_long_numbers_that_cannot_be_kept_are_refused():
    with pytest.raises(RequestError, match="patternProperties"):
        matcher_of({"patternProperties": {"^a": {"enum": IDS}}})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (record(["a"], a=TEXT), {"a": ""}),
        (record(["a", "unlisted"], a=TEXT), {"a": "", "unlisted": [1]}),
        ({"allOf": [record(a=TEXT), record(["b"], b=TEXT)]}, {"a": "", "b": ""}),
        (
            {"$ref": "#/$defs/A", "$defs": {"A": record(a=TEXT)}} | record(b=TEXT),
            {"a": "", "b": ""},
        ),
        (record(a=TEXT) | {"anyOf": [record(b=TEXT), record(c=TEXT)]}, {"a": "", "c": ""}),
        (record(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}]}, {"a": "", "b": ""}),
        (record(a=TEXT) | {"patternProperties": {"^x-": INTEGER}}, {"a": "", "x-1": 1}),
        ({"allOf": [record(a=TEXT), {"patternProperties": {"^x": INTEGER}}]}, {"a": "", "x": 1}),
        (record(a=TEXT) | {"if": {"required": ["a"]}, "then": record(b=TEXT)}, {"a": "", "b": ""}),
    ],
)
def test_an_object_has_only_the_properties_that_its_schemas_name(schema, value):
    matcher = matcher_of(
        record(inner={"type": "array", "items": schema}) | {"$defs": {"A": record(a=TEXT)}}
    )
    assert allows(matcher, {"inner": [value]})
    assert not allows(matcher, {"inner": [value | {"invented": 1}]})


def test_properties_merge_at_every_level_and_a_shared_definition_stays_closed():
    base = {"$ref": "#/$defs/Base"}
    schema = record(plain=base, extended={"allOf": [base, record(inner=record(b=TEXT))]})
    matcher = matcher_of(schema | {"$defs": {"Base": record(inner=record(a=TEXT))}})
    both = {"inner": {"a": "", "b": ""}}
    assert allows(matcher, {"extended": both}) and not allows(matcher, {"plain": both})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        {"type": "object", "required": ["a"]},
        record(a=TEXT) | {"additionalProperties": True},
        record(a=TEXT) | {"additionalProperties": INTEGER},
        record(["a"], a=TEXT) | {"minProperties": 2},
        {"allOf": [record(a=TEXT), {"additionalProperties": {}}]},
    ],
)
def test_an_object_stays_open_if_it_says_so_or_lists_nothing(schema):
    assert allows(matcher_of(schema), {"a": "", "other": 1})


@pytest.mark.parametrize("name", ["a", "\\u0061"])
def test_a_listed_property_cannot_come_again_in_an_open_object(name):
    matcher = matcher_of(record(a=TEXT) | {"additionalProperties": True})
    assert not allows_text(matcher, f'{{"a": "", "{name}": 1}}')


@pytest.mark.parametrize("name", ["Page[int]", "a b", "Größe", "50%", "a#b", "List<T>", "a%20b"])
def test_a_reference_may_hold_an_unescaped_name(name):
    matcher = matcher_of(record(v={"$ref": f"#/$defs/{name}"}) | {"$defs": {name: INTEGER}})
    assert allows(matcher, {"v": 1}) and not allows(matcher, {"v": ""})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": INTEGER}},
        {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": INTEGER}}},
        {"$ref": "#/$defs/A/oneOf/1", "$defs": {"A": {"oneOf": [TEXT, INTEGER]}}},
        {"$ref": "#name", "$defs": {"A": INTEGER | {"$anchor": "name"}}},
        {"$id": "http://a.test/b/c", "$ref": "d", "$defs": {"A": INTEGER | {"$id": "/b/d"}}},
        {"$id": "urn:a:b", "$ref": "urn:a:b#/$defs/A", "$defs": {"A": INTEGER}},
        {"$dynamicRef": "#name", "$defs": {"A": INTEGER | {"$dynamicAnchor": "name"}}},
        {"$schema": "http://json-schema.org/schema#", **INTEGER},
        {"$schema": "https://json-schema.org/draft-07/schema", **INTEGER},
        {"$defs": {"unused": {"$ref": "nowhere.json"}}, **INTEGER},
    ],
)
def test_references_resolve_in_every_dialect(schema):
    check(schema, [1, ""])


SHAPES = [{"kind": "a", "x": 1}, {"kind": "a"}, {"kind": "b"}, {"kind": "b", "x": 1}, {"x": 1}, {}]
SHAPE = record(kind={"enum": ["a", "b"]}, x=INTEGER)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [{"not": {}}, TEXT]}, ["", 1]),
        (record(never={"not": {}}, a=TEXT), [{"a": ""}, {"never": 1}]),
        (record(v={"$ref": "#/$defs/No"}) | {"$defs": {"No": {"enum": []}}}, [{}, {"v": 1}]),
        ({"not": {"type": "null"}}, [None, 1, {}]),
        (TEXT | {"not": {"enum": ["", "ab", "a]"]}}, ["", "a", "ab", "abc", "a]", "b"]),
        (INTEGER | {"not": {"const": 0}}, [-1, 0, 1]),
        (INTEGER | {"oneOf": [{"minimum": 1}, {"maximum": 5}]}, [0, 1, 5, 6]),
        ({"oneOf": [{"const": n, "title": "a"} for n in range(2000)]}, [1999, 2000]),
        (
            {"oneOf": [{"type": "array", "items": each} for each in (TEXT, INTEGER)]},
            [[], [1], [""]],
        ),
        (SHAPE | {"oneOf": [{"required": ["kind"]}, {"required": ["x"]}]}, SHAPES),
        (SHAPE | {"not": {"required": ["kind", "x"]}}, SHAPES),
        (SHAPE | {"if": record(kind={"const": "a"}), "then": {"required": ["x"]}}, SHAPES),
        (SHAPE | {"if": record(kind={"const": "a"}), "else": {"required": ["x"]}}, SHAPES),
        (SHAPE | {"dependentRequired": {"x": ["kind"]}}, SHAPES),
        (SHAPE | {"minProperties": 1, "maxProperties": 9}, SHAPES),
        ({"allOf": [SHAPE], "unevaluatedProperties": TEXT}, [{"x": 1, "y": ""}, {"y": 1}]),
        ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}, {"abc": 1}]),
        (record(next={"$ref": "#", "type": "object"}), [{"next": {"next": {}}}, {"next": 1}]),
        (TEXT | {"minLength": 2.0, "maxLength": 2**53}, ["a", "ab"]),
        ({"type": "array", "maxItems": 2**31 - 1, "minItems": 1}, [[], [1, 2]]),
    ],
)
def test_combined_schemas_allow_what_a_validator_does(schema, values):
    check(schema, values)


@pytest.mark.parametrize("keyword", ["format", "contentEncoding"])
def test_base64_is_enforced(keyword):
    matcher = matcher_of(TEXT | {keyword: "base64"})
    assert all(allows(matcher, b64encode(bytes(range(n, 256))).decode()) for n in range(250, 257))
    assert not any(allows(matcher, each) for each in ("a", "a b=", "YQ", "YQ==YQ=="))


def test_loose_keywords_of_hand_written_tools_are_accepted():
    marked = TEXT | {"required": True, "enum": None, "format": None, "maxLength": None}
    matcher = matcher_of({"type": "object", "properties": {"a": marked}, "required": None})
    assert allows(matcher, {"a": ""}) and not allows(matcher, {})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^[\]]+$", "ab", "a[b"),
        (r"^{[a-z]+}$", "{a}", "a"),
        (r"^a{x}]$", "a{x}]", "a"),
        (r"^[a&&b~~]+$", "a&~b", "c"),
        (r"^[+--]$", ",", "."),
        (r"^[\w-.]\_\<\/$", "-_</", "-_/"),
        (r'^[^"]+$', "a\n\\", 'a"'),
        (r"^[^\\/]+$", 'a\t"', "a\\"),
        (r"^[^]$", "\n", ""),
        (r"^[^]]+$", "a", "]"),
        (r"^a[]?$", "a", "a]"),
        (r"^.$", "é", "\r"),
        (r"^\ud83d\ude00\cJ\0[\b]$", "😀\n\0\b", "a"),
        (r"^[\u0020-\ud7ff\ud800-\udfff]$", "é", "\n"),
        (r"^(?<year>\d{2})(?<$x>\p{Lu})$", "12É", "12é"),
        (r"(?i)\Aa{,2}\Z", "aA", "aaa"),
    ],
)
def test_patterns_are_ecma_262s(pattern, good, bad):
    matcher = matcher_of(TEXT | {"pattern": pattern})
    assert allows(matcher, good) and not allows(matcher, bad)
    matcher = matcher_of({"patternProperties": {pattern: INTEGER}})
    assert allows(matcher, {good: 1}) and not allows(matcher, {good: ""})


def response_format(schema, **strict):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}
    return StructuredOutputsParams.from_response_format(wanted)


@pytest.mark.parametrize(
    ("pattern", "good"),
    [
        (r"^(?!00)[0-9]{4}$", "1234"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-1.5"),
        (r"^(?=.*(a|[)]))\w+(?<!_)$", "ab"),
        (r"^\b([ab])\1$", "aa"),
    ],
)
def test_look_around_is_left_out_unless_strict_and_the_rest_holds(caplog, pattern, good):
    forget_warnings()
    assert re.search(pattern, good)
    for strict in ({}, {"strict": False}, {"strict": None}):
        matcher = compiled(
            response_format(TEXT | {"pattern": pattern, "title": str(strict)}, **strict)
        )
        assert allows(matcher, good) and not allows(matcher, "!")
    assert caplog.text.count('"pattern" that is not fully enforced') == 1
    with pytest.raises(RequestError, match="look-around"):
        compiled(response_format(TEXT | {"pattern": pattern}, strict=True))


@pytest.mark.parametrize(
    ("keyword", "beside", "good", "bad"),
    [
        ({"multipleOf": 0.07}, {"maximum": 1}, 0.14, 2),
        ({"multipleOf": 2**40}, INTEGER, 2**41, 0.5),
        ({"patternProperties": {"^a": TEXT, "b$": TEXT}}, {}, {"ab": ""}, {"b": 1}),
        ({"patternProperties": {"^a": TEXT, "^.": {}}}, record(x=TEXT), {"b": 1}, {"x": 1}),
        ({"patternProperties": {"^(?!a)": INTEGER}}, record(["a"], a=TEXT), {"a": ""}, {"a": 1}),
    ],
)
def test_what_llguidance_cannot_follow_is_not_enforced_unless_strict(keyword, beside, good, bad):
    matcher = compiled(response_format(keyword | beside))
    assert allows(matcher, good) and not allows(matcher, bad)
    with pytest.raises(RequestError, match=f'"{next(iter(keyword))}" cannot be enforced'):
        compiled(response_format(keyword | beside, strict=True))


def test_patterns_that_cannot_overlap_keep_their_own_values():
    schema = {"patternProperties": {"^[a-z]+$": TEXT, "^[0-9]+$": INTEGER}}
    check(schema, [{"a": "", "1": 1}, {"a": 1}, {"1": ""}])


def test_large_schemas_take_turns_and_small_ones_wait_for_none():
    large = record(**{f"p{n}": INTEGER | {"minimum": n} for n in range(2500)})
    under_way = Fuel()
    under_way.spend(STEPS_WITHOUT_TURN + 1)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(Normalizer().normalize, large, best_effort=False)
            pool.submit(Normalizer().normalize, record(a=TEXT), best_effort=False).result(60)
            assert not wait([waiting], 1).done
        finally:
            under_way.release()
        waiting.result(60)


def test_alternatives_that_always_overlap_are_served_unless_strict():
    schema = {"oneOf": [record(a=TEXT), record(b=TEXT)]}
    assert allows(compiled(response_format(schema)), {"a": ""})
    with pytest.raises(RequestError, match="Unsatisfiable"):
        compiled(response_format(schema, strict=True))


def test_a_union_of_many_tagged_objects_is_enforced():
    kinds = [record(kind={"const": f"k{n}"}, **{f"v{n}": {"$ref": "#"}}) for n in range(400)]
    matcher = matcher_of({"oneOf": kinds})
    assert allows(matcher, {"kind": "k399", "v399": {"kind": "k0"}})
    assert not allows(matcher, {}) and not allows(matcher, {"kind": "k1", "v2": {"kind": "k0"}})


def test_too_many_conditions_are_not_enforced_unless_strict():
    names = [f"p{n}" for n in range(40)]
    needs = {name: [other] for name, other in zip(names[::2], names[1::2], strict=True)}
    schema = record(**dict.fromkeys(names, TEXT)) | {"dependentRequired": needs}
    assert allows(compiled(response_format(schema)), {"p0": "", "p1": ""})
    with pytest.raises(RequestError, match='"dependentRequired" cannot be enforced'):
        compiled(response_format(schema, strict=True))


@pytest.mark.parametrize("kind", ["json_object", "text"])
@pytest.mark.parametrize("beside", [{"schema": TEXT}, {"json_schema": {"schema": TEXT}}])
def test_a_schema_in_another_response_format_is_refused(kind, beside):
    with pytest.raises(RequestError, match=r'takes no schema.*"json_schema"'):
        StructuredOutputsParams.from_response_format({"type": kind, **beside})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "#/$defs/Gone"}, "'#/\\$defs/Gone' points to nothing"),
        (record(["a"], a=record(["b"], b={"enum": []})), "no value is valid for a.b"),
        (record(["a"], a={"$ref": "#"}), "Unsatisfiable"),
        (record(a="string"), "must be an object or a boolean; got 'string'"),
        ({"required": "a"}, '"required" of'),
        ({"allOf": [{"multipleOf": 10**400 + n} for n in range(20)]}, "too many digits"),
        ({"oneOf": [record(a={"$ref": "#/$defs/0"})], "$defs": DOUBLING}, "too many"),
        ({"pattern": "(" * 10**5 + ")" * 10**5}, "nest groups"),
        ({"pattern": "[a"}, "never closes"),
        (
            {"allOf": [{"anyOf": [record(**{f"{c}{n}": TEXT}) for c in "ab"]} for n in range(30)]},
            "too many",
        ),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, message):
    with pytest.raises(RequestError, match=message):
        matcher_of(schema)
