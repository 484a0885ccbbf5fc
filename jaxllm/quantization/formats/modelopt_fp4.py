"""ModelOpt's NVFP4, which runs with its activations left alone."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix
from jaxllm.quantization.groups.packing import fp4_codes
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import Tensor


class ModelOptFp4Format(GroupFormat):
    """Stores `weight` [out, in / 2] and `weight_scale` [out, in / 16], and is then multiplied by
    `weight_scale_2`."""

    stored_as = "ModelOpt's NVFP4"
    output_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(
        ("weight", "weight_scale", "weight_scale_2"), 0
    )
    input_kinds = ("input_scale",)

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        pairs = tensors.get("weight")
        return pairs if pairs and pairs.dtype == np.uint8 and len(pairs.shape) == 2 else None

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        return GroupMatrix(
            fp4_codes(tensors.take("weight")),
            scheme=self.scheme,
            scales=tensors.take("weight_scale"),
            global_scale=tensors.take("weight_scale_2"),
        )
