"""The one sharding table: which part of each logical axis each device holds."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxllm.config.lora import LoraConfig
from jaxllm.config.model import ModelConfig, MoeConfig
from jaxllm.config.vision import VisionConfig
from jaxllm.parallel.mesh import TENSOR
from pallas_kernels.target import Gpu

PADDING = -1


class Axis(Enum):
    HIDDEN = auto()
    HEAD = auto()  # the elements of one head
    QUERIES = auto()  # of all query heads
    KEYS = auto()  # of all key heads, or all value heads
    MLP = auto()
    VOCAB = auto()
    EXPERTS = auto()  # the routed experts
    EXPERT = auto()  # the width of one
    SHARED = auto()  # the width of the shared expert
    ROUTES = auto()  # the router's outputs, one for each expert
    PIXELS = auto()  # of one patch of an image, by channel, row and column
    PATCHES = auto()  # of a tile
    TOWER = auto()  # a vision tower's hidden width
    TOWER_HEADS = auto()
    TOWER_MLP = auto()
    MERGED = auto()  # the patches of one token, side by side
    PROJECTOR_MLP = auto()
    PROJECTOR = auto()  # what that MLP gives


_ALWAYS_SPLIT = frozenset({Axis.QUERIES, Axis.KEYS, Axis.MLP, Axis.VOCAB, Axis.SHARED})
_ALWAYS_SPLIT |= {Axis.TOWER_HEADS, Axis.TOWER_MLP, Axis.PROJECTOR_MLP}
_NO_EXPERTS = MoeConfig(num_experts=1, experts_per_token=1, expert_width=1)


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
        """FP8 is held as bytes: an A100 has no such type, and a CPU would copy it at each write."""
        return np.dtype(np.uint8) if self.model.fp8_cache else self.dtype

    def is_split(self, axis: Axis) -> bool:
        """Devices share out either whole experts or the width of each."""
        return axis in _ALWAYS_SPLIT | {Axis.EXPERTS if self.expert_parallel else Axis.EXPERT}

    def size(self, axis: Axis) -> int:
        """The length of an axis in the checkpoint."""
        model, moe = self.model, self.model.moe or _NO_EXPERTS
        return {
            Axis.HIDDEN: model.hidden_size,
            Axis.HEAD: model.head_dim,
            Axis.QUERIES: model.num_heads * model.head_dim,
            Axis.KEYS: model.num_kv_heads * model.head_dim,
            Axis.MLP: model.intermediate_size,
            Axis.VOCAB: model.vocab_size,
            Axis.EXPERTS: moe.num_experts,
            Axis.EXPERT: moe.expert_width,
            Axis.SHARED: moe.shared_width or 1,
            Axis.ROUTES: moe.num_experts,
            **(_tower_sizes(model.vision) if model.vision else {}),
        }[axis]

    def indices(self, axis: Axis) -> np.ndarray:
        """[devices, local size]: each element's index in the checkpoint, or PADDING for a zero."""
        devices, size = self.mesh.shape[TENSOR], self.size(axis)
        if not self.is_split(axis) or devices == 1:
            return np.broadcast_to(np.arange(size), (devices, size))
        if axis in (Axis.QUERIES, Axis.KEYS):
            return self._head_indices(axis).reshape(devices, -1)
        if axis is Axis.TOWER_HEADS and (vision := self.model.vision):
            heads = np.arange(size).reshape(vision.num_heads, -1)
            return _pad(heads, 0, devices).reshape(devices, -1)
        share = -(-size // devices) if axis is Axis.EXPERTS else _share(size, devices)
        return _pad(np.arange(size), 0, devices * share).reshape(devices, share)

    def windows(self, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """Shares out an axis that every device holds whole: each one's start, and its `indices`.

        A window that would pass the end moves back, and is padding where it then overlaps.
        """
        devices, size = self.mesh.shape[TENSOR], self.size(axis)
        share = min(size, _share(size, devices))
        owned = share * np.arange(devices)[:, None]
        starts = np.minimum(owned, size - share)
        covered = starts + np.arange(share)
        return starts[:, 0], np.where(covered >= owned, covered, PADDING)

    def local_size(self, axis: Axis) -> int:
        return self.indices(axis).shape[1]

    def array(
        self, local_shape: tuple[int, ...], dtype: DTypeLike, split: int | None = None
    ) -> jax.ShapeDtypeStruct:
        """An abstract array of which each device holds `local_shape`: a copy, or its share."""
        shape, spec = list(local_shape), PartitionSpec()
        if split is not None:
            shape[split] *= self.mesh.shape[TENSOR]
            spec = PartitionSpec(*[None] * split, TENSOR)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

    def _head_indices(self, axis: Axis) -> np.ndarray:
        """[groups, heads in a group, head_dim], where a group is one copy of one KV head.

        With more devices than KV heads, each KV head is copied and its query heads are dealt out
        among the copies. Padding goes inside each group: at the end it would shift the grouping.
        """
        devices, kv_heads, dim = (
            self.mesh.shape[TENSOR],
            self.model.num_kv_heads,
            self.model.head_dim,
        )
        copies = max(1, devices // kv_heads)
        groups = np.arange(self.size(axis)).reshape(kv_heads, -1, dim)
        if axis is Axis.KEYS:
            groups = groups.repeat(copies, axis=0)
        else:
            groups = _pad(groups, 1, copies).reshape(kv_heads * copies, -1, dim)
        return _pad(groups, 0, devices)


def bytes_per_device(arrays: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def _tower_sizes(vision: VisionConfig) -> dict[Axis, int]:
    sizes = {
        Axis.PIXELS: 3 * vision.patch_size**2,
        Axis.PATCHES: vision.num_patches,
        Axis.TOWER: vision.hidden_size,
        Axis.TOWER_HEADS: vision.hidden_size,
        Axis.TOWER_MLP: vision.intermediate_size,
        Axis.MERGED: vision.merged**2 * vision.hidden_size,
    }
    if shuffle := vision.shuffle:
        sizes |= {Axis.PROJECTOR_MLP: shuffle.inner_width, Axis.PROJECTOR: shuffle.output_width}
    return sizes


def _share(size: int, devices: int) -> int:
    share = -(-size // devices)
    return share + -share % (64 if share > 1024 else 8)  # aligned rows load faster


def _pad(indices: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    widths = [(0, 0)] * indices.ndim
    widths[axis] = (0, -indices.shape[axis] % multiple)
    return np.pad(indices, widths, constant_values=PADDING)
