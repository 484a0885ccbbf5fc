"""The weights and the state of the gated delta rule."""

from typing import NamedTuple, Protocol

import jax

UNIT_EPS = 1e-6  # inside the root, where queries and keys are scaled to unit length


class Parameters(NamedTuple):
    taps: jax.Array  # float32 [channels of q, k and v, taps]: the convolution, oldest tap first
    log_rates: jax.Array  # float32 [value heads]
    step_biases: jax.Array  # float32 [value heads]
    norm: jax.Array  # [value dim]


class Memory(NamedTuple):
    """The state of many sequences, a row for each.

    Each value head has its own copy of its q and k's last inputs. So a kernel's programs, which
    each take one head, never write what another reads.
    """

    recent: jax.Array  # [rows, value heads, taps - 1, 2 * key dim + value dim], oldest first
    matrices: jax.Array  # float32 [rows, value heads, key dim, value dim]


class Convolving(Protocol):
    @property
    def taps(self) -> jax.Array: ...


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, parameters: Convolving, memory: Memory) -> "Sizes":
        (channels, taps), (_, heads, key_dim, dim) = parameters.taps.shape, memory.matrices.shape
        return cls((channels - heads * dim) // (2 * key_dim), heads, key_dim, dim, taps)
