"""Finds the cases that schemas allow, one level of a value at a time.

It may leave out valid values, and never lets in an invalid one without calling `give_way`.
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
type _Draft = tuple[Case, tuple[Part, ...]]


class Solver:
    def __init__(self, fuel: Fuel, give_way: Callable[[str], None], *, best_effort: bool) -> None:
        self._fuel, self._give_way, self._best_effort = fuel, give_way, best_effort
        self._drafts: dict[Schemas, list[_Draft]] = {}
        self._cases: dict[Schemas, list[Case]] = {}
        self._tags: dict[Union, str | None] = {}
        self._under_way: set[Schemas] = set()

    def cases(self, schemas: Schemas) -> list[Case]:
        if schemas not in self._cases:
            self._under_way.add(schemas)
            self._cases[schemas] = self._finished(self._drafts_of(schemas))
            self._under_way.remove(schemas)
        return self._cases[schemas]

    def _drafts_of(self, schemas: Schemas) -> list[_Draft]:
        if schemas not in self._drafts:
            every: list[_Draft] = [(case, ()) for case in EVERY_VALUE.values()]
            self._drafts[schemas] = self._narrowed(every, Schema([*schemas]))
        return self._drafts[schemas]

    def _narrowed(self, drafts: list[_Draft], part: Part) -> list[_Draft]:
        self._fuel.spend(1 + len(drafts) // 8)
        match part:
            case Schema():
                for inner in part.parts if drafts else ():
                    drafts = self._narrowed(drafts, inner)
                return drafts
            case Allowed():
                return [
                    (both, waiting)
                    for case, waiting in drafts
                    for other in part.by_type.get(case.type, ())
                    if (both := self._both(case, other))
                ]
            case Union():
                return list(self._in_turn(drafts, part))
            case Unevaluated():
                return [
                    (both, waiting + more)
                    for case, waiting in drafts
                    for own in self._narrowed([(EVERY_VALUE[case.type], ())], part.inner)
                    for other, more in self._decided(own)
                    if (rest := _with_unevaluated(other, part)) and (both := self._both(case, rest))
                ]
        self._fuel.spend(sum(len(waiting) for _, waiting in drafts))
        return [(case, (*waiting, part)) for case, waiting in drafts]

    def _in_turn(self, drafts: list[_Draft], union: Union) -> Iterator[_Draft]:
        if union.is_exclusive and union not in self._tags:
            self._tags[union] = self._tag_of(union)
        tag = self._tags.get(union)
        for index, alternative in enumerate(union.alternatives):
            rivals: tuple[Part, ...] = ()
            if union.is_exclusive and tag is None:
                rivals = (Exclusion("oneOf", union.alternatives, index),)
            for case, waiting in self._narrowed(drafts, alternative):
                yield _tagged(_tagged(case, union.tag), tag), waiting + rivals

    def _tag_of(self, union: Union) -> str | None:
        """A property whose constants tell the alternatives apart, which spares comparing them."""
        groups = [[case for case, _ in self._drafts_of((each,))] for each in union.alternatives]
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
        """Strings and numbers of which a value must be one. Empty if none are plainly listed."""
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

    def _finished(self, drafts: list[_Draft], *, closes: bool = True) -> list[Case]:
        """Objects are closed first, so that a property which they lack can tell them apart."""
        found: list[Case] = []
        emptied: list[_Draft] = []
        served: set[Part] = set()
        for draft in drafts:
            lists_names = isinstance(draft[0], Object) and (
                draft[0].properties or draft[0].patterned
            )
            for case, waiting in self._decided(draft):
                case = case.closed() if closes and lists_names else case
                if left := self._after_exclusions(case, waiting):
                    found += left
                    served.update(waiting)
                else:
                    emptied.append((case, waiting))
        # An alternative that always overlaps another was meant for an anyOf.
        for case, waiting in emptied if self._best_effort else ():
            kept = [each for each in waiting if not _is_rivalry(each) or each in served]
            if len(kept) < len(waiting) and (left := self._after_exclusions(case, kept)):
                self._give_way("oneOf")
                found += left
        return found

    def _decided(self, draft: _Draft) -> list[_Draft]:
        """One draft for each way in which its conditions can go."""
        done: list[_Draft] = []
        left = [draft]
        while left:
            case, waiting = left.pop()
            condition = next((each for each in waiting if isinstance(each, Condition)), None)
            if condition is None:
                done.append((case, waiting))
                continue
            rest = [(case, tuple(each for each in waiting if each is not condition))]
            if len(done) + len(left) > MAX_CASES or self._fuel.is_low:
                self._give_way(condition.keyword)
                return [(draft[0], tuple(p for p in draft[1] if not isinstance(p, Condition)))]
            if self._may_meet(case, condition.test):
                left += self._narrowed(rest, Schema([condition.test, condition.then]))
                rest = self._narrowed(rest, Exclusion(condition.keyword, [condition.test]))
            left += self._narrowed(rest, condition.otherwise)
        return done

    def _after_exclusions(self, case: Case, waiting: Iterable[Part]) -> list[Case]:
        cases = [case]
        for part in waiting:
            if isinstance(part, Unsupported) and part.type == case.type:
                self._give_way(part.keyword)
            elif isinstance(part, Exclusion):
                schemas = (each for index, each in enumerate(part.schemas) if index != part.spared)
                try:
                    cases = self._without_any(cases, schemas, part.keyword)
                except Unenforceable:
                    self._give_way(part.keyword)
        return cases

    def _without_any(self, cases: list[Case], parts: Iterable[Part], keyword: str) -> list[Case]:
        for part in parts:
            cases = [each for case in cases for each in self._without(case, part, keyword)]
            if len(cases) > MAX_CASES:
                raise Unenforceable
        return cases

    def _without(self, case: Case, part: Part, keyword: str) -> list[Case]:
        """Cases that hold values of this one which the part does not allow."""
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
        """False only if no value of the case is valid by the part."""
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
                for inner, _ in self._drafts_of(own)
            )
            for own, theirs in pairs
        )


def _is_rivalry(part: Part) -> bool:
    return isinstance(part, Exclusion) and part.spared is not None


def _tagged(case: Case, tag: str | None) -> Case:
    """pydantic needs a union's tag, though the schema does not require one that has a default."""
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
