"""What the sampler is told about each row, and what it answers."""

from typing import NamedTuple

import jax

NON_FINITE = -2  # in place of a token: the row holds NaN or +inf, or nothing but -inf


class Sampling(NamedTuple):
    """The sampler's settings.

    Each is [rows]. Filters apply in the order temperature, min_p, top_k, top_p; ties stay.
    """

    temperature: jax.Array  # float32; 0 takes the first largest logit
    min_p: jax.Array  # float32
    top_p: jax.Array  # float32
    top_k: jax.Array  # int32; 0 is no limit
    key_low: jax.Array  # uint32: the two halves of this draw's random key
    key_high: jax.Array
