"""Fills an abstract model's weights from a checkpoint, one device's share at a time."""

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
from jaxllm.checkpoints.safetensors import Tensor, read_into
from jaxllm.checkpoints.scales import Bytes
from jaxllm.checkpoints.views import Shifted, unstack
from jaxllm.parallel.sharding import PADDING, Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.fp8 import stored_blocks
from pallas_kernels.fp8 import Fp8, quantize_rows

# Each reader holds one share, or a piece of it, in host memory until that has reached its device.
MAX_READERS = 8
# A piece is whole experts or rows, at least one. On an H100, smaller and larger ones were slower.
PIECE_BYTES = 64 << 20  # to an H100, both 16 MiB and whole matrices load a third slower

type Part = tuple[tuple[Axis, ...], tuple[Any, ...]]  # a source's axes, and each expert's tensor


def load_weights(
    checkpoint: ModelCheckpoint, model: nnx.Module, layout: Layout
) -> Generator[jax.Array]:
    """The model's leaves, on its mesh."""
    return leaves_of(model, partial(load_weight, checkpoint, layout))


def leaves_of(
    model: nnx.Module, make: Callable[[Weight, list[str]], list[jax.Array]]
) -> Generator[jax.Array]:
    """In order, though several weights are made at once."""
    with weight_threads() as threads:
        for leaves in threads.map(make, *zip(*named_weights(model), strict=True)):
            yield from leaves


def weight_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(MAX_READERS, os.cpu_count() or 1), "jaxllm-load")


def load_weight(
    checkpoint: ModelCheckpoint, layout: Layout, weight: Weight, names: list[str]
) -> list[jax.Array]:
    """One weight's leaves. They share no memory with the checkpoint."""
    abstract = weight.get_value()
    if not weight.sources[0].axes:
        return [to_devices(checkpoint.cache_scales[names[0]], abstract.sharding)]
    parts: list[Part] = [
        (source.axes, unstack(checkpoint.tensors[name]))
        for source, name in zip(weight.sources, names, strict=True)
    ]
    if weight.offset:
        parts = [(axes, (Shifted(one, weight.offset),)) for axes, (one,) in parts]
    # An update's arrays go whole, so that it compiles nothing. Orbax has chunks of its own.
    by_rows = all(each[0].file.suffix == ".safetensors" for _, each in parts)
    load = partial(_load, layout=layout, by_rows=by_rows)
    if not isinstance(abstract, Fp8):
        return load(parts, [abstract], abstract.dtype)
    if layout.model.quantization and layout.model.quantization.on_load:
        return load(parts, [abstract.values, abstract.scales], layout.dtype)
    scales = _assemble(abstract.scales.sharding, _scale_shares(parts, abstract, layout))
    parts = [(axes, tuple(Bytes(one.stored) for one in each)) for axes, each in parts]
    leaves = [*load(parts, [abstract.values], np.dtype(np.uint8)), scales]
    if abstract.input_scale is not None:
        largest = np.array([max(checkpoint.input_scales[name] for name in names)], np.float32)
        leaves.append(to_devices(largest, abstract.input_scale.sharding))
    return leaves


def compile_loader(model: nnx.Module, layout: Layout) -> None:
    """Compile what an update will run, for a start that loads nothing or quantizes in pieces."""
    quantization = layout.model.quantization
    for weight, _ in named_weights(model):
        like = (*jax.tree.leaves(weight)[:2],)
        if len(like) == 2 and quantization is not None and quantization.on_load:
            _programs(like, layout.dtype, *_pieces(like[0], layout.dtype))
        else:
            _programs(like[:1], like[0].dtype, *_pieces(like[0], like[0].dtype))


class _Programs(NamedTuple):
    """None where a weight does not need it."""

    quantize: Any
    zeros: Any
    insert: Any


