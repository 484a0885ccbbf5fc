"""Finds the cases that schemas allow, one level of a value at a time.

It may leave out valid values, and never lets in an invalid one without calling `on_unenforceable`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations

from jaxllm.frontend.grammars.json_schema.cases import (
    EVERY_VALUE,
    Allowed,
    Array,
    Case,
    Condition,
    Exclusion,
    Number,
    Object,
    Part,
    Schema,
    Schemas,
    String,
    Unenforceable,
    Unevaluated,
    Union,
    Unsupported,
)
from jaxllm.frontend.grammars.json_schema.fuel import Fuel

MAX_CASES = 64  # into which conditions and exclusions may split one case
_COMPARED_LEVELS = (1, 3)  # a tag is looked for first

# A case, and the parts that wait until all its properties are known.
type _Candidate = tuple[Case, tuple[Part, ...]]


class Solver:
    def __init__(
        self, fuel: Fuel, on_unenforceable: Callable[[str], None], *, best_effort: bool
    ) -> None:
        self._fuel, self._on_unenforceable, self._best_effort = fuel, on_unenforceable, best_effort
        self._candidates: dict[Schemas, list[_Candidate]] = {}
        self._cases: dict[Schemas, list[Case]] = {}
        self._tags: dict[Union, str | None] = {}
        self._under_way: set[Schemas] = set()

    def cases(self, schemas: Schemas) -> list[Case]:
        if schemas not in self._cases:
            self._under_way.add(schemas)
            self._cases[schemas] = self._finished(self._candidates_of(schemas))
            self._under_way.remove(schemas)
        return self._cases[schemas]

    def _candidates_of(self, schemas: Schemas) -> list[_Candidate]:
        if schemas not in self._candidates:
            every: list[_Candidate] = [(case, ()) for case in EVERY_VALUE.values()]
            self._candidates[schemas] = self._narrowed(every, Schema([*schemas]))
        return self._candidates[schemas]

    def _narrowed(self, candidates: list[_Candidate], part: Part) -> list[_Candidate]:
        self._fuel.spend(1 + len(candidates) // 8)
        match part:
            case Schema():
                for inner in part.parts if candidates else ():
                    candidates = self._narrowed(candidates, inner)
                return candidates
            case Allowed():
                return [
                    (both, waiting)
                    for case, waiting in candidates
                    for other in part.by_type.get(case.type, ())
                    if (both := self._both(case, other))
                ]
            case Union():
                return list(self._alternatives(candidates, part))
            case Unevaluated():
                return [
                    (both, waiting + more)
                    for case, waiting in candidates
                    for own in self._narrowed([(EVERY_VALUE[case.type], ())], part.inner)
                    for other, more in self._decided(own)
                    if (rest := _with_unevaluated(other, part)) and (both := self._both(case, rest))
                ]
        self._fuel.spend(sum(len(waiting) for _, waiting in candidates))
        return [(case, (*waiting, part)) for case, waiting in candidates]

    def _alternatives(self, candidates: list[_Candidate], union: Union) -> Iterator[_Candidate]:
        if union.is_exclusive and union not in self._tags:
            self._tags[union] = self._tag_of(union)
        tag = self._tags.get(union)
        for index, alternative in enumerate(union.alternatives):
            rivals: tuple[Part, ...] = ()
            if union.is_exclusive and tag is None:
                rivals = (Exclusion("oneOf", union.alternatives, index),)
            for case, waiting in self._narrowed(candidates, alternative):
                yield _tagged(_tagged(case, union.tag), tag), waiting + rivals

    def _tag_of(self, union: Union) -> str | None:
        """Find a property whose constants tell the alternatives apart, to avoid comparing them."""
        groups = [[case for case, _ in self._candidates_of((each,))] for each in union.alternatives]
        cases = [case for group in groups for case in group]
        if not cases or not all(isinstance(case, Object) for case in cases):
            return None
        first = cases[0]
        likeliest = [name for name in (union.tag, *first.required) if name in first.properties]
        for name in dict.fromkeys([*likeliest, *first.properties]):
            self._fuel.spend(len(cases))
            found = [[self._constants(c.properties.get(name, ())) for c in g] for g in groups]
            sets = [set().union(*each) for each in found]
            if all(map(all, found)) and len(set().union(*sets)) == sum(map(len, sets)):
                return name
        return None

    def _constants(self, parts: Iterable[Part]) -> set[object]:
        """Return the strings and numbers that the parts limit a value to, or else nothing."""
        for part in parts:
            self._fuel.spend(1)
            if isinstance(part, Schema) and (found := self._constants(part.parts)):
                return found
            if isinstance(part, Allowed):
                cases = [case for each in part.by_type.values() for case in each]
                self._fuel.spend(sum(1 + case.size for case in cases))
                lists = [
                    case.values if isinstance(case, String | Number) else None for case in cases
                ]
                if all(lists):
                    return {value for each in lists for value in each or ()}
        return set()

    def _both(self, case: Case, other: Case) -> Case | None:
        self._fuel.spend(4 + case.size + other.size)
        return case & other

    def _finished(self, candidates: list[_Candidate], *, closes: bool = True) -> list[Case]:
        """Apply waiting parts. Objects are closed first, so a missing property tells them apart."""
        found: list[Case] = []
        emptied: list[_Candidate] = []
        served: set[Part] = set()
        for candidate in candidates:
            lists_names = isinstance(candidate[0], Object) and (
                candidate[0].properties or candidate[0].patterned
            )
            for case, waiting in self._decided(candidate):
                case = case.closed() if closes and lists_names else case
                if left := self._after_exclusions(case, waiting):
                    found += left
                    served.update(waiting)
                else:
                    emptied.append((case, waiting))
        # An alternative that always overlaps another was meant for an anyOf.
        for case, waiting in emptied if self._best_effort else ():
            kept = [each for each in waiting if not _is_one_of_exclusion(each) or each in served]
            if len(kept) < len(waiting) and (left := self._after_exclusions(case, kept)):
                self._on_unenforceable("oneOf")
                found += left
        return found

    def _decided(self, candidate: _Candidate) -> list[_Candidate]:
        """Split a candidate into one for each outcome of its conditions."""
        done: list[_Candidate] = []
        left = [candidate]
        while left:
            case, waiting = left.pop()
            condition = next((each for each in waiting if isinstance(each, Condition)), None)
            if condition is None:
                done.append((case, waiting))
                continue
            rest = [(case, tuple(each for each in waiting if each is not condition))]
            if len(done) + len(left) > MAX_CASES or self._fuel.is_low:
                self._on_unenforceable(condition.keyword)
                return [
                    (candidate[0], tuple(p for p in candidate[1] if not isinstance(p, Condition)))
                ]
            if self._may_meet(case, condition.test):
                left += self._narrowed(rest, Schema([condition.test, condition.then]))
                rest = self._narrowed(rest, Exclusion(condition.keyword, [condition.test]))
            left += self._narrowed(rest, condition.otherwise)
        return done

    def _after_exclusions(self, case: Case, waiting: Iterable[Part]) -> list[Case]:
        cases = [case]
        for part in waiting:
            if isinstance(part, Unsupported) and part.type == case.type:
                self._on_unenforceable(part.keyword)
            elif isinstance(part, Exclusion):
                schemas = (each for index, each in enumerate(part.schemas) if index != part.spared)
                try:
                    cases = self._without_any(cases, schemas, part.keyword)
                except Unenforceable:
                    self._on_unenforceable(part.keyword)
        return cases

    def _without_any(self, cases: list[Case], parts: Iterable[Part], keyword: str) -> list[Case]:
        for part in parts:
            cases = [each for case in cases for each in self._without(case, part, keyword)]
            if len(cases) > MAX_CASES:
                raise Unenforceable
        return cases

    def _without(self, case: Case, part: Part, keyword: str) -> list[Case]:
        """Return cases with values of `case` that `part` does not allow."""
        if self._fuel.is_low:
            raise Unenforceable
        if not self._may_meet(case, part):
            return [case]
        match part:
            case Schema():
                left = [
                    each for inner in part.parts for each in self._without(case, inner, keyword)
                ]
                return [case] if case in left else left
            case Allowed():
                left = [case]
                for other in part.by_type[case.type]:
                    self._fuel.spend(len(left) * (1 + case.size + other.size) ** 2 // 64)
                    ways = [way for each in left for way in each.without(other, keyword) if way]
                    left = [way for way in ways if self._may_be_filled(way, case)]
                    if len(left) > MAX_CASES:
                        raise Unenforceable
                return [case] if case in left else left
            case Union():
                pairs = combinations(part.alternatives, 2) if part.is_exclusive else ()
                in_two = [each for pair in pairs for each in self._within(case, Schema([*pair]))]
                return self._without_any([case], part.alternatives, keyword) + in_two
            case Exclusion():
                return self._within(case, Union(part.schemas))
            case Condition():
                passing = self._within(case, part.test)
                failing = self._without(case, part.test, keyword)
                return [
                    *self._without_any(passing, [part.then], keyword),
                    *self._without_any(failing, [part.otherwise], keyword),
                ]
            case Unsupported() if part.type != case.type:
                return []
        raise Unenforceable

    def _within(self, case: Case, part: Part) -> list[Case]:
        return self._finished(self._narrowed([(case, ())], part), closes=False)

    def _may_be_filled(self, way: Case, case: Case) -> bool:
        """Whether there are values for what `way` needs and `case` did not."""
        if not isinstance(way, Array | Object):
            return True
        needed = set(way.needed().values()) - set(case.needed().values())
        return all(each in self._under_way or self.cases(each) for each in needed)

    def _may_meet(self, case: Case, part: Part) -> bool:
        """Return False only if no value of the case is valid by the part."""
        return all(self._overlaps(case, part, levels) for levels in _COMPARED_LEVELS)

    def _overlaps(self, case: Case, part: Part, levels: int) -> bool:
        self._fuel.spend(1)
        match part:
            case Schema():
                return all(self._overlaps(case, inner, levels) for inner in part.parts)
            case Union():
                return any(self._overlaps(case, each, levels) for each in part.alternatives)
            case Unevaluated():
                return self._overlaps(case, part.inner, levels)
            case Allowed():
                return any(
                    self._cases_overlap(case, other, levels)
                    for other in part.by_type.get(case.type, ())
                )
        return True

    def _cases_overlap(self, case: Case, other: Case, levels: int) -> bool:
        if isinstance(case, Object):
            self._fuel.spend(len(case.required) + len(other.required))
            pairs = ((case.value(n), other.value(n)) for n in (*case.required, *other.required))
        elif not (both := self._both(case, other)):
            return False
        else:
            indices = range(len(both.needed()) if isinstance(both, Array) else 0)
            pairs = ((case.item(index), other.item(index)) for index in indices)
        return not levels or all(
            any(
                all(self._overlaps(inner, schema, levels - 1) for schema in theirs)
                for inner, _ in self._candidates_of(own)
            )
            for own, theirs in pairs
        )


def _is_one_of_exclusion(part: Part) -> bool:
    return isinstance(part, Exclusion) and part.spared is not None


def _tagged(case: Case, tag: str | None) -> Case:
    """Require a union's tag, which pydantic needs even if it has a default."""
    if isinstance(case, Object) and tag in case.properties and tag not in case.required:
        return replace(case, required=(tag, *case.required))
    return case


def _with_unevaluated(case: Case, part: Unevaluated) -> Case:
    rest = part.items if isinstance(case, Array) else part.properties
    if not rest or not isinstance(case, Array | Object):
        return case
    if case.is_literal:  # it lists what no keyword has evaluated
        only_rest: Case = type(case)(others=(rest,))
        return case & only_rest
    if case.others:
        return case
    if isinstance(case, Array) or not case.patterned:
        return replace(case, others=(rest,))
    return case.with_unmatched(rest)
