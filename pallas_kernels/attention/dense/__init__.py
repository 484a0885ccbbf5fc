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


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bounds: jax.Array, *, gpu: Gpu | None, scale: float
) -> jax.Array:
    """Returns attention within segments that lie end to end, such as images or their windows.

    q, k, v and the result are [patches, heads, head_dim]. `bounds` is int32 [patches, 2]: the start
    and the end of each patch's segment. A value that is not finite reaches no other segment.
    """
    if gpu is None:
        return reference.packed_attention(q, k, v, bounds, scale)
    from pallas_kernels.attention.dense import triton

    return triton.packed_attention(q, k, v, bounds, scale, gpu)
