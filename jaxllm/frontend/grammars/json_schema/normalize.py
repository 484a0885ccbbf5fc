"""Normalizes a JSON schema to the few keywords that llguidance follows exactly.

In the result, a schema is a `$ref` to one of the definitions, an `anyOf`, or of one `type`. Every
object says what its other properties are.
"""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from jaxllm.frontend.grammars.json_schema import numbers, patterns
from jaxllm.frontend.grammars.json_schema.cases import (
    EVERY_VALUE,
    Array,
    Case,
    Constant,
    Count,
    Exact,
    Number,
    Object,
    Schemas,
    String,
)
from jaxllm.frontend.grammars.json_schema.formats import FORMATS
from jaxllm.frontend.grammars.json_schema.fuel import Fuel
from jaxllm.frontend.grammars.json_schema.reader import read
from jaxllm.frontend.grammars.json_schema.solver import Solver
from jaxllm.progress import log
from jaxllm.types.errors import RequestError

type Normalized = dict[str, Any]

_LONGEST = 2**24  # more characters or items than any answer has, and few enough for llguidance
_INLINED_CHARACTERS = 200
_STEPS_OF_A_TRIAL = 5000


class Normalizer:
    """Normalizes schemas that have their definitions, and the limit on the work, in common."""

    def __init__(self) -> None:
        self.definitions: dict[str, Normalized] = {}
        self._fuel = Fuel()

    def normalize(self, written: dict[str, Any], *, best_effort: bool) -> Normalized:
        """Normalize one schema.

        What cannot be enforced is refused, or with `best_effort` logged.
        """
        on_unenforceable = _warn_of if best_effort else _refuse
        solver = Solver(self._fuel, on_unenforceable, best_effort=best_effort)
        try:
            return _Document(solver, self._fuel, on_unenforceable, self.definitions).write(
                (read(written),)
            )
        except RecursionError:
            raise RequestError("its references lead too deep, or in a circle.") from None
        finally:
            self._fuel.release()


@cache
def _warn_of(keyword: str) -> None:
    log.warning(
        'A schema has a "%s" that is not fully enforced, so check the answers. A "strict" tool or '
        "response_format is enforced in full, or refused.",
        keyword,
    )


def _refuse(keyword: str) -> None:
    reason = {
        "pattern": ", as it has look-around, \\b or a back-reference",
        "patternProperties": ", as a name may match two patterns, or one has look-around",
        "multipleOf": ", as it has too many digits, in decimal or as a float",
        "oneOf": ", as its alternatives may overlap and it is no anyOf",
    }.get(keyword, "")
    raise RequestError(
        f'its "{keyword}" cannot be enforced{reason}. Leave those keywords out and check them on '
        'the answer, or set "strict" to false, or in structured_outputs best_effort to true.'
    )


