"""What number formats do to float32 values."""

import ml_dtypes
import numpy as np

# Of the mantissa. Float32 is given fewer than it has, to stand for the order of its sums.
BITS = {"bfloat16": 7, "float16": 10, "float32": 14}
FP8_BITS = 3
FP8_MAX = 448.0


def to_bits(x: np.ndarray, bits: int) -> np.ndarray:
    """Round to so many bits of mantissa. NumPy's own casts are many times slower."""
    dropped = 23 - bits
    words = x.view(np.uint32) + np.uint32(1 << dropped - 1)
    words &= np.uint32(2**32 - (1 << dropped))
    return words.view(np.float32)


def to_fp8(x: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    narrow = (x / scale).clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
    return narrow.astype(np.float32) * scale


def to_int8(matrix: np.ndarray) -> np.ndarray:
    """Round each row of a matrix [out, in] to 127 steps on either side of zero."""
    step = np.abs(matrix).max(axis=-1, keepdims=True).clip(1e-20) / 127
    return np.rint(matrix / step) * step


def measured_scales(x: np.ndarray, group: int, cap: float | None) -> np.ndarray:
    """Return for each element of x [..., width] the scale that fits its group into FP8."""
    width = x.shape[-1]
    peaks = np.maximum.reduceat(np.abs(x), range(0, width, group), axis=-1).clip(1e-20, cap)
    return (peaks / FP8_MAX).repeat(group, axis=-1)[..., :width]
