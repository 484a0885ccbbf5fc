"""How a layer finds its matrices in the one array that holds every adapter."""

from dataclasses import dataclass, field

import jax

from pallas_kernels.lora_pool.segments import Segments, padded

ALIGNMENT = 64  # of each layer's first column, and each expert's


def count_columns(inputs: int, outputs: tuple[int, ...]) -> int:
    """Counts the columns that a layer, or one of its experts, takes in the LoRA pool."""
    return -(-(len(outputs) * inputs + sum(outputs)) // ALIGNMENT) * ALIGNMENT


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapters:
    """One layer's view of the LoRA pool. Each part of a fused layer has its own A and B.

    Row r of a slot holds row r of each part's A, then column r of each part's B, already scaled.
    Rows from a segment's rank on may hold anything finite. A layer's experts follow each other.
    """

    lora_pool: jax.Array  # [slots, max rank, columns]
    segments: Segments
    place: jax.Array  # int32 [2]: the first column / ALIGNMENT, and the row in `segments.ranks`
    inputs: int = field(metadata={"static": True})  # columns of each A
    outputs: tuple[int, ...] = field(metadata={"static": True})  # all equal after the first
    # int32 [1], where this device's A covers only a window of the inputs, or its B of the outputs.
    first_input: jax.Array | None = None
    first_output: jax.Array | None = None
    experts: int = field(default=1, metadata={"static": True})  # on this device

    @property
    def expert_columns(self) -> int:
        return count_columns(self.inputs, self.outputs)

    @property
    def padded_rank(self) -> int:
        return padded(self.lora_pool.shape[1])
