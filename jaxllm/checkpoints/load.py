"""Fills an abstract model's weights from a checkpoint, one device's shard at a time."""

import math
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.checkpoints.arrays import to_devices
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.safetensors import read_into
from jaxllm.checkpoints.views import unstack
from jaxllm.parallel.sharding import PADDING, Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.interface import Part, Shards, Transfer, experts_by_device
from jaxllm.quantization.registry import format_of
from jaxllm.types.tensor import Tensor, Widened

# Each reader holds one shard, or a piece of it, in host memory until that has reached its device.
MAX_READERS = 8
# A piece is whole experts or rows, at least one.
PIECE_BYTES = 64 << 20  # to an H100, both 16 MiB and whole matrices load a third slower


def load_weights(
    checkpoint: ModelCheckpoint, model: nnx.Module, layout: Layout
) -> Generator[jax.Array]:
    """Yield the model's leaves, on its mesh."""
    return leaves_of(model, partial(load_weight, checkpoint, layout))


def leaves_of(
    model: nnx.Module, make: Callable[[Weight, list[str]], list[jax.Array]]
) -> Generator[jax.Array]:
    """Yield the leaves that `make` gives each weight, in order. It runs on several threads."""
    with weight_threads() as threads:
        for leaves in threads.map(make, *zip(*named_weights(model), strict=True)):
            yield from leaves


def weight_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(MAX_READERS, os.cpu_count() or 1), "jaxllm-load")


def load_weight(
    checkpoint: ModelCheckpoint, layout: Layout, weight: Weight, names: list[str]
) -> list[jax.Array]:
    """Return one weight's leaves. They share no memory with the checkpoint."""
    abstract = weight.get_value()
    if not weight.sources[0].axes:
        return [to_devices(checkpoint.cache_scales[names[0]], abstract.sharding)]
    parts = [
        Part(source.axes, unstack(checkpoint.tensors[name]))
        for source, name in zip(weight.sources, names, strict=True)
    ]
    if weight.offset:
        parts = [Part(axes, (Widened(one, weight.offset),)) for axes, (one,) in parts]
    format = format_of(weight, names, layout)
    transfer = format.transfer(abstract, layout)
    others = jax.tree.leaves(abstract)[len(transfer.leaves) :]
    small = [
        _assemble(like.sharding, shards)
        for like, shards in zip(others, format.small_leaves(parts, abstract, layout), strict=True)
    ]
    # An update's arrays go whole, so that it compiles nothing. Orbax has chunks of its own.
    by_rows = all(each[0].file.suffix == ".safetensors" for _, each in parts)
    values = [Part(axes, (*map(format.values, each),)) for axes, each in parts]
    return [*_load(values, transfer, layout, by_rows), *small]


def compile_loader(model: nnx.Module, layout: Layout) -> None:
    """Compile what an update will run, for a start that loads nothing or quantizes in pieces."""
    for weight, names in named_weights(model):
        transfer = format_of(weight, names, layout).transfer(weight.get_value(), layout)
        _programs(transfer, *_pieces(transfer))


class _Programs(NamedTuple):
    """The executables that load a weight in pieces. Each is None where it is not needed."""

    convert: Any
    zeros: Any
    insert: Any


