"""`--quantization int8_per_channel_weight_only`: experts that are stored dense and run in INT8."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.parallel.sharding import Layout
from jaxllm.quantization.formats.int8 import Int8Format
from jaxllm.quantization.groups.format import Layouts
from jaxllm.quantization.interface import Part, Shards, Transfer
from jaxllm.quantization.rounded import export_rounded
from jaxllm.types.tensor import Tensor
from pallas_kernels.mixed_input import pack_codes

_LARGEST_CODE = 127
_LEAST_SCALE = 2.0**-24  # the smallest that float16 holds


class Int8OnLoad(Int8Format):
    """Quantized on the devices, with a scale for each row."""

    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        return export_rounded(matrices, _quantize_rows, np.dtype(np.int8))

    def check_update(self, parts: Sequence[Sequence[Tensor]]) -> None:
        """Accept floats, as a load does."""

    def transfer(self, like: Layouts, layout: Layout) -> Transfer:
        sent = super().transfer(like, layout).sent.update(dtype=layout.dtype)
        return Transfer(sent, (*jax.tree.leaves(like),), _leaves)

    def values(self, matrix: Tensor) -> Tensor:
        return matrix

    def small_leaves(self, parts: Sequence[Part], like: Layouts, layout: Layout) -> list[Shards]:
        return []


@jax.jit
def _quantize_rows(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return int8 codes [..., out, in] and float32 scales [..., out, 1]."""
    wide = matrix.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(wide).max(-1, keepdims=True) / _LARGEST_CODE, _LEAST_SCALE)
    # Devices hold scales in 16 bits, so the codes are chosen for the rounded ones.
    scales = jax.lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    return jnp.round(wide / scales).clip(-_LARGEST_CODE, _LARGEST_CODE).astype(jnp.int8), scales


def _leaves(matrix: jax.Array) -> list[jax.Array]:
    codes, scales = _quantize_rows(matrix)
    return [pack_codes(codes.astype(jnp.int16) + 128, "int8"), scales.astype(matrix.dtype)]
