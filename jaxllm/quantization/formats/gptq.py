"""GPTQ: inputs first, with those of 4 or 8 bits packed into int32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxllm.config.quantization import GptqScheme
from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix, count_groups
from jaxllm.quantization.groups.packing import Unpacked, checked, words_in
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import FLOAT_TYPES, Tensor, Transposed, View


class GptqFormat(GroupFormat):
    """Stores `qweight` [in / n, out], `qzeros` [groups, out / n], `scales` [groups, out] and
    `g_idx` [in], with n codes to a word."""

    scheme: GptqScheme

    stored_as = "AWQ or GPTQ"
    output_axes: ClassVar[Mapping[str, int]] = {"qweight": 1, "qzeros": 1, "scales": 1}

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        return tensors.get("qweight")

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        scheme, bits = self.scheme, self.scheme.bits
        words = checked(tensors.take("qweight"), "int32", None, None)
        inputs, outputs = words.shape[0] * 32 // bits, words.shape[1]
        groups = count_groups(inputs, scheme)
        scales = checked(tensors.take("scales"), FLOAT_TYPES, groups, outputs)
        zeros = checked(tensors.take("qzeros"), "int32", groups, words_in(outputs, bits))
        zeros = _PlusOne(zeros, bits) if scheme.zeros_less_one else zeros
        return GroupMatrix(
            Unpacked(Transposed(words), bits, inputs),
            scheme=scheme,
            scales=Transposed(scales),
            zeros=Transposed(Unpacked(zeros, bits, outputs)),
            groups=tensors.take("g_idx") if scheme.order or "g_idx" in tensors else None,
        )


@dataclass(frozen=True)
class _PlusOne(View):
    """Words with one added to each code.

    They are added whole, since GPTQModel subtracts so: a zero point of 0 borrows from the next.
    """

    bits: int

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        ones = np.uint32(0xFFFFFFFF // (2**self.bits - 1))
        return (self.stored.read(index).view(np.uint32) + ones).view(self.dtype)
