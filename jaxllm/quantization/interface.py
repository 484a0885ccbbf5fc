"""The interface of a weight format, which owns a matrix from its stored tensors to the devices.

A module's tensors go by their *kind*, the last part of their names: `weight`, `weight_scale`, and
so on. On the devices, a matrix is a pytree, and the kernels dispatch on its type.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxllm.config.quantization import Scheme
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight
from jaxllm.quantization.scales import largest_scale
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Tensor, View

DUMMY_STD = 0.02  # of dummy weights, in every format

type DeviceMatrix = Any  # a pytree of arrays, or of their shapes and shardings
type Shards = Callable[[int], np.ndarray]  # a leaf's shard, by the rank of its device


@dataclass(frozen=True)
class QuantizedMatrix(View):
    """The stored tensors of one quantized matrix. `read` decodes it to float32 [out, in]."""

    input_scale: Tensor | None = None  # from calibration, if its inputs are quantized statically

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)


def input_scale(matrices: Sequence[Tensor]) -> float | None:
    """Return the static input scale for matrices that share their inputs, if they have one."""
    scales = [m.input_scale for m in matrices if isinstance(m, QuantizedMatrix) and m.input_scale]
    return largest_scale(scales) if scales else None


class ModuleTensors:
    """One stored module's tensors by kind. Any that its format leaves are refused as unused."""

    def __init__(self, tensors: Mapping[str, Tensor], lacks: Callable[[str], ConfigError]) -> None:
        self.left, self._lacks = dict(tensors), lacks
        self.taken: dict[str, Tensor] = {}

    def __contains__(self, kind: str) -> bool:
        return kind in self.left

    def take(self, kind: str) -> Tensor:
        if kind not in self.left:
            raise self._lacks(kind)
        return self.taken.setdefault(kind, self.left.pop(kind))

    def drop(self, kind: str) -> None:
        self.left.pop(kind, None)


class Part(NamedTuple):
    """One of the checkpoint's modules that a weight fuses, such as `k_proj`."""

    axes: tuple[Axis, ...]
    matrices: tuple[Any, ...]  # a Tensor for each expert. A dense layer has one.


class Transfer(NamedTuple):
    """How the bulk of a weight reaches the devices, in pieces of whole rows or experts."""

    sent: Any  # the abstract array [..., out, in] that is filled from the parts' `values`
    leaves: tuple[Any, ...]  # the matrix's first leaves, which it becomes
    # Makes those from a piece of `sent`, on each device. None if it is the one leaf already.
    convert: Callable[[jax.Array], Sequence[jax.Array]] | None = None
    by_rows: bool = False  # even from memory, so that an update runs the programs of the start


class WeightFormat(ABC):
    """Subclasses are frozen dataclasses, since a format is a static argument of programs."""

    aliases: ClassVar[Mapping[str, str | None]] = {}  # other names of kinds; None drops the tensor
    stored_as: ClassVar[str] = ""  # for messages: the name of what `recognizes` finds
    dummy_input_scale: ClassVar[float] = 1.0

    # Stored tensors

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Return the one of a module's tensors, by kind, that shows it to be quantized this way."""
        return None

    def open(self, tensors: ModuleTensors) -> Tensor:
        """Return a recognized module's matrix, or raise ConfigError."""
        return tensors.take("weight")

    def settled(self, matrices: Sequence[Tensor]) -> Scheme:
        """Return the scheme of a recognized module, with what only its matrices can show."""
        raise NotImplementedError

    @abstractmethod
    def split(self, kind: str, tensor: Tensor, outputs: Sequence[int]) -> list[Tensor]:
        """Cut a tensor of a fused module into its parts, which have so many outputs each."""

    @abstractmethod
    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        """Return what a converted checkpoint stores: for each kind, a tensor for each expert."""

    def check_update(self, parts: Sequence[Sequence[Tensor]]) -> None:  # noqa: B027
        """Raise ConfigError if a weight cannot be updated with these matrices for its parts."""

    def encode(self, matrix: Tensor, calibration: Sequence[np.ndarray]) -> Tensor:
        """Return a trainer's matrix as `open` would give it. `calibration` has the old leaves."""
        return matrix

    # Device layout

    @abstractmethod
    def abstract(self, weight: Weight, layout: Layout) -> DeviceMatrix:
        """Return the shapes and shardings that replace those of a dense weight."""

    @abstractmethod
    def outputs_per_row(self, like: DeviceMatrix) -> tuple[int, ...]:
        """Return, for each leaf, how many outputs one of its rows covers.

        Any leaves beyond these come from calibration, and outlast an update of the weight.
        """

    @abstractmethod
    def transfer(self, like: DeviceMatrix, layout: Layout) -> Transfer: ...

    def values(self, matrix: Tensor) -> Tensor:
        """Return the tensor [out, in] that the loader cuts the shards of `Transfer.sent` from."""
        return matrix

    def small_leaves(
        self, parts: Sequence[Part], like: DeviceMatrix, layout: Layout
    ) -> list[Shards]:
        """Return the leaves after those of the `Transfer`, such as scales, made on the host."""
        return []

    # Dummy weights

    @abstractmethod
    def dummy(self, normal: jax.Array, like: DeviceMatrix) -> list[jax.Array]:
        """Return the leaves of a matrix of about DUMMY_STD * normal [..., out, in]."""

    @abstractmethod
    def decoded_dummy(self, normal: jax.Array) -> jax.Array:
        """Return the float32 values that `dummy` stands for, element by element."""


def experts_by_device(axes: tuple[Axis, ...], layout: Layout) -> np.ndarray:
    """Return the experts on each device, [devices, local experts]. A dense weight counts as one."""
    return layout.indices(axes[0]) if len(axes) == 3 else np.zeros((layout.mesh.size, 1), int)
