"""Draws a token from each row of logits.

The draw is the largest logit after Gumbel noise is added. The noise is a hash of the row's key and
the token's id, so a draw depends on no other row, and every back end makes the same one.
"""

import jax

from pallas_kernels.sampling import reference
from pallas_kernels.sampling.settings import NON_FINITE, Sampling
from pallas_kernels.target import Gpu

__all__ = ["NON_FINITE", "Sampling", "sample"]


def sample(logits: jax.Array, settings: Sampling, *, gpu: Gpu | None) -> jax.Array:
    """Draws a token for each row of logits, float32 [rows, vocabulary]. Returns int32 [rows]."""
    if gpu is None:
        return reference.sample(logits, settings)
    from pallas_kernels.sampling import triton

    return triton.sample(logits, settings, gpu)
