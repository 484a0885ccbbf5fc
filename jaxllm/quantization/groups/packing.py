"""Views of packed tensors as one unsigned code for each element."""

from dataclasses import dataclass

import numpy as np

from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import FLOAT_TYPES, Tensor, View

WRONG_CONFIG = "Check that config.json's quantization_config belongs to these weights."


class Codes(View):
    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8)


@dataclass(frozen=True)
class Unpacked(Codes):
    """The first `width` codes in each row of a matrix of words, from the lowest bits up."""

    bits: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0], self.width

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        rows, columns = self._ranges(index)
        per_word = 8 * self.stored.dtype.itemsize // self.bits
        first, skipped = divmod(columns.start, per_word)
        words = slice(rows.start, rows.stop), slice(first, -(-columns.stop // per_word))
        codes = np.ascontiguousarray(self.stored.read(words)).view(np.uint8)
        if self.bits == 4:  # each half of a byte moves into a byte of its own
            pairs = codes.astype("<u2")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            codes = pairs.view(np.uint8)
        return codes[:, skipped : skipped + len(columns)]


class Biased(Codes):
    """Signed bytes, plus 128."""

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read(index).view(np.uint8) ^ 0x80


def words_in(codes: int, bits: int) -> int:
    """Return the number of int32 that hold so many codes."""
    return -(-codes * bits // 32)


def checked(tensor: Tensor, dtype: str | tuple[str, ...], *shape: int | None) -> Tensor:
    """Return a tensor, or refuse it if its header differs. A size of None allows any."""
    allowed = (dtype,) if isinstance(dtype, str) else dtype
    if tensor.dtype.name not in allowed:
        wanted = "a float type" if allowed == FLOAT_TYPES else " or ".join(allowed)
        raise ConfigError(
            f"{tensor.name} in {tensor.file} is stored as {tensor.dtype.name}, but its format has "
            f"{wanted} there. {WRONG_CONFIG}"
        )
    sizes = zip(tensor.shape, shape, strict=True)
    if len(tensor.shape) != len(shape) or any(own not in (size, None) for size, own in sizes):
        implied = ", ".join("any" if size is None else str(size) for size in shape)
        raise ConfigError(
            f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but its format "
            f"and its module's other tensors imply [{implied}]. {WRONG_CONFIG}"
        )
    return tensor


def fp4_codes(pairs: Tensor) -> Tensor:
    """Return the codes [out, in] in bytes [out, in / 2]. The low half has the even input."""
    return Unpacked(checked(pairs, "uint8", None, None), 4, 2 * pairs.shape[-1])
