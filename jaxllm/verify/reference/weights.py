"""A model's tensors, and the operations that read them. None is kept once it has been used."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxllm.checkpoints.views import unstack
from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names
from jaxllm.config.quantization import Fp8Scheme
from jaxllm.types.tensor import Tensor
from jaxllm.verify.reference.rounding import FP8_BITS, measured_scales, to_bits, to_fp8, to_int8

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# Threads each read and multiply a piece of a matrix, of between so many elements.
SMALLEST_PIECE, LARGEST_PIECE = 1 << 17, 1 << 22
MAX_THREADS = 16

# By module, with any expert's number in its name: A [rank, in], B [out, rank] and their scale.
type Adapter = Mapping[str, tuple[np.ndarray, np.ndarray, float]]


class Stored(Protocol):
    """A checkpoint under canonical names, whose quantized matrices are decoded when read."""

    model: ModelConfig
    tensors: dict[str, Tensor]
    input_scales: dict[str, float]
    cache_scales: dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    """Operations on stored weights. `owners` [tokens] names each token's adapter, or is empty."""

    stored: Stored
    adapters: Mapping[str, Adapter]
    bits: int  # of the mantissa, in the lanes that round
    threads: Executor | None  # None on one of those threads

    def map[T](self, function: Callable[[int], T], items: Iterable[int]) -> list[T]:
        return list((self.threads.map if self.threads else map)(function, items))

    def round(self, x: np.ndarray) -> np.ndarray:
        """Round every lane but the first, in place."""
        x[1:] = to_bits(x[1:], self.bits)
        return x

    def read(self, name: str) -> np.ndarray:
        return self.stored.tensors[name].read().astype(np.float32)

    def rms_norm(
        self, module: str | None, x: np.ndarray, eps: float, offset: float = 0.0
    ) -> np.ndarray:
        """Normalize x over its last axis. With no module, the norm has no weight."""
        weight = self.read(f"{module}.weight") + offset if module else 1
        return self.round(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight)

    def look_up(self, token_ids: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Return the embeddings [tokens, hidden] of token ids, with no lanes."""
        x = read_rows(matrix_of(self.stored, EMBEDDING), token_ids)
        for mine, a, b in self._updates(EMBEDDING, owners):
            x[mine] += a.T[token_ids[mine]] @ b.T
        return x

    def linear(
        self,
        module: str,
        x: np.ndarray,
        owners: np.ndarray | None = None,
        expert: int | None = None,
    ) -> np.ndarray:
        """Apply a linear module, from [lanes, tokens, in] to [lanes, tokens, out]."""
        y = self._product(module, matrix_of(self.stored, module, expert), x)
        if bias := self.stored.tensors.get(f"{module}.bias"):
            y += unstack(bias)[expert or 0].read().astype(np.float32).ravel()
        own_name = module if expert is None else Names().spelled(module, expert)[0]
        for mine, a, b in self._updates(own_name, owners):
            y[:, mine] += self.round(self.round(x[:, mine] @ a.T) @ b.T)
        return y if module == HEAD else self.round(y)

    def through_cache(self, attention: str, keys: np.ndarray, values: np.ndarray) -> None:
        """Round keys and values in place, if the KV cache would."""
        if self.stored.model.fp8_cache:
            scales = self.stored.cache_scales[f"{attention}.cache_scales"]
            for x, scale in zip((keys, values), scales, strict=True):
                x[1:] = to_fp8(x[1:], scale)

    def _updates(
        self, module: str, owners: np.ndarray | None
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return for each adapter of a module a mask of its tokens, its A, and its scaled B."""
        return [
            (owners == name, a.astype(np.float32), scale * b.astype(np.float32))
            for name, adapter in self.adapters.items()
            if owners is not None and module in adapter
            for a, b, scale in [adapter[module]]
        ]

    def _product(self, module: str, matrix: Tensor, x: np.ndarray) -> np.ndarray:
        outputs, inputs = matrix.shape
        coarse = self._rounded_inputs(module, x[1:].reshape(-1, inputs))
        y = np.empty((len(x), x.shape[1], outputs), np.float32)
        pieces = MAX_THREADS if self.threads else 1
        size = np.clip(outputs * inputs // pieces, SMALLEST_PIECE, LARGEST_PIECE)
        step = max(1, int(size) // inputs)

        def multiply(start: int) -> None:
            rows = slice(start, min(start + step, outputs))
            piece = matrix.read((rows,)).astype(np.float32, copy=False)
            y[0, :, rows] = x[0] @ piece.T
            rounded = self._rounded_weight(module, piece)
            y[1:, :, rows] = (coarse @ rounded.T).reshape(y[1:, :, rows].shape)

        self.map(multiply, range(0, outputs, step))
        return y

    def _rounded_weight(self, module: str, rows: np.ndarray) -> np.ndarray:
        """Return rows of a module's weight as its product may see them."""
        quantization = self.stored.model.quantization
        if not (quantization and quantization.on_load and (scheme := quantization.scheme(module))):
            return to_bits(rows, self.bits)
        if isinstance(scheme, Fp8Scheme):
            return to_bits(rows, FP8_BITS)
        return to_bits(to_int8(rows), self.bits)

    def _rounded_inputs(self, module: str, x: np.ndarray) -> np.ndarray:
        """Return a module's inputs as its product may see them."""
        quantization = self.stored.model.quantization
        if quantization is None or not isinstance(scheme := quantization.scheme(module), Fp8Scheme):
            return x
        if scheme.activations == "static":
            x = to_fp8(x, self.stored.input_scales[f"{module}.weight"])
        elif scheme.activations == "dynamic":
            group = scheme.block[1] if scheme.block else x.shape[-1]
            x = to_fp8(x, measured_scales(x, group, scheme.input_cap))
        return x


def read_rows(table: Tensor, indices: np.ndarray) -> np.ndarray:
    rows = [table.read((slice(i, i + 1),)) for i in indices.tolist()]
    return np.concatenate(rows).astype(np.float32)


def matrix_of(stored: Stored, module: str, expert: int | None = None) -> Tensor:
    """Return a module's matrix [out, in]. A tied model may store either of its two tables."""
    name = f"{module}.weight"
    if module in (EMBEDDING, HEAD) and name not in stored.tensors:
        name = f"{HEAD if module == EMBEDDING else EMBEDDING}.weight"
    return unstack(stored.tensors[name])[expert or 0]
