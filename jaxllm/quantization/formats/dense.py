"""Unquantized weights: one stored tensor, and one array in the model's dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import jax

from jaxllm.parallel.sharding import Layout
from jaxllm.parallel.weight import Weight
from jaxllm.quantization.interface import DUMMY_STD, DeviceMatrix, Transfer, WeightFormat
from jaxllm.types.tensor import Tensor, Widened, split_rows


@dataclass(frozen=True)
class DenseFormat(WeightFormat):
    """Also holds norms and biases, and decodes a quantized matrix that cannot run as it is."""

    def split(self, kind: str, tensor: Tensor, outputs: Sequence[int]) -> list[Tensor]:
        return [tensor] * len(outputs) if prod(tensor.shape) == 1 else split_rows(tensor, outputs)

    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        mixed = len({one.dtype for one in matrices}) > 1  # experts share an array, and so a type
        return {"weight": [Widened(one) if mixed else one for one in matrices]}

    def abstract(self, weight: Weight, layout: Layout) -> DeviceMatrix:
        return weight.get_value()

    def outputs_per_row(self, like: DeviceMatrix) -> tuple[int, ...]:
        return (1,)

    def transfer(self, like: DeviceMatrix, layout: Layout) -> Transfer:
        return Transfer(like, (like,))

    def dummy(self, normal: jax.Array, like: DeviceMatrix) -> list[jax.Array]:
        return [self.decoded_dummy(normal).astype(like.dtype)]

    def decoded_dummy(self, normal: jax.Array) -> jax.Array:
        return DUMMY_STD * normal


DENSE = DenseFormat()
