"""Which codes, scales and inputs of a group-quantized weight each device holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from jaxllm.parallel.sharding import PADDING, Axis, Layout
from jaxllm.quantization.groups.matrix import GroupMatrix
from jaxllm.quantization.groups.packing import Codes
from jaxllm.quantization.interface import Part, Shards, experts_by_device
from jaxllm.quantization.scales import stored_blocks
from pallas_kernels.mixed_input import MIN_GROUP


def device_group(inputs: Axis, group: int | None, layout: Layout) -> int:
    """Return the largest power of two that cuts every shard into pieces with one scale each.

    Padding needs a scale of zero where it stands for heads, whose inputs are not zero.
    """
    indices = layout.indices(inputs)
    groups = indices // (group or layout.size(inputs))
    changes = groups[:, 1:] != groups[:, :-1]
    if inputs.unit is None:
        changes &= indices[:, 1:] != PADDING
    if step := int(np.gcd.reduce(np.nonzero(changes)[1] + 1)):
        return step & -step
    return max(MIN_GROUP, 1 << (indices.shape[1] - 1).bit_length())


@dataclass(frozen=True)
class SortedCodes(Codes):
    """The codes of the `GroupMatrix` in `stored`, with its inputs sorted into their groups."""

    stored: GroupMatrix

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        codes, order = self.stored.stored, self.stored.read_order()
        if order is None:
            return codes.read(index)
        return codes.read(index[:1]).take(order[index[1:]], axis=1)


def grid_shards(
    parts: Sequence[Part], read: Callable[[Any], np.ndarray], like: Any, group: int, layout: Layout
) -> Shards:
    """Return the shards of a leaf with a value for each output and each `group` of inputs.

    `read` gives a matrix's values [out, stored groups], or [out, 1] for whole rows. Padding is 0.
    """
    experts = experts_by_device(parts[0].axes, layout)
    shape = like.sharding.shard_shape(like.shape)

    @cache  # for this weight, as each device may need a part of every matrix
    def stored(part: int, expert: int) -> np.ndarray:
        return read(parts[part].matrices[expert]).astype(like.dtype, copy=False)

    def shard(rank: int) -> np.ndarray:
        out, start = np.zeros((experts.shape[1], *shape[-2:]), like.dtype), 0
        for number, (axes, matrices) in enumerate(parts):
            rows, inputs = (layout.indices(axis)[rank] for axis in axes[-2:])
            columns = stored_blocks(inputs[None], group, matrices[0].group)[0].max(axis=1)
            for own, expert in zip(out[:, start : start + len(rows)], experts[rank], strict=True):
                if expert != PADDING:
                    own[:] = stored(number, expert).take(rows, 0).take(columns, 1, mode="clip")
                    own[rows == PADDING] = own[:, columns == PADDING] = 0
            start += len(rows)
        return out.reshape(shape)

    return shard


def order_shards(part: Part, like: Any, layout: Layout) -> Shards:
    """Return the columns of the whole input that each device takes. Padding lies past its end."""
    experts = experts_by_device(part.axes, layout).clip(0)
    shape, width = like.sharding.shard_shape(like.shape), like.shape[-1]

    @cache
    def whole(expert: int) -> np.ndarray:
        columns = np.arange(width, dtype=like.dtype)
        if (order := part.matrices[expert].read_order()) is not None:
            columns[: len(order)] = order
        return columns

    def shard(rank: int) -> np.ndarray:
        start = rank * shape[-1] % width
        return np.reshape([whole(e)[start : start + shape[-1]] for e in experts[rank]], shape)

    return shard
