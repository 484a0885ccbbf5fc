"""The indexer of sparse attention, which chooses the keys that each token attends to.

A token scores each key up to its own by the sum, over its heads, of weight * ReLU(query . key).
"""

import jax

from pallas_kernels.attention import RaggedBatch
from pallas_kernels.indexer import reference
from pallas_kernels.indexer.operands import IndexerShape, Projected
from pallas_kernels.target import Gpu

__all__ = ["IndexerShape", "Projected", "choose_keys"]


def choose_keys(
    projected: Projected,
    norm: tuple[jax.Array, jax.Array],
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    batch: RaggedBatch,
    *,
    gpu: Gpu | None,
    shape: IndexerShape,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns int32 [tokens, top_k], and the cache with these tokens' keys, updated in place.

    A token's row has its best keys in the order of their positions, numbered as in a slot mapping.
    Of equal keys, the first wins. A row is defined only up to the token's own position.

    Args:
        norm: the weight and the bias [dim] of a LayerNorm on each key, before it turns.
        cos_sin: float32 [tokens, rotary]: cosines, then sines.
        cache: [pages, 1, 1, page_size, width]. The keys are the end of each entry. In FP8 they
            have no scale, since the norm keeps them within its range.
        slot_mapping: int32 [tokens], page * page_size + offset. Negative for padding.
    """
    arrays = (projected, norm, cos_sin, cache, slot_mapping, batch)
    if gpu is None:
        return reference.choose_keys(*arrays, shape, eps)
    from pallas_kernels.indexer import triton

    return triton.choose_keys(*arrays, shape, eps, gpu)
