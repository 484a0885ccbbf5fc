"""Weights of 4 or 8 bits with a scale for each group of inputs, multiplied by 16-bit activations.

Every integer and FP4 checkpoint format loads into this one layout, and so shares one matmul.
"""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp

from pallas_kernels.fp8 import widen

# An integer's code is its value plus the zero point. FP4 is E2M1, and its scales are bytes: a power
# of two with a bias of 127 in MXFP4, and e4m3 in NVFP4.
type Element = Literal["int4", "int8", "mxfp4", "nvfp4"]

BLOCK = 128  # inputs whose codes share words. A row is padded to whole blocks.
MIN_GROUP = 16
# From so many tokens on, a GPU decodes a dense layer's whole weight into scratch memory first.
MIN_WIDENED_TOKENS = 1024
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupQuantized:
    """A linear weight [..., out, in]. Its value is (code - zero) * scale * row scale."""

    words: jax.Array  # int16 [..., out, words_for(in)], from `pack_codes`
    scales: jax.Array  # [..., out, ceil(in / group)]: any float type for integers, else uint8
    element: Element = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})
    # Inputs under one scale: a power of two of at least MIN_GROUP, which may exceed `inputs`.
    group: int = field(metadata={"static": True})
    zeros: jax.Array | None = None  # uint8, like `scales`. Without them an integer's is 8 or 128.
    row_scales: jax.Array | None = None  # float32 [..., out, 1]
    # int32 [..., in]: the column of x that each input takes, if GPTQ has sorted them into groups.
    order: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.inputs


def bits_of(element: Element) -> int:
    return 8 if element == "int8" else 4


def words_for(inputs: int, element: Element) -> int:
    return -(-inputs // BLOCK) * BLOCK * bits_of(element) // 16


def pack_codes(codes: jax.Array, element: Element) -> jax.Array:
    """Packs unsigned codes [..., in] into int16 [..., words].

    A block is cut into as many planes as a word has fields, and field n holds plane n. So a mask
    and a shift give adjacent inputs, two to a register, as tensor cores take them.
    """
    *rows, inputs = codes.shape
    bits = bits_of(element)
    padded = jnp.pad(codes.astype(jnp.uint16), [(0, 0)] * len(rows) + [(0, -inputs % BLOCK)])
    planes = jnp.unstack(padded.reshape(*rows, -1, 16 // bits, BLOCK * bits // 16), axis=-2)
    words = sum((plane << bits * n for n, plane in enumerate(planes[1:], 1)), planes[0])
    return jax.lax.bitcast_convert_type(words.reshape(*rows, -1), jnp.int16)


def unpack_codes(weight: GroupQuantized) -> jax.Array:
    """Returns the codes, int32 [..., out, in]."""
    rows, bits = weight.words.shape[:-1], bits_of(weight.element)
    words = weight.words.astype(jnp.int32).reshape(*rows, -1, 1, BLOCK * bits // 16)
    codes = words >> jnp.arange(0, 16, bits)[:, None] & (1 << bits) - 1
    return codes.reshape(*rows, -1)[..., : weight.inputs]


def dequantize(weight: GroupQuantized) -> jax.Array:
    """Returns the weight in float32 [..., out, in], for inputs in the weight's `order`."""

    def by_input(each_group: jax.Array) -> jax.Array:
        repeats = min(weight.group, weight.inputs)
        return jnp.repeat(each_group, repeats, axis=-1)[..., : weight.inputs]

    codes, scales = unpack_codes(weight), weight.scales
    if weight.element in ("int4", "int8"):
        middle = 1 << bits_of(weight.element) - 1
        zeros = middle if weight.zeros is None else by_input(weight.zeros.astype(jnp.int32))
        values, scales = (codes - zeros).astype(jnp.float32), scales.astype(jnp.float32)
    else:
        size = codes & 7
        values = jnp.where(size < 2, size, (2 + size % 2) << jnp.maximum(size // 2 - 1, 0)) / 2
        values = jnp.where(codes < 8, values, -values).astype(jnp.float32)
        scales = widen(scales) if weight.element == "nvfp4" else _power_of_two(scales)
    return values * by_input(scales if weight.row_scales is None else scales * weight.row_scales)


def in_order(x: jax.Array, weight: GroupQuantized) -> jax.Array:
    """Returns the columns of x [tokens, width] that a weight with no experts takes."""
    return x if weight.order is None else x[:, weight.order]


def _power_of_two(exponents: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)
