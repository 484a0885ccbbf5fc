"""Attention with no mask and no cache, for vision towers."""

import jax

from pallas_kernels.attention.dense import reference
from pallas_kernels.target import Gpu


def dense_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, gpu: Gpu | None, scale: float
) -> jax.Array:
    """Returns attention in which each patch sees its whole tile.

    Each is [tiles, patches, heads, head_dim], as is the result.
    """
    if gpu is None:
        return reference.dense_attention(q, k, v, scale)
    from pallas_kernels.attention.dense import triton

    return triton.dense_attention(q, k, v, scale, gpu)
