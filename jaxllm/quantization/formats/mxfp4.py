"""MXFP4 experts, as OpenAI publishes them."""

from collections.abc import Mapping
from typing import ClassVar

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix
from jaxllm.quantization.groups.packing import fp4_codes
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import Tensor


class Mxfp4Format(GroupFormat):
    """Stores `blocks` [out, in / 2] and `scales` [out, in / 32], once experts are unstacked."""

    stored_as = "MXFP4"
    output_axes: ClassVar[Mapping[str, int]] = {"blocks": 0, "scales": 0}

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        return tensors.get("blocks")

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        codes = fp4_codes(tensors.take("blocks"))
        return GroupMatrix(codes, scheme=self.scheme, scales=tensors.take("scales"))
