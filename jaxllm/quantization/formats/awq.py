"""AWQ, in AutoAWQ's GEMM layout: inputs first, and eight outputs to an int32."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxllm.quantization.groups.format import GroupFormat
from jaxllm.quantization.groups.matrix import GroupMatrix, count_groups
from jaxllm.quantization.groups.packing import Codes, checked
from jaxllm.quantization.interface import ModuleTensors
from jaxllm.types.tensor import FLOAT_TYPES, Tensor, Transposed

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its outputs


class AwqFormat(GroupFormat):
    """Stores `qweight` [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out]."""

    stored_as = "AWQ or GPTQ"
    output_axes: ClassVar[Mapping[str, int]] = {"qweight": 1, "qzeros": 1, "scales": 1}

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        return tensors.get("qweight")

    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        words = checked(tensors.take("qweight"), "int32", None, None)
        groups, width = count_groups(words.shape[0], self.scheme), words.shape[1]
        return GroupMatrix(
            _ByOutput(words),
            scheme=self.scheme,
            scales=Transposed(checked(tensors.take("scales"), FLOAT_TYPES, groups, 8 * width)),
            zeros=_ByOutput(checked(tensors.take("qzeros"), "int32", groups, width)),
        )


class _ByOutput(Codes):
    """The codes [out, n] in words [n, out / 8]."""

    @property
    def shape(self) -> tuple[int, ...]:
        return 8 * self.stored.shape[1], self.stored.shape[0]

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows = self._ranges(index)[0]
        first, skipped = divmod(rows.start, 8)
        # Whole words are transposed, which is an eighth of the moves.
        words = Transposed(self.stored).read((slice(first, -(-rows.stop // 8)), *index[1:]))
        codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for output, nibble in enumerate(_NIBBLES):
            np.right_shift(words, 4 * nibble, out=codes[:, output], casting="unsafe")
        codes &= 0xF
        return codes.reshape(-1, words.shape[1])[skipped : skipped + len(rows)]
