"""Dense matrices as a converted checkpoint stores them, for the formats that quantize on load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Computed, Tensor, View

ROUNDED_ELEMENTS = 1 << 22  # at a time, since they pass through float32

# From a matrix [out, in] to its codes of one byte [out, in], and float32 scales [out, 1].
type QuantizeRows = Callable[[np.ndarray], tuple[jax.Array, jax.Array]]


def export_rounded(
    matrices: Sequence[Tensor], quantize: QuantizeRows, dtype: np.dtype
) -> dict[str, list[Tensor]]:
    """Return each matrix's codes and scales, by kind. The codes must be read first."""
    each = [
        _Rounded(one, quantize, dtype, np.empty((one.shape[0], 1), np.float32)) for one in matrices
    ]
    scales: list[Tensor] = [Computed(one.scales.shape, one.scales.view) for one in each]
    return {"weight": [*each], "weight_scale": scales}


@dataclass(frozen=True)
class _Rounded(View):
    """A dense matrix's codes, by the loader's own function. Reading rows fills in their scales."""

    quantize: QuantizeRows
    code_type: np.dtype
    scales: np.ndarray  # float32 [rows, 1]

    @property
    def dtype(self) -> np.dtype:
        return self.code_type

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows, columns = self._ranges(index)
        result = np.empty((len(rows), len(columns)), np.uint8)
        count = max(1, ROUNDED_ELEMENTS // self.shape[1])
        for start in range(0, len(rows), count):
            some = slice(rows.start + start, min(rows.start + start + count, rows.stop))
            values, self.scales[some] = self.quantize(self.stored.read((some,)))
            codes = np.asarray(values).view(np.uint8)
            result[start : start + count] = codes[:, columns.start : columns.stop]
            if not np.isfinite(self.scales[some]).all():
                raise ConfigError(
                    f"{self.name} in {self.file} holds NaN or infinity, so it cannot be "
                    "quantized. Use another checkpoint of this model."
                )
        return result.view(self.code_type)
