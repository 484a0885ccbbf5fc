"""compressed-tensors' INT8 W8A8, which runs with its activations left alone."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix, count_groups
from jaxllm.quantization.groups.packing import Biased, checked
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import Tensor


class Int8Format(GroupFormat):
    """Stores `weight` [out, in] and `weight_scale` [out, groups]. It may add `weight_zero_point`,
    in that shape, and `weight_g_idx` [in]."""

    stored_as = "INT8"
    output_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(
        ("weight", "weight_scale", "weight_zero_point"), 0
    )
    input_kinds = ("input_scale", "input_zero_point")

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        weight = tensors.get("weight")
        return weight if weight and weight.dtype == np.int8 and len(weight.shape) == 2 else None

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        scheme, weight, zeros = self.scheme, tensors.take("weight"), None
        if scheme.zero_points:
            shape = weight.shape[0], count_groups(weight.shape[1], scheme)
            zeros = Biased(checked(tensors.take("weight_zero_point"), "int8", *shape))
        has_groups = scheme.order or "weight_g_idx" in tensors
        return GroupMatrix(
            Biased(weight),
            scheme=scheme,
            scales=tensors.take("weight_scale"),
            zeros=zeros,
            groups=tensors.take("weight_g_idx") if has_groups else None,
        )
