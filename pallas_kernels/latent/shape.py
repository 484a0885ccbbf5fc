"""The sizes of a layer of latent attention."""

from typing import NamedTuple

from pallas_kernels.attention.tiles import next_power_of_2


class LatentShape(NamedTuple):
    """The sizes on one device. A cache entry starts with a token's latent and its rotary key."""

    heads: int
    rank: int  # of the latent
    rotary: int  # the end of each query, and the key that all heads share
    key_dim: int  # the rest of a query, and of a key, which is projected from the latent
    value_dim: int
    interleaved: bool = True  # element 2i turns with element 2i + 1, not with one of the other half
    top_k: int | None = None  # in sparse attention, the keys that a token attends to

    @property
    def expanded_dim(self) -> int:
        """The size to which keys and values are both padded for plain attention."""
        return next_power_of_2(max(self.key_dim + self.rotary, self.value_dim))
