"""compressed-tensors' NVFP4 and MXFP4, which run with their activations left alone."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix
from jaxllm.quantization.groups.packing import fp4_codes
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import Tensor


class PackedFp4Format(GroupFormat):
    """Stores `weight_packed` [out, in / 2] and `weight_scale` [out, groups]. NVFP4 is then
    divided by `weight_global_scale`."""

    stored_as = "compressed-tensors' FP4"
    output_axes: ClassVar[Mapping[str, int]] = {"weight_packed": 0, "weight_scale": 0}
    input_kinds = ("input_global_scale",)

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        pairs = tensors.get("weight_packed")
        return pairs if pairs and pairs.dtype == np.uint8 else None

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        is_nvfp4 = self.scheme.element == "nvfp4"
        return GroupMatrix(
            fp4_codes(tensors.take("weight_packed")),
            scheme=self.scheme,
            scales=tensors.take("weight_scale"),
            global_scale=tensors.take("weight_global_scale") if is_nvfp4 else None,
            divides=True,
        )