class _Document:
    def __init__(
        self,
        solver: Solver,
        fuel: Fuel,
        on_unenforceable: Callable[[str], None],
        definitions: dict[str, Normalized],
    ) -> None:
        self._solver, self._fuel, self._on_unenforceable = solver, fuel, on_unenforceable
        self._definitions = definitions
        self._possible: set[Schemas] = set()  # those that some value is valid by
        self._written: dict[Schemas, Normalized] = {}
        self._names: dict[Any, str] = {}
        self._overlapping: dict[frozenset[str], bool] = {}
        self._unwritten: list[tuple[str, list[Case]]] = []

    def write(self, root: Schemas) -> Normalized:
        self._find_possible(root)
        if root not in self._possible:
            raise RequestError(f"Unsatisfiable schema: no value is valid{self._dead_end(root)}.")
        written = self._schema(root)
        while self._unwritten:
            name, cases = self._unwritten.pop()
            self._definitions[name] = self._union(cases)
        assert written is not False
        return written

    def _find_possible(self, root: Schemas) -> None:
        """Find the satisfiable schemas, as llguidance refuses a document with any that is not."""
        reached, seen = [root], {root}
        for schemas in reached:
            for case in self._solver.cases(schemas):
                self._fuel.spend(1 + case.size // 4)
                reached += [each for each in dict.fromkeys(_inner(case)) if each not in seen]
                seen.update(_inner(case))
        while reached:
            left = []
            for schemas in reversed(reached):
                if any(map(self._is_possible, self._solver.cases(schemas))):
                    self._possible.add(schemas)
                else:
                    left.append(schemas)
            reached = left[::-1] if len(left) < len(reached) else []

    def _is_possible(self, case: Case) -> bool:
        if not isinstance(case, Array | Object):
            return True
        self._fuel.spend(1 + case.size // 4)
        if isinstance(case, Object) and case.others not in self._possible:
            values = case.properties.values()
            if sum(each in self._possible for each in values) < case.count.least:
                return False
        return self._possible.issuperset(case.needed().values())

    def _dead_end(self, schemas: Schemas) -> str:
        path: list[str] = []
        while len(path) < 8 and (cases := self._solver.cases(schemas)):
            needed = [each for each in cases[0].needed().items() if each[1] not in self._possible]
            if not needed:
                break
            name, schemas = needed[0]
            path.append(name[:50])
        return f" for {'.'.join(path)}, which is required" if path else ""

    def _schema(self, schemas: Schemas) -> Any:
        if schemas not in self._possible:
            return False
        if schemas not in self._written:
            cases = list(filter(self._is_possible, self._solver.cases(schemas)))
            self._written[schemas] = self._placed(cases)
        return self._written[schemas]

    def _placed(self, cases: list[Case]) -> Normalized:
        """Return a short schema inline, and any other as a `$ref` to its one definition."""
        if all(each in cases for each in EVERY_VALUE.values()):
            return {}
        if any(isinstance(each, Array | Object) for each in cases):
            key: Any = repr(cases)
        elif len(key := json.dumps(written := self._union(cases))) <= _INLINED_CHARACTERS:
            return written
        self._fuel.spend(len(key) // 100)
        if key not in self._names:
            self._names[key] = name = str(len(self._definitions))
            self._definitions[name] = {}
            self._unwritten.append((name, cases))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _union(self, cases: list[Case]) -> Normalized:
        written = [self._case(each) for each in cases]
        return written[0] if len(written) == 1 else {"anyOf": written}

    def _case(self, case: Case) -> Normalized:
        match case:
            case Constant():
                return {"type": case.type, "enum": sorted(case.values, key=bool)}
            case Number():
                return _number(case, self._on_unenforceable)
            case String():
                return _string(case)
            case Array():
                prefix = (
                    {"prefixItems": list(map(self._schema, case.prefix))} if case.prefix else {}
                )
                items = {"items": self._schema(case.others)}
                return {"type": "array"} | prefix | items | _count(case.length, "Items")
        return self._object(case)

    def _object(self, case: Object) -> Normalized:
        others = self._schema(case.others)
        listed = {n: self._schema(case.value(n)) for n in (*case.properties, *case.required)}
        if others is False:
            listed = {name: each for name, each in listed.items() if each is not False}
        more = self._patterned(case)
        if case.names and (pattern := self._names_pattern(case)) is not None:
            more.append({"patternProperties": {pattern: {}}, "additionalProperties": False})
        written = {"type": "object", "properties": listed, "required": list(case.required)}
        count = self._enforceable_count(case, listed, is_closed=others is False and not more)
        written |= {"additionalProperties": others} | _count(count, "Properties")
        return written | {"allOf": more} if more else written

    def _patterned(self, case: Object) -> list[Normalized]:
        """Write `patternProperties`. Overlapping patterns become one, with any of their schemas."""
        regexes = sorted({regex for each in case.patterned for regex in each.patterns})
        if overlap := len(regexes) > 1 and self._overlap(frozenset(regexes)):
            self._on_unenforceable("patternProperties")
        written = []
        for each in case.patterned:
            others = self._schema((each.others,))
            by_regex = {regex: self._schema((s,)) for regex, s in each.patterns.items()}
            if overlap:
                ways = (by_regex.get(regex, others) for regex in regexes)
                possible = [way for way in ways if way is not False]
                by_regex = {patterns.any_of(regexes): {"anyOf": possible} if possible else False}
            written.append(
                {
                    "properties": {name: {} for name in each.listed},
                    "patternProperties": by_regex,
                    "additionalProperties": others,
                }
            )
        return written

    def _overlap(self, regexes: frozenset[str]) -> bool:
        if regexes not in self._overlapping:
            self._fuel.spend(_STEPS_OF_A_TRIAL)
            self._overlapping[regexes] = patterns.may_overlap(sorted(regexes))
        return self._overlapping[regexes]

    def _names_pattern(self, case: Object) -> str | None:
        strings = [each for each in self._solver.cases(case.names) if each.type == "string"]
        if String() in strings:
            return None
        ways = [_name_patterns(each) for each in strings]
        if case.patterned or any(len(each) != 1 or None in each for each in ways):
            self._on_unenforceable("propertyNames")
            return None
        return patterns.any_of(str(pattern) for [pattern] in ways) or r"[^\s\S]"

    def _enforceable_count(self, case: Object, listed: Normalized, *, is_closed: bool) -> Count:
        """Return the property count that llguidance can enforce.

        It counts optional properties only up to one, and only in a closed object.
        """
        required, present = len(case.required), sum(each is not False for each in listed.values())
        least = case.count.least if case.count.least > required else 0
        most = math.inf if is_closed and case.count.most >= present else case.count.most
        if present == required:
            return Count(least, most)
        if least and not (is_closed and least == required + 1):
            self._on_unenforceable("minProperties")
            least = 0
        if most < math.inf and not (is_closed and most == required + 1):
            self._on_unenforceable("maxProperties")
            most = math.inf
        return Count(least, most)


def _inner(case: Case) -> list[Schemas]:
    if isinstance(case, Array):
        return [*case.prefix, case.others]
    if not isinstance(case, Object):
        return []
    patterned = [(s,) for each in case.patterned for s in (*each.patterns.values(), each.others)]
    return [*case.properties.values(), case.others, *patterned]


def _count(count: Count, noun: str) -> Normalized:
    most = {f"max{noun}": min(count.most, _LONGEST)} if count.most < math.inf else {}
    return {f"min{noun}": count.least} | most if count.least else most


def _json(number: Exact) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _number(case: Number, on_unenforceable: Callable[[str], None]) -> Normalized:
    if case.values is not None:
        return {"type": "number", "enum": list(map(_json, case.values))}
    written: Normalized = {"type": "integer" if case.is_integer else "number"}
    step = case.step and case.spacing()
    for keyword, inwards, (bound, is_exclusive) in (
        ("minimum", 1, case.low),
        ("maximum", -1, case.high),
    ):
        if isinstance(bound, float):
            continue
        if step:  # to a multiple, as llguidance misreads some bounds between them
            bound += inwards * (-inwards * bound % step or abs(is_exclusive) * step)
            is_exclusive = 0
        written[f"exclusive{keyword.title()}" if is_exclusive else keyword] = _json(bound)
    if step and numbers.can_be_step(_json(step)):
        written["multipleOf"] = _json(step)
    elif step:
        on_unenforceable("multipleOf")
    return written


def _string(case: String) -> Normalized:
    more: list[Normalized] = [{"pattern": each} for each in case.patterns]
    more += [{"pattern": p} if (p := FORMATS[name]) else {"format": name} for name in case.formats]
    if case.excluded:
        more.append({"pattern": patterns.none_of(case.excluded)})
    written = {"type": "string"} | _count(case.length, "Length")
    if case.values is not None:
        written |= {"enum": list(case.values)}
    return written | {"allOf": more} if len(more) > 1 else written | dict(*more)


def _name_patterns(case: String) -> list[str | None]:
    """Return the patterns that a name must match. None is a format only llguidance knows."""
    found = [*case.patterns, *(FORMATS[name] for name in case.formats)]
    if case.values is not None:
        found.append(patterns.one_of(case.values))
    if case.excluded:
        found.append(patterns.none_of(case.excluded))
    if case.length != Count():
        most = "" if case.length.most > _LONGEST else case.length.most
        found.append(f"^{patterns.ANY_CHARACTER}{{{case.length.least},{most}}}$")
    return found
