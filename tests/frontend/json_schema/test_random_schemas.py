"""Seeded random schemas: whatever their grammars allow, `jsonschema` must call valid."""

import json
import random
from decimal import Context, Decimal

import pytest
from jsonschema import Draft202012Validator

from jaxllm import RequestError
from tests.frontend.json_schema.support import allows, allows_text, matcher_of, random_text

WIDE = Context(prec=400)
NAMES = ["a", "b", "c"]
VALUES = [None, True, False, 0, 1, 2, -3, 0.5, 2**60 + 1, "", "a", "ab", [], [1], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def below():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def bound():
        return rng.choice([0, 1, -3, 0.5, -0.25, 2**60 + 1])

    keywords = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES[:-1], 2)]),
        "enum": lambda: rng.sample(VALUES, 4),
        "required": names,
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$"]),
        "dependentRequired": lambda: {rng.choice(NAMES): names()},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
        **dict.fromkeys(
            ["minLength", "maxLength", "minItems", "maxItems", "maxProperties"],
            lambda: rng.randint(0, 2),
        ),
    }
    nested = {
        "properties": lambda: {name: below() for name in names()},
        "patternProperties": lambda: {"^[ad]": inner()},
        "prefixItems": several,
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], several),
        **dict.fromkeys(["additionalProperties", "items"], below),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], inner),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
    }
    if rng.random() < 0.1:
        return rng.random() < 0.5
    if rng.random() < 0.15:  # as the alternatives of a tagged union are
        tag = {"enum": rng.sample(VALUES[2:12], rng.randint(1, 2))}
        return {"type": "object", "properties": {rng.choice("aab"): tag}}
    chosen = rng.sample(list(keywords), rng.randint(0, 2)) + ["type"] * rng.randint(0, 1)
    if depth:
        chosen += rng.sample([*nested, "properties", "properties", "oneOf", "if"], 3)
    return {keyword: (keywords | nested)[keyword]() for keyword in chosen}


def random_value(rng, depth=2):
    if not depth or rng.random() < 0.4:
        return rng.choice(VALUES)
    if rng.random() < 0.3:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(1, 3))}


def served_and_checked(seed):
    rng = random.Random(seed)
    schema = {"allOf": [random_schema(rng, 1 + seed % 2)]}
    try:
        matcher = matcher_of(schema)
    except RequestError:
        return False
    validator = Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
    texts = [random_text(matcher, rng) for _ in range(8)]
    values = [random_value(rng) for _ in range(40)]
    for text in texts + [json.dumps(value) for value in values if allows(matcher, value)]:
        if "e" not in text.lower() or "multipleOf" not in str(schema):  # too wide for Decimal's %
            assert validator.is_valid(json.loads(text, parse_float=Decimal)), (schema, text)
    return True


def test_no_grammar_allows_an_invalid_value():
    assert sum(map(served_and_checked, range(300))) > 150


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_range_allows_exactly_its_numbers(kind):
    rng = random.Random(0)
    bounds = [0, 1, -1, 0.5, 0.25, 0.05, -0.101, 99.99, 100, 1e-7, 2**53 + 1, -(2**63), 1e20, 1e300]
    nudges = [0, 1, -1, *([Decimal("0.001"), Decimal("-0.05")] if kind == "number" else [])]
    numbers = [Decimal(str(bound)).fma(1, nudge, WIDE) for bound in bounds for nudge in nudges]
    numbers = [each for each in numbers if kind == "number" or each == int(each)]
    for _ in range(60):
        low, high = sorted(rng.sample(bounds, 2))
        lows = [{"minimum": low}, {"exclusiveMinimum": low}, {}]
        highs = [{"maximum": high}, {"exclusiveMaximum": high}, {}]
        schema = {"type": kind} | rng.choice(lows) | rng.choice(highs)
        validator = Draft202012Validator(
            json.loads(json.dumps(schema | {"type": "number"}), parse_float=Decimal)
        )
        if valid := list(filter(validator.is_valid, numbers)):
            matcher = matcher_of(schema)
            allowed = [n for n in numbers if allows_text(matcher, f"{n.normalize(WIDE):f}")]
            assert allowed == valid, schema
