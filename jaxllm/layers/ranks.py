"""Runs a mixer under attention data parallelism: each rank on its own part of a step's tokens."""

from collections.abc import Callable

import jax

from jaxllm.layers.batch import Batch
from jaxllm.layers.kv_cache import Paging
from jaxllm.parallel import mesh


def mix_by_rank[State](
    mix: Callable[[jax.Array, Batch, State], tuple[jax.Array, State]],
    ranks: int,
    x: jax.Array,
    batch: Batch,
    state: State,
) -> tuple[jax.Array, State]:
    """Return `mix`'s result for all of x [tokens, hidden], which has each rank's tokens in turn."""
    assert batch.paging is not None
    slot_mapping, ragged = batch.paging
    x, positions, cos_sin, slot_mapping, slots = jax.tree.map(
        lambda rows: mesh.own_rows(rows, ranks),
        (x, batch.positions, batch.cos_sin, slot_mapping, ragged.slots),
    )
    paging = Paging(slot_mapping, ragged._replace(slots=slots, positions=positions))
    with mesh.within_rank(ranks):
        y, state = mix(x, Batch(positions, paging, cos_sin), state)
    return mesh.join_rows(y, ranks), state