@cache  # kept here, as JAX's own cache may be cleared or outgrown before an update
def _programs(like: tuple[Any, ...], dtype: np.dtype, count: int, step: int) -> _Programs:
    sharding, quantize, zeros, insert = like[0].sharding, None, None, None
    piece = [one.update(shape=(one.shape[0] // count * step, *one.shape[1:])) for one in like]
    if len(like) == 2:
        quantize = _quantize.lower(piece[0].update(dtype=dtype), sharding).compile()
    if step < count:
        shardings = [one.sharding for one in like]  # or each would start out whole, on one device
        zeros = jax.jit(partial(_zeros, like), out_shardings=shardings).lower().compile()
        insert = _insert.lower([*like], piece, np.int32(0), sharding).compile()
    return _Programs(quantize, zeros, insert)


def _pieces(like: Any, dtype: np.dtype, by_rows: bool = False) -> tuple[int, int]:
    """How many experts or rows a device holds, and how many of them are sent at a time."""
    count, *each = like.sharding.shard_shape(like.shape)
    if len(each) < 2 and not by_rows:
        return count, count
    most = max(1, PIECE_BYTES // (math.prod(each) * dtype.itemsize))
    return count, math.ceil(count / math.ceil(count / most))


def _load(
    parts: list[Part], like: list[Any], dtype: np.dtype, *, layout: Layout, by_rows: bool
) -> list[jax.Array]:
    """One weight, read as `dtype`. With two arrays in `like` it is quantized on its devices."""
    sharding = like[0].sharding
    shape = sharding.shard_shape(like[0].shape)
    experts = experts_by_device(parts[0][0], layout)
    count, step = _pieces(like[0], dtype, by_rows)
    programs = _programs((*like,), dtype, count, step)
    starts = np.cumsum([0, *(layout.local_size(axes[-2:][0]) for axes, _ in parts)]).tolist()

    def share(first: int, rank: int) -> np.ndarray:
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
        array = _assemble(sharding, partial(share, first))
        return [array] if len(like) == 1 else jax.block_until_ready(programs.quantize(array))

    if step == count:
        return piece(0)
    wholes = programs.zeros()
    for first in [*range(0, count - step, step), count - step]:  # the last two may overlap
        wholes = jax.block_until_ready(programs.insert(wholes, piece(first), np.int32(first)))
    return wholes


def experts_by_device(axes: tuple[Axis, ...], layout: Layout) -> np.ndarray:
    """[devices, local experts]: which each one holds. A dense weight counts as one expert."""
    return layout.indices(axes[0]) if len(axes) == 3 else np.zeros((layout.mesh.size, 1), int)


def _runs(axes: tuple[Axis, ...], layout: Layout, rank: int, rows: slice) -> list[tuple[Any, Any]]:
    """Each unbroken run in some rows of a device's share: its index in those, and in the tensor."""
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


def _scale_shares(parts: list[Part], like: Fp8, layout: Layout) -> Callable[[int], np.ndarray]:
    """Each device's scales. Padding takes the first stored one, as any finite scale will do."""
    grids = [np.stack([matrix.scales() for matrix in each]) for _, each in parts]
    experts = experts_by_device(parts[0][0], layout).clip(0)

    def blocks(axis: Axis, span: int | None, block: int) -> np.ndarray:
        indices = layout.indices(axis)
        return stored_blocks(indices, span or indices.shape[1], block).max(axis=-1).clip(0)

    def share(rank: int) -> np.ndarray:
        chosen = []
        for (axes, each), grid in zip(parts, grids, strict=True):
            rows, columns = map(blocks, axes[-2:], (like.rows, like.group), each[0].spans)
            chosen.append(grid[np.ix_(experts[rank], rows[rank], columns[rank])])
        fused = np.concatenate(chosen, axis=1)
        return fused if len(like.shape) == 3 else fused[0]

    return share


def _assemble(sharding: Any, share: Callable[[int], np.ndarray]) -> jax.Array:
    """A host makes only the shares of its own devices."""
    shares = [
        jax.device_put(share(rank), device).block_until_ready()
        for rank, device in enumerate(sharding.mesh.devices.flat)
        if device in sharding.addressable_devices
    ]
    shape = list(shares[0].shape)
    if sharding.spec:
        shape[len(sharding.spec) - 1] *= sharding.mesh.size
    return jax.make_array_from_single_device_arrays((*shape,), sharding, shares)


@partial(jax.jit, static_argnums=1)
def _quantize(array: jax.Array, sharding: NamedSharding) -> list[jax.Array]:
    mesh, spec = sharding.mesh, sharding.spec
    return [*jax.shard_map(quantize_rows, mesh=mesh, in_specs=spec, out_specs=spec)(array)]


def _zeros(like: tuple[Any, ...]) -> list[jax.Array]:
    return [jnp.zeros(one.shape, one.dtype) for one in like]


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _insert(
    wholes: list[jax.Array], pieces: list[jax.Array], first: int, sharding: NamedSharding
) -> list[jax.Array]:
    """In place, from each device's expert or row `first` on."""

    def local(wholes: list[jax.Array], pieces: list[jax.Array], first: int) -> list[jax.Array]:
        insert = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(insert, wholes, pieces)

    mesh, spec = sharding.mesh, sharding.spec
    specs = (spec, spec, PartitionSpec())
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=spec)(wholes, pieces, first)
