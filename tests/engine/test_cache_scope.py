"""Requests with different cache scopes share nothing, and so learn nothing of each other."""

import pytest
from msgspec.structs import replace

from jaxllm.engine.balance import Balancer
from jaxllm.types.requests import Tile
from jaxllm.types.step import TileCapacity
from tests.engine.simulator import Rig, solo
from tests.engine.test_balance import ROOMY, place, text
from tests.engine.test_scheduler import chunk_sizes, request


def scoped(scope, prompt, **fields):
    return replace(request(prompt), cache_scope=scope, **fields)


@pytest.mark.parametrize(("scope", "sizes"), [(b"a", [[9], [1]]), (b"b", [[9, 9]])])
def test_a_request_waits_only_for_a_prefix_of_its_own_scope(scope, sizes):
    rig, second = Rig(), scoped(scope, range(9))
    rig.finish(scoped(b"a", range(9)), second)
    assert chunk_sizes(rig) == sizes
    assert rig.answer(second) == solo(second)


@pytest.mark.parametrize("together", [False, True])
def test_an_image_is_encoded_once_for_each_scope(together):
    rig = Rig(tiles=TileCapacity(slots=4, tokens=2, per_step=4))
    tiles = [Tile(start=1, key=b"image", pixels=b"", columns=2)]
    scopes = [b"a", b"b", b"a", b"b"]
    requests = [scoped(scope, [first, 0, 0, 5], tiles=tiles) for first, scope in enumerate(scopes)]
    for batch in [requests] if together else zip(requests):
        rig.finish(*batch)
    assert sum(len(plan.tiles) for plan in rig.executor.plans) == 2
    assert all(rig.answer(each) == solo(each) for each in requests)


@pytest.mark.parametrize(("scope", "follows"), [(b"a", True), (b"b", False)])
def test_prefix_routing_matches_only_within_a_cache_scope(scope, follows):
    balancer = Balancer([ROOMY] * 2)
    home = place(balancer, scoped(b"a", text(1000)), "first")
    assert (place(balancer, scoped(scope, text(1000))) == home) == follows
