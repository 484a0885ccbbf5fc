"""How a Triton kernel finds a segment's matrices in the LoRA pool."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from pallas_kernels.lora_pool.adapters import ALIGNMENT, Adapters
from pallas_kernels.lora_pool.segments import RANK_BLOCK

_ALIGNMENT, BLOCK = tl.constexpr(ALIGNMENT), tl.constexpr(RANK_BLOCK)


class Sizes(NamedTuple):
    """The sizes that are compiled into a kernel. All layers of a kind share them."""

    max_rank: int
    padded_rank: int
    lora_pool_columns: int
    inputs: int
    parts: int
    first: int  # outputs of the first part
    other: int  # and of each other one
    experts: int
    expert_columns: int
    splits: int
    padded_splits: int


def sizes(adapters: Adapters, splits: int) -> Sizes:
    _, max_rank, columns = adapters.lora_pool.shape
    outputs = adapters.outputs
    return Sizes(
        *(max_rank, adapters.padded_rank, columns),
        *(adapters.inputs, len(outputs), outputs[0], outputs[-1]),
        *(adapters.experts, adapters.expert_columns, splits, triton.next_power_of_2(splits)),
    )


def operands(adapters: Adapters) -> tuple[jax.Array, ...]:
    return adapters.lora_pool, adapters.segments.slots, adapters.segments.ranks, adapters.place


@triton.jit
def look_up(pointer):
    """Loads from a small table, and asks the L2 cache to keep it: every layer waits for it."""
    return tl.load(pointer, eviction_policy="evict_last")


@triton.jit
def locate(adapters, segment, segments, SIZES: tl.constexpr):
    """Returns where a segment's first A starts, and its rank."""
    lora_pool, slots, ranks, place = adapters
    slot = look_up(slots + segment)
    if SIZES.experts > 1:
        lora_pool += slot % SIZES.experts * SIZES.expert_columns
        slot //= SIZES.experts
    first_row = slot.to(tl.int64) * SIZES.max_rank
    matrices = lora_pool + first_row * SIZES.lora_pool_columns + look_up(place) * _ALIGNMENT
    return matrices, look_up(ranks + look_up(place + 1) * segments + segment)
