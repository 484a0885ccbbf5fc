"""A schema's meaning: parts that must all hold, and cases, which are sets of values of one type.

`case & other` is the values in both, or None if there are plainly none. `case.without(other)` is
cases that hold values of the first and none of the second.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

from jaxllm.types.errors import RequestError

type Exact = int | Fraction
type Schemas = tuple["Schema", ...]  # a value must be valid by each


class Unenforceable(Exception):
    """The values that remain cannot be expressed as cases."""


@dataclass(eq=False, repr=False)
class Schema:
    parts: list["Part"] = field(default_factory=list)

    @cached_property
    def negations(self) -> dict[str, "Schema"]:
        return {}

    def negated(self, keyword: str) -> "Schema":
        """Return the negation. It is cached, so that recursive schemas terminate."""
        return self.negations.setdefault(keyword, Schema([Exclusion(keyword, [self])]))


@dataclass(eq=False)
class Allowed:
    """The value is in one of the cases for its type."""

    by_type: dict[str, list["Case"]]


@dataclass(eq=False)
class Union:
    alternatives: list[Schema]
    is_exclusive: bool = False
    tag: str | None = None  # the property that OpenAPI's `discriminator` names


@dataclass(eq=False)
class Exclusion:
    """The value is valid by none of the schemas, but for the one at the index `spared`."""

    keyword: str
    schemas: list[Schema]
    spared: int | None = None


@dataclass(eq=False)
class Condition:
    keyword: str
    test: Schema
    then: Schema
    otherwise: Schema


@dataclass(eq=False)
class Unevaluated:
    """The properties and items that `inner` does not speak of have schemas of their own."""

    inner: Schema
    properties: Schema | None
    items: Schema | None


@dataclass(eq=False)
class Unsupported:
    """A keyword for values of this type that no grammar here can follow."""

    keyword: str
    type: str


type Part = Schema | Allowed | Union | Exclusion | Condition | Unevaluated | Unsupported

ANYTHING = Schema()
NOTHING = Schema([Allowed({})])


def _both[T](first: Iterable[T], second: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys([*first, *second]))


def _common[T](first: dict[T, None] | None, second: dict[T, None] | None) -> dict[T, None] | None:
    if first is None or second is None:
        return second if first is None else first
    fewer, more = sorted((first, second), key=len)
    return {each: None for each in fewer if each in more}


@dataclass(frozen=True)
class Count:
    """How many characters, items or properties there may be."""

    least: int = 0
    most: float = math.inf

    def __and__(self, other: "Count") -> "Count":
        return Count(max(self.least, other.least), min(self.most, other.most))

    def __bool__(self) -> bool:
        return self.least <= self.most

    def others(self) -> Iterator["Count"]:
        if self.least:
            yield Count(most=self.least - 1)
        if self.most < math.inf:
            yield Count(least=int(self.most) + 1)


@dataclass(frozen=True)
class Constant:
    type: str  # "null" or "boolean"
    values: frozenset[bool | None]
    size: ClassVar[int] = 1

    def __and__(self, other: Self) -> Self | None:
        return replace(self, values=left) if (left := self.values & other.values) else None

    def without(self, other: Self, keyword: str) -> list[Self | None]:
        return [replace(self, values=left)] if (left := self.values - other.values) else []


@dataclass(frozen=True)
class Number:
    type: ClassVar[str] = "number"
    is_integer: bool = False
    # Each bound is a number, and 1 or -1 if the range ends just above or below it, or else 0.
    low: tuple[Exact | float, int] = (-math.inf, 0)
    high: tuple[Exact | float, int] = (math.inf, 0)
    step: Fraction | None = None
    values: dict[Exact, None] | None = None

    @property
    def size(self) -> int:
        return len(self.values or ()) // 4

    def __and__(self, other: "Number") -> "Number | None":
        step = self.step or other.step
        if self.step and other.step:
            step = self.step * (self.step / other.step).denominator
            if step.numerator > 2**64:
                raise RequestError("the common multiple of its multipleOf has too many digits.")
        both = Number(
            self.is_integer or other.is_integer,
            max(self.low, other.low),
            min(self.high, other.high),
            step,
        )
        if (values := _common(self.values, other.values)) is None:
            return None if both._is_empty() else both
        kept = dict.fromkeys(filter(both._has, values))
        return Number(values=kept) if kept else None

    def without(self, other: "Number", keyword: str) -> list["Number | None"]:
        if self.values is not None:
            return [self & Number(values={v: None for v in self.values if not other._has(v)})]
        if other.values is not None:
            ends = [-math.inf, *sorted(other.values), math.inf]
            return [self & Number(low=(a, 1), high=(b, -1)) for a, b in pairwise(ends)]
        own, theirs = self.spacing(), other.spacing()
        if theirs and (not own or own % theirs):
            raise Unenforceable
        (low, above), (high, below) = other.low, other.high
        return [self & Number(high=(low, above - 1)), self & Number(low=(high, below + 1))]

    def spacing(self) -> Exact | None:
        return (self.step or 1).numerator if self.is_integer else self.step

    def _has(self, value: Exact) -> bool:
        if self.values is not None and value not in self.values:
            return False
        spacing = self.spacing()
        return self.low <= (value, 0) <= self.high and not (spacing and value % spacing)

    def _is_empty(self) -> bool:
        (low, above), (high, _) = self.low, self.high
        if isinstance(low, float) or isinstance(high, float) or not (spacing := self.spacing()):
            return self.low > self.high
        first = low + (-low % spacing or above * spacing)
        return (first, 0) > self.high


@dataclass(frozen=True)
class String:
    type: ClassVar[str] = "string"
    length: Count = field(default_factory=Count)
    patterns: tuple[str, ...] = ()  # in Rust's syntax
    formats: tuple[str, ...] = ()
    values: dict[str, None] | None = None
    excluded: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return len(self.values or ()) // 8 + len(self.excluded) + len(self.patterns)

    def __and__(self, other: "String") -> "String | None":
        length, excluded = self.length & other.length, _both(self.excluded, other.excluded)
        patterns, formats = _both(self.patterns, other.patterns), _both(self.formats, other.formats)
        if (values := _common(self.values, other.values)) is None:
            return String(length, patterns, formats, excluded=excluded) if length else None
        barred = set(excluded)
        kept = {v: None for v in values if length.least <= len(v) <= length.most if v not in barred}
        return String(patterns=patterns, formats=formats, values=kept) if kept else None

    def without(self, other: "String", keyword: str) -> list["String | None"]:
        if {*other.patterns, *other.formats} - {*self.patterns, *self.formats}:
            raise Unenforceable
        if other.values is not None:
            return [self & String(excluded=tuple(other.values))]
        return [self & String(length) for length in other.length.others()]


@dataclass(frozen=True)
class Array:
    type: ClassVar[str] = "array"
    length: Count = field(default_factory=Count)
    prefix: tuple[Schemas, ...] = ()
    others: Schemas = ()
    is_literal: bool = False  # from an enum or a const

    @property
    def size(self) -> int:
        return len(self.prefix)

    def item(self, index: int) -> Schemas:
        return self.prefix[index] if index < len(self.prefix) else self.others

    def needed(self) -> dict[str, Schemas]:
        """Return the schemas of the items that every such array has, by index."""
        indices = range(min(self.length.least, len(self.prefix) + 1))
        return {str(index): self.item(index) for index in indices}

    def __and__(self, other: "Array") -> "Array | None":
        indices = range(max(len(self.prefix), len(other.prefix)))
        prefix = tuple(_both(self.item(index), other.item(index)) for index in indices)
        length, others = self.length & other.length, _both(self.others, other.others)
        return (
            Array(length, prefix, others, self.is_literal or other.is_literal) if length else None
        )

    def without(self, other: "Array", keyword: str) -> list["Array | None"]:
        """Subtract `other`. Of the items after the prefixes, only the first is made to differ."""
        ways = [Array(length) for length in other.length.others()]
        ways += [
            Array(Count(least=index + 1), ((),) * index + ((schema.negated(keyword),),))
            for index in range(max(len(self.prefix), len(other.prefix)) + 1)
            for schema in other.item(index)
        ]
        return [self & way for way in ways]


@dataclass(frozen=True, eq=False, repr=False)
class Patterned:
    """One schema's `patternProperties`. Only llguidance runs regexes, so these are not merged."""

    listed: tuple[str, ...]
    patterns: dict[str, Schema]
    others: Schema


