"""compressed-tensors' W4A16 and W8A16: integers, packed into int32 along the inputs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix, count_groups
from jaxllm.quantization.groups.packing import Unpacked, checked, words_in
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import Computed, Tensor, Transposed


class PackedIntFormat(GroupFormat):
    """Stores `weight_packed` [out, in / n], `weight_scale` [out, groups] and `weight_shape`, with
    n codes to a word. It may add `weight_zero_point` [out / n, groups] and `weight_g_idx` [in]."""

    stored_as = "compressed-tensors' packed integers"
    output_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(
        ("weight_packed", "weight_scale", "weight_zero_point"), 0
    )
    input_kinds = ("input_scale", "input_zero_point")

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        words = tensors.get("weight_packed")
        return words if words and words.dtype != np.uint8 else None

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        scheme, bits, zeros = self.scheme, self.scheme.bits, None
        outputs, inputs = _sizes(tensors.take("weight_shape"))
        words = checked(tensors.take("weight_packed"), "int32", outputs, words_in(inputs, bits))
        if scheme.zero_points:
            shape = words_in(outputs, bits), count_groups(inputs, scheme)
            packed = checked(tensors.take("weight_zero_point"), "int32", *shape)
            zeros = Transposed(Unpacked(Transposed(packed), bits, outputs))
        has_groups = scheme.order or "weight_g_idx" in tensors
        return GroupMatrix(
            Unpacked(words, bits, inputs),
            scheme=scheme,
            scales=tensors.take("weight_scale"),
            zeros=zeros,
            groups=tensors.take("weight_g_idx") if has_groups else None,
        )

    def split(self, kind: str, tensor: Tensor, outputs: Sequence[int]) -> list[Tensor]:
        if kind != "weight_shape":
            return super().split(kind, tensor, outputs)
        shapes = (np.array([size, _sizes(tensor)[1]], np.int64) for size in outputs)
        return [Computed((2,), one.copy, one.dtype, tensor.name, tensor.file) for one in shapes]


def _sizes(shape: Tensor) -> list[int]:
    return checked(shape, ("int32", "int64"), 2).read().tolist()
