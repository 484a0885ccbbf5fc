"""The spec of a Mamba-2 layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jaxllm.config.layers import Mixer, Projection, Recurrent, RMSNorm


@dataclass(frozen=True, kw_only=True)
class Mamba2(Mixer):
    """A selective scan, after a short convolution and before a gate and a norm on each group.

    `in_proj` gives all of z, x, B, C and dt in turn, and `conv1d` takes x, B and C.
    """

    num_heads: int
    head_dim: int
    groups: int  # of adjacent heads, which share B and C
    state_dim: int
    taps: int  # of the convolution
    norm: RMSNorm
    bias: bool = False  # on both projections
    conv_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def state(self) -> Recurrent:
        sizes = self.groups, self.num_heads, self.state_dim, self.head_dim
        return Recurrent(*sizes, self.taps - 1, copies_key_heads=True)

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        inner, shared = self.num_heads * self.head_dim, self.groups * self.state_dim
        yield Projection("in_proj", hidden_size, 2 * inner + 2 * shared + self.num_heads)
        yield Projection("out_proj", inner, hidden_size)
