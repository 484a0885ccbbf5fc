"""Dummy weights in groups: codes that spread as a real checkpoint's do, under one scale."""

from dataclasses import replace
from itertools import pairwise
from math import log2
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.quantization.interface import DUMMY_STD
from pallas_kernels.fp8 import narrow
from pallas_kernels.mixed_input import FP4_VALUES, Element, GroupQuantized, bits_of, pack_codes

# A real group's largest value, which takes the largest code, is about three deviations. These
# are powers of two, which every type of scale holds exactly.
_SCALES = {"int4": 2**-7, "int8": 2**-11, "mxfp4": 2**-7, "nvfp4": 2**-7}
_NVFP4_GROUP_SCALE = 256.0  # its global scale brings the others near the top of e4m3's range


def drawn(normal: jax.Array, like: Any) -> GroupQuantized:
    """Return a weight of about DUMMY_STD * normal [..., out, in], shaped as `like`."""
    element, scale = like.element, _SCALES[like.element]
    shards = _codes(normal, element).reshape(*normal.shape[:-1], -1, like.inputs)
    stored = {"mxfp4": 127 + log2(scale), "nvfp4": narrow(jnp.float32(_NVFP4_GROUP_SCALE))}

    def full(leaf: Any, value: Any) -> Any:
        return leaf and jnp.full(leaf.shape, value, leaf.dtype)

    return replace(
        like,
        words=pack_codes(shards, element).reshape(like.words.shape),
        scales=full(like.scales, stored.get(element, scale)),
        zeros=full(like.zeros, 1 << bits_of(element) - 1),
        row_scales=full(like.row_scales, scale / _NVFP4_GROUP_SCALE),
        order=like.order and full(like.order, jnp.arange(like.order.shape[-1])),
    )


def decoded(normal: jax.Array, element: Element) -> jax.Array:
    """Return the float32 values that `drawn` stands for."""
    codes = _codes(normal, element).astype(jnp.int32)
    if element in ("int4", "int8"):
        return (codes - (1 << bits_of(element) - 1)) * _SCALES[element]
    return jnp.array([*FP4_VALUES, *(-value for value in FP4_VALUES)])[codes] * _SCALES[element]


def _codes(normal: jax.Array, element: Element) -> jax.Array:
    values = normal * (DUMMY_STD / _SCALES[element])
    if element in ("int4", "int8"):
        middle = 1 << bits_of(element) - 1
        return (jnp.round(values) + middle).clip(0, 2 * middle - 1).astype(jnp.uint8)
    halfway = ((low + high) / 2 for low, high in pairwise(FP4_VALUES))
    return sum((abs(values) > each for each in halfway), 8 * (values < 0)).astype(jnp.uint8)
