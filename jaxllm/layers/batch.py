"""What layers are told about the tokens of a step."""

from typing import NamedTuple

import jax

from jaxllm.layers.kv_cache import Paging


class Batch(NamedTuple):
    """A feed-forward layer may run on any rows, and so gets only their positions."""

    positions: jax.Array  # int32 [tokens]; -1 for padding
    paging: Paging | None = None
    cos_sin: jax.Array | None = None  # of this block's RoPE, if it has one
