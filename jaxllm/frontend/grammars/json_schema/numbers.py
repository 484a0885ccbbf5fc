"""Enforces the numbers of a normalized schema exactly.

llguidance holds them as floats, so it rounds long integers. Near a bound with a fraction it errs
too: between 0, exclusive, and 0.5 it allows 0, and up to 0.25 it does not allow 0.2.
"""

import re
import reprlib
from decimal import Decimal
from typing import Any

from jaxllm.types.errors import RequestError

MAX_DIGITS = 400  # of a bound; the largest float has 309
_LARGEST_SAFE = 2**53 - 1
_JUST_INSIDE = Decimal("1e-9")
_LOWS, _HIGHS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")

type Normalized = dict[str, Any]


def is_misread(schema: Normalized) -> bool:
    """Whether llguidance would not allow exactly these numbers."""
    bounds = [schema[keyword] for keyword in (*_LOWS, *_HIGHS) if keyword in schema]
    has_fraction = schema["type"] == "number" and any(isinstance(each, float) for each in bounds)
    return has_fraction or any(abs(each) > _LARGEST_SAFE for each in schema.get("enum", bounds))


def can_be_step(step: float) -> bool:
    """Whether llguidance reads this `multipleOf`. It multiplies by 10 until no fraction is left,
    in floats, so 0.07 becomes 7000000000000001, and the result must fit in 32 bits.
    """
    scaled = step
    while scaled % 1:
        scaled *= 10
    return scaled < 2**32


def can_be_narrowed(schema: Normalized) -> bool:
    """Whether llguidance can allow every listed number, or a part of the range."""
    if "enum" in schema:
        return not is_misread(schema)
    lows = [schema[keyword] for keyword in _LOWS if keyword in schema]
    highs = [-schema[keyword] for keyword in _HIGHS if keyword in schema]
    return all(each < _LARGEST_SAFE for each in lows + highs)


def narrowed(schema: Normalized) -> Normalized:
    """Move a schema's bounds inwards, to where llguidance reads them correctly."""
    if not can_be_narrowed(schema):
        raise RequestError(
            "numbers beyond 2**53 cannot be enforced beside multipleOf, nor in an object with "
            f"patternProperties, propertyNames or a count of properties: {reprlib.repr(schema)}."
        )
    moved = dict(schema)
    for (inclusive, exclusive), inwards in ((_LOWS, 1), (_HIGHS, -1)):
        if abs(moved.get(inclusive, moved.get(exclusive, 0))) > _LARGEST_SAFE:
            moved.pop(exclusive, None)
            moved[inclusive] = -inwards * _LARGEST_SAFE
        elif exclusive in moved and abs(moved[exclusive]) < 1e6:
            moved[inclusive] = float(Decimal(str(moved.pop(exclusive))) + inwards * _JUST_INSIDE)
    return moved


def terminal(schema: Normalized) -> str:
    """Return the body of a Lark terminal for an `enum`, or a range with no `multipleOf`."""
    if "enum" in schema:
        return " | ".join(f'"{_decimal(each):f}"' for each in schema["enum"])
    shape = "/0|[1-9][0-9]*/" if schema["type"] == "integer" else r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
    low, high = (
        next(((_decimal(schema[k]), k == keywords[0]) for k in keywords if k in schema), None)
        for keywords in (_LOWS, _HIGHS)
    )
    ways = []
    if positive := _magnitudes(low, high):
        ways.append(f"({' & '.join([shape, *positive])})")
    mirrored = (bound and (bound[0].copy_negate(), bound[1]) for bound in (high, low))
    if (low is None or low[0] < 0) and (negative := _magnitudes(*mirrored)):
        ways.append(f'"-" ({" & ".join([shape, "~/[0.]+/", *negative])})')
    return " | ".join(ways)


def _decimal(number: float) -> Decimal:
    return Decimal(str(number))


def _magnitudes(low: tuple[Decimal, bool] | None, high: tuple[Decimal, bool] | None) -> list[str]:
    """Return the terms that an unsigned number must match. Bounds are (value, inclusive)."""
    if high and (high[0] < 0 or high == (0, False)):
        return []
    terms = [f"/{_below(*high)}/" if high else "/.+/"]
    if low and (low[0] > 0 or low == (0, False)):
        terms.append(f"~/{_below(low[0], not low[1])}/")
    return terms


def _below(bound: Decimal, or_equal: bool) -> str:
    """Return a regex for the well-formed unsigned numbers that are less than the bound."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    if len(whole) > MAX_DIGITS:
        raise RequestError(f"a bound may have at most {MAX_DIGITS} digits; got {len(whole)}.")
    smaller = [f"[0-9]{{1,{len(whole) - 1}}}"] if len(whole) > 1 else []
    smaller += [
        f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if digit != "0"
    ]
    ways = [rf"({'|'.join(smaller)})(\.[0-9]+)?"] if smaller else []
    for found in re.finditer("(0*)([1-9])", fraction):
        same, zeros = rf"{whole}\.{fraction[: found.start()]}", len(found[1])
        ways.append(f"{same}(0*|0{{{zeros}}}[0-{int(found[2]) - 1}][0-9]*)")
    if fraction or or_equal:
        ways.append(whole)
    if or_equal:
        ways.append(rf"{whole}\.{fraction}0*")
    return "|".join(ways)
