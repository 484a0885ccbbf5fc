"""A stored matrix of codes with group scales, and its NumPy decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

import ml_dtypes
import numpy as np

from jaxllm.config.quantization import GroupScheme
from jaxllm.quantization.groups.packing import WRONG_CONFIG, checked
from jaxllm.quantization.interface import QuantizedMatrix
from jaxllm.quantization.scales import DAMAGED, largest_scale, not_a_scale
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import FLOAT_TYPES, Tensor

_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# For each FP4 element: how its scales are stored, what their bytes mean, and the first bad byte.
_FP4_SCALES = {
    "mxfp4": ("uint8", ml_dtypes.float8_e8m0fnu, 0xFF),
    "nvfp4": ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, 0x7F),  # NaN, and then the negative ones
}


def count_groups(inputs: int, scheme: GroupScheme) -> int:
    return -(-inputs // (scheme.group or inputs))


@dataclass(frozen=True, kw_only=True)
class GroupMatrix(QuantizedMatrix):
    """(code - zero point) * scale * global scale, with the codes [out, in] in `stored`."""

    scheme: GroupScheme
    scales: Tensor  # [out, groups], or a single one
    zeros: Tensor | None = None  # codes [out, groups]. Some symmetric formats store them too.
    groups: Tensor | None = None  # [in]: each input's group
    global_scale: Tensor | None = None
    divides: bool = False  # the global scale does so, and does not multiply
    originals: Mapping[str, Tensor] = field(default_factory=dict, compare=False)  # by kind

    def __post_init__(self) -> None:
        stored_as = _FP4_SCALES.get(self.scheme.element, (FLOAT_TYPES,))[0]
        is_single = self.scheme.group is None and prod(self.scales.shape) == 1
        checked(self.scales, stored_as, *(self.scales.shape if is_single else self.grid))
        if self.groups:
            checked(self.groups, ("int32", "int64"), self.shape[1])
        if self.global_scale:
            checked(self.global_scale, FLOAT_TYPES, *[1] * len(self.global_scale.shape))

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape[0], count_groups(self.shape[1], self.scheme)

    @property
    def group(self) -> int:
        return self.scheme.group or self.shape[1]

    def read_scales(self, rows: slice = slice(None)) -> np.ndarray:
        """Return scales [rows, groups]: float32 for integers, and bytes for FP4."""
        if prod(self.scales.shape) == 1:
            values = np.broadcast_to(self.scales.read().reshape(()), self.grid)[rows]
        else:
            values = self.scales.read((rows,))
        if fp4 := _FP4_SCALES.get(self.scheme.element):
            if (largest := values.view(np.uint8).max()) >= fp4[2]:
                raise not_a_scale(self.scales, largest.view(fp4[1]))
            return values.view(np.uint8)
        values = values.astype(np.float32)
        if not np.isfinite(values).all():  # they may be negative, as AutoRound's are
            raise not_a_scale(self.scales, values[~np.isfinite(values)][0])
        return values

    def read_zeros(self, rows: slice = slice(None)) -> np.ndarray:
        """Return the zero points of integers, as codes [rows, groups]."""
        middle = 1 << self.scheme.bits - 1
        if self.zeros is None:
            return np.broadcast_to(np.uint8(middle), self.grid)[rows]
        zeros = self.zeros.read((rows,))
        if not self.scheme.zero_points and (others := zeros[zeros != middle]).size:
            raise ConfigError(
                f"{self.zeros.name} in {self.zeros.file} holds the zero point {others[0]}, but "
                f"config.json says that the weights are symmetric, about {middle}. {WRONG_CONFIG}"
            )
        return zeros

    def read_global_scale(self) -> np.float32:
        """Return the factor on the whole matrix."""
        scale = np.float32(largest_scale([self.global_scale]) if self.global_scale else 1)
        return 1 / scale if self.divides else scale

    def read_order(self) -> np.ndarray | None:
        """Return the inputs [in], sorted into their groups, or None if they are so already."""
        if self.groups is None:
            return None
        groups, adjacent = self.groups.read(), np.arange(self.shape[1]) // self.group
        if np.array_equal(groups, adjacent):
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], adjacent):
            raise ConfigError(
                f"{self.groups.name} in {self.groups.file} does not put {self.group} inputs in "
                f"each group. {DAMAGED}"
            )
        if not self.scheme.order:
            raise ConfigError(
                f"{self.groups.name} in {self.groups.file} reorders the inputs, but config.json "
                f"has no activation order (desc_act or actorder). {WRONG_CONFIG}"
            )
        return order

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows, columns = (slice(each.start, each.stop) for each in self._ranges(index))
        groups = np.arange(self.shape[1]) // self.group
        if self.groups and self.read_order() is not None:
            groups = self.groups.read()
        codes, scales, groups = self.stored.read(index), self.read_scales(rows), groups[columns]
        if fp4 := _FP4_SCALES.get(self.scheme.element):
            values = _FP4_VALUES[codes]
            scales = scales.view(fp4[1]).astype(np.float32) * self.read_global_scale()
        else:
            values = np.subtract(codes, self.read_zeros(rows)[:, groups], dtype=np.float32)
        return np.multiply(values, scales[:, groups], out=values)