@cache  # kept here, as JAX's own cache may be cleared or outgrown before an update
def _programs(transfer: Transfer, count: int, step: int) -> _Programs:
    like, sharding, convert, zeros, insert = (
        transfer.leaves,
        transfer.sent.sharding,
        None,
        None,
        None,
    )
    sent, *piece = (
        one.update(shape=(one.shape[0] // count * step, *one.shape[1:]))
        for one in (transfer.sent, *like)
    )
    if transfer.convert:
        convert = _convert.lower(sent, transfer.convert, sharding).compile()
    if step < count:
        shardings = [one.sharding for one in like]  # or each would start out whole, on one device
        zeros = jax.jit(partial(_zeros, like), out_shardings=shardings).lower().compile()
        insert = _insert.lower([*like], piece, np.int32(0), sharding).compile()
    return _Programs(convert, zeros, insert)


def _pieces(transfer: Transfer, by_rows: bool = False) -> tuple[int, int]:
    """Return how many experts or rows a device holds, and how many are sent at a time."""
    like = transfer.sent
    count, *each = like.sharding.shard_shape(like.shape)
    if len(each) < 2 and not (by_rows or transfer.by_rows):
        return count, count
    most = max(1, PIECE_BYTES // (math.prod(each) * like.dtype.itemsize))
    return count, math.ceil(count / math.ceil(count / most))


def _load(parts: list[Part], transfer: Transfer, layout: Layout, by_rows: bool) -> list[jax.Array]:
    """Send the parts' shards to the devices, and return the leaves of the transfer."""
    sharding, dtype = transfer.sent.sharding, transfer.sent.dtype
    shape = sharding.shard_shape(transfer.sent.shape)
    experts = experts_by_device(parts[0].axes, layout)
    count, step = _pieces(transfer, by_rows)
    programs = _programs(transfer, count, step)
    starts = np.cumsum([0, *(layout.local_size(axes[-2:][0]) for axes, _ in parts)]).tolist()

    def shard(first: int, rank: int) -> np.ndarray:
        out = np.zeros((step, *shape[1:]), dtype)
        if len(shape) == 3:
            matrices, chosen, top = out, experts[rank, first : first + step], 0
        else:
            matrices, chosen, top = out[None], experts[rank], first
        for (axes, each), (start, end) in zip(parts, pairwise(starts), strict=True):
            low, high = max(start, top), min(end, top + matrices.shape[1])
            runs = _runs(axes[-2:], layout, rank, slice(low - start, high - start))
            for matrix, expert in zip(matrices[:, low - top : high - top], chosen, strict=True):
                if expert != PADDING:
                    _read_runs(each[expert], runs, matrix)
        return out

    def piece(first: int) -> list[jax.Array]:
        array = _assemble(sharding, partial(shard, first))
        return jax.block_until_ready(programs.convert(array)) if programs.convert else [array]

    if step == count:
        return piece(0)
    wholes = programs.zeros()
    for first in [*range(0, count - step, step), count - step]:  # the last two may overlap
        wholes = jax.block_until_ready(programs.insert(wholes, piece(first), np.int32(first)))
    return wholes


def _runs(axes: tuple[Axis, ...], layout: Layout, rank: int, rows: slice) -> list[tuple[Any, Any]]:
    """Return each unbroken run in some rows of a shard: its index there, and in the tensor."""
    if rows.start >= rows.stop:
        return []
    split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), 0)
    indices = layout.indices(axes[split])[rank, slice(None) if split else rows]
    jumps = (np.diff(indices) != 1) | (indices[:-1] == PADDING)
    local, stored = ((slice(None),), (rows,)) if split else ((), ())
    return [
        ((*local, slice(start, stop)), (*stored, slice(first, first + stop - start)))
        for start, stop in pairwise([0, *(np.flatnonzero(jumps) + 1).tolist(), len(indices)])
        if (first := int(indices[start])) != PADDING
    ]


def _read_runs(tensor: Tensor, runs: list[tuple[Any, Any]], out: np.ndarray) -> None:
    for local, stored in runs:
        read_into(out[local], tensor, stored)


def _assemble(sharding: Any, shard: Shards) -> jax.Array:
    """Build an array from its shards. A host makes only those of its own devices."""
    shards = [
        jax.device_put(shard(rank), device).block_until_ready()
        for rank, device in enumerate(sharding.mesh.devices.flat)
        if device in sharding.addressable_devices
    ]
    shape = list(shards[0].shape)
    if sharding.spec:
        shape[len(sharding.spec) - 1] *= sharding.mesh.size
    return jax.make_array_from_single_device_arrays((*shape,), sharding, shards)


@partial(jax.jit, static_argnums=(1, 2))
def _convert(array: jax.Array, convert: Any, sharding: NamedSharding) -> list[jax.Array]:
    mesh, spec = sharding.mesh, sharding.spec
    return [*jax.shard_map(convert, mesh=mesh, in_specs=spec, out_specs=spec)(array)]


def _zeros(like: tuple[Any, ...]) -> list[jax.Array]:
    return [jnp.zeros(one.shape, one.dtype) for one in like]


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _insert(
    wholes: list[jax.Array], pieces: list[jax.Array], first: int, sharding: NamedSharding
) -> list[jax.Array]:
    """Write the pieces into the wholes in place, from each device's expert or row `first` on."""

    def local(wholes: list[jax.Array], pieces: list[jax.Array], first: int) -> list[jax.Array]:
        insert = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(insert, wholes, pieces)

    mesh, spec = sharding.mesh, sharding.spec
    specs = (spec, spec, PartitionSpec())
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=spec)(wholes, pieces, first)
