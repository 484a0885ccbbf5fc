"""Axes of weights, and which part of each axis each device holds."""

import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxllm.config.lora import LoraConfig
from jaxllm.config.model import ModelConfig
from jaxllm.parallel.mesh import TENSOR
from pallas_kernels.target import Gpu

PADDING = -1
ALIGNMENT = 8  # of a shard's width, as aligned rows load faster
GROUP_ALIGNMENT = 32  # with group scales, which are repeated wherever a shard may begin


@dataclass(frozen=True)
class Axis:
    """One axis of a checkpoint's tensor, and how devices shard it. Padding allows any count."""

    size: int | str  # or the attribute of `ModelConfig` that holds it
    # Devices shard either whole experts, under expert parallelism, or else the width of each.
    sharding: Literal["tensor", "experts", "expert_width"] | None = None
    unit: int | None = None  # the elements that are never cut apart, such as those of a head
    # With more devices than KV heads, each KV head is copied, and its queries are divided.
    kv_heads: int | None = None
    copied: bool = False
    within: tuple[int, int] | None = None  # its start in a longer stored axis, and that length
    pieces: tuple["Axis", ...] = ()  # if it is these in turn, each of which is sharded by itself

    # The axes that all layers of a model share.
    HIDDEN: ClassVar["Axis"]
    VOCAB: ClassVar["Axis"]
    EXPERTS: ClassVar["Axis"]  # the routed experts
    EXPERT: ClassVar["Axis"]  # the width of one
    ROUTES: ClassVar["Axis"]  # the router's outputs, one for each expert

    @staticmethod
    def of_queries(heads: int, kv_heads: int, head_dim: int) -> "Axis":
        return Axis(heads * head_dim, "tensor", head_dim, kv_heads)

    @staticmethod
    def of_keys(kv_heads: int, head_dim: int) -> "Axis":
        return Axis(kv_heads * head_dim, "tensor", head_dim, kv_heads, copied=True)

    @staticmethod
    def of_pieces(*pieces: "Axis") -> "Axis":
        placed = tuple(axis for _, axis in fused_parts("", *pieces))
        return Axis(sum(int(axis.size) for axis in pieces), "tensor", pieces=placed)

    @property
    def evenly(self) -> "Axis":
        """The same axis, sharded with no regard for its units."""
        return Axis(self.size, self.sharding)


def fused_parts(module: str, *axes: Axis) -> list[tuple[str, Axis]]:
    """Return the parts of one stored module whose outputs are these axes, one after another.

    Each part is sharded by itself, and all have the module's name.
    """
    sizes = [int(axis.size) for axis in axes]
    return [
        (module, replace(axis, within=(sum(sizes[:index]), sum(sizes))))
        for index, axis in enumerate(axes)
    ]


Axis.HIDDEN = Axis("hidden_size")
Axis.VOCAB = Axis("vocab_size", "tensor")
Axis.EXPERTS = Axis("moe.num_experts", "experts", unit=1)
Axis.EXPERT = Axis("moe.expert_width", "expert_width")
Axis.ROUTES = Axis("moe.num_experts")


@dataclass(frozen=True)
class Layout:
    """A model on a mesh: all that a layer needs to build itself."""

    model: ModelConfig
    mesh: Mesh
    dtype: np.dtype
    gpu: Gpu | None  # what kernels are compiled for; None runs their XLA references
    lora: LoraConfig | None = None
    expert_parallel: bool = False
    batch_invariant: bool = False
    stage: range | None = None  # the layers on this mesh, if it is one stage of a pipeline
    ranks: int = 1  # of attention data parallelism. Each has all heads, on adjacent devices.
    processed_logprobs: bool = False  # whether new tokens' logprobs follow the sampling settings

    @property
    def layers(self) -> range:
        return self.stage or range(self.model.num_layers)

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.model.num_layers

    @property
    def cache_dtype(self) -> np.dtype:
        """The KV cache's type. FP8 is held as bytes: an A100 has no such type, and a CPU would
        copy it at each write."""
        return np.dtype(np.uint8) if self.model.fp8_cache else self.dtype

    def is_split(self, axis: Axis) -> bool:
        return axis.sharding in ("tensor", "experts" if self.expert_parallel else "expert_width")

    def size(self, axis: Axis) -> int:
        """Return the length of an axis in the checkpoint."""
        if axis.within:
            return axis.within[1]
        return attrgetter(axis.size)(self.model) if isinstance(axis.size, str) else axis.size

    def indices(self, axis: Axis) -> np.ndarray:
        """Return each element's index in the checkpoint, or PADDING: [devices, local size]."""
        if axis.pieces:
            return np.hstack(list(map(self.indices, axis.pieces)))
        if axis.within:
            own = self.indices(replace(axis, within=None))
            return np.where(own == PADDING, PADDING, own + axis.within[0])
        ranks = self.ranks if axis.sharding == "tensor" and axis.unit else 1
        shards = self._shards(axis, self.mesh.shape[TENSOR] // ranks)
        return shards if ranks == 1 else np.tile(shards, (ranks, 1))

    def _shards(self, axis: Axis, devices: int) -> np.ndarray:
        whole = np.arange(self.size(axis))
        if not self.is_split(axis) or devices == 1:
            return np.broadcast_to(whole, (devices, len(whole)))
        if axis.unit is None:
            grouped = self.model.quantization and self.model.quantization.group_schemes
            shard = _shard_size(len(whole), devices, GROUP_ALIGNMENT if grouped else ALIGNMENT)
            return _pad(whole, 0, devices * shard).reshape(devices, -1)
        units: np.ndarray = whole.reshape(-1, axis.unit)
        if axis.kv_heads:
            # To [groups, heads in a group, head_dim], where a group is one copy of one KV head.
            # Padding goes inside each group: at the end it would shift the grouping.
            copies = max(1, devices // axis.kv_heads)
            units = units.reshape(axis.kv_heads, -1, axis.unit)
            units = units.repeat(copies, axis=0) if axis.copied else _pad(units, 1, copies)
            units = units.reshape(axis.kv_heads * copies, -1, axis.unit)
        return _pad(units, 0, devices).reshape(devices, -1)

    def windows(self, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """Divide an axis that every device holds whole. Return each one's start and `indices`.

        A window that would pass the end moves back, and is padding where it then overlaps.
        """
        devices, size = self.mesh.shape[TENSOR], self.size(axis)
        shard = min(size, _shard_size(size, devices, ALIGNMENT))
        owned = shard * np.arange(devices)[:, None]
        starts = np.minimum(owned, size - shard)
        covered = starts + np.arange(shard)
        return starts[:, 0], np.where(covered >= owned, covered, PADDING)

    def local_size(self, axis: Axis) -> int:
        return self.indices(axis).shape[1]

    def array(
        self, local_shape: tuple[int, ...], dtype: DTypeLike, split: int | None = None
    ) -> jax.ShapeDtypeStruct:
        """Return an abstract array of which each device holds `local_shape`: a copy or a shard."""
        shape, spec = list(local_shape), PartitionSpec()
        if split is not None:
            shape[split] *= self.mesh.shape[TENSOR]
            spec = PartitionSpec(*[None] * split, TENSOR)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))


def bytes_per_device(arrays: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def _shard_size(size: int, devices: int, alignment: int) -> int:
    shard = -(-size // devices)
    return shard + -shard % (64 if shard > 1024 else alignment)


def _pad(indices: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    widths = [(0, 0)] * indices.ndim
    widths[axis] = (0, -indices.shape[axis] % multiple)
    return np.pad(indices, widths, constant_values=PADDING)
