"""The activation of a gated MLP. It has no entry point: each product ends with it."""

from typing import Literal

# "clamped" is g * sigmoid(SLOPE * g) * (u + 1), with the gate g at most LIMIT and u within ±LIMIT.
type Activation = Literal["silu", "gelu_tanh", "clamped"]

LIMIT, SLOPE = 7.0, 1.702