@dataclass(frozen=True)
class Object:
    type: ClassVar[str] = "object"
    properties: dict[str, Schemas] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    others: Schemas = ()  # empty unless a schema speaks of them
    patterned: tuple[Patterned, ...] = ()
    names: Schemas = ()
    count: Count = field(default_factory=Count)
    is_literal: bool = False

    @property
    def size(self) -> int:
        return len(self.properties) + len(self.required) + len(self.patterned)

    def value(self, name: str) -> Schemas:
        return self.properties.get(name, self.others)

    def needed(self) -> dict[str, Schemas]:
        """Return the schemas of the properties that every such object has, by name."""
        needed = {name: self.value(name) for name in self.required}
        if self.count.least > len(self.properties):
            needed.setdefault("*", self.others)
        return needed

    def closed(self) -> "Object":
        """Forbid properties that the schema does not name, unless it asks for others."""
        named = {name: self.value(name) for name in _both(self.properties, self.required)}
        if self.others or (not self.patterned and self.count.least > len(named)):
            return self
        if not self.patterned:
            return replace(self, properties=named, others=(NOTHING,))
        return replace(self, properties=named).with_unmatched(NOTHING)

    def with_unmatched(self, schema: Schema) -> "Object":
        """Apply `schema` to the properties that are neither listed nor matched by a pattern."""
        patterns = {pattern: ANYTHING for each in self.patterned for pattern in each.patterns}
        rest = Patterned(tuple(self.properties), patterns, schema)
        return replace(self, others=(ANYTHING,), patterned=(*self.patterned, rest))

    def __and__(self, other: "Object") -> "Object | None":
        listed = self.properties | other.properties
        both = Object(
            {name: _both(self.value(name), other.value(name)) for name in listed},
            _both(self.required, other.required),
            _both(self.others, other.others),
            _both(self.patterned, other.patterned),
            _both(self.names, other.names),
            self.count & other.count,
            self.is_literal or other.is_literal,
        )
        lacks_one = any(NOTHING in both.value(name) for name in both.required)
        return None if lacks_one or not both.count & Count(len(both.required)) else both

    def without(self, other: "Object", keyword: str) -> list["Object | None"]:
        if other.patterned or other.names:
            raise Unenforceable
        ways = [Object({name: (NOTHING,)}) for name in other.required]
        ways += [
            Object({name: (schema.negated(keyword),)}, (name,))
            for name in _both(other.properties | self.properties, self.required)
            for schema in other.value(name)
        ]
        ways += [Object(count=count) for count in other.count.others()]
        if not self.properties and not other.properties:  # of two maps
            ways += [Object(others=(s.negated(keyword),), count=Count(1)) for s in other.others]
        return [self & way for way in ways]


# Any, as the operands of `&` and `without` are of one type, which a union could not say.
type Case = Any

EVERY_VALUE: dict[str, Case] = {
    "null": Constant("null", frozenset([None])),
    "boolean": Constant("boolean", frozenset([False, True])),
    "number": Number(),
    "string": String(),
    "array": Array(),
    "object": Object(),
}
