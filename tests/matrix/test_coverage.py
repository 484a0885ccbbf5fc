"""The cases are as complete as docs/matrix.md says."""

from itertools import combinations, product
from pathlib import Path

from jaxllm.models.families import FAMILIES
from tests import tiny_poolers
from tests.matrix.cases import AXES, CASES, QUICK, SPREAD, table
from tests.matrix.models import OUTSIDE_THE_MATRIX, model_type_of, tiny_family

VALUES = {(axis, value) for axis, values in AXES.items() for value in values}


def values_in(cases):
    return {item for case in cases for item in case._asdict().items()}


def pairs_missing_from(cases):
    return {
        (a, x, b, y)
        for a, b in combinations(AXES, 2)
        for x, y in product(AXES[a], AXES[b])
        if not any((getattr(case, a), getattr(case, b)) == (x, y) for case in cases)
    }


def test_only_pairs_with_no_meaning_are_missing():
    def has_experts(name):
        return "num_experts_per_tok" in FAMILIES[name].defaults

    meaningless = {
        ("family", name, axis, True)
        for name in AXES["family"]
        for axis, part in [("ep", has_experts(name)), ("images", FAMILIES[name].tower)]
        if not part
    }
    assert pairs_missing_from(CASES) == meaningless
    # On one device there is nothing to spread, so these two need their pairs on several.
    for halves in pairs_missing_from([case for case in CASES if case.tp > 1]) - meaningless:
        pair = {halves[:2], halves[2:]}
        assert ("tp", 1) in pair or pair.isdisjoint(SPREAD)


def test_every_model_type_is_served():
    names = [*map(tiny_family, CASES), *OUTSIDE_THE_MATRIX]
    served = {*map(model_type_of, names), *tiny_poolers.ENCODER_TYPES}
    assert served == set(FAMILIES), "add it to tests/tiny_models.py"


def test_one_gpu_can_run_every_value_that_needs_no_second():
    missing = VALUES - values_in(case for case in CASES if case.devices == 1)
    assert missing == {("tp", 2), ("tp", 3), ("tp", 4), ("pp", 2), ("pp", 3)}


def test_the_quick_cases_exist_and_turn_on_every_feature():
    quick = [case for case in CASES if case.name in QUICK]
    assert len(quick) == len(QUICK)
    switches = {(axis, True) for axis in ("ep", "images", "prefix_cache", "chunking")}
    assert values_in(quick) >= switches | {("kv", "fp8"), ("adapters", "sharded")}


def test_the_docs_show_these_cases():
    page = (Path(__file__).parents[2] / "docs/matrix.md").read_text()
    assert page.endswith(f"\n\n{table()}"), "paste in the output of `python -m tests.matrix.cases`"
