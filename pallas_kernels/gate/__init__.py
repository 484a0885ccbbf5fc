"""The activation of an MLP. It has no entry point: each product ends with it."""

from typing import Literal

# "clamped" is g * sigmoid(SLOPE * g) * (u + 1), with the gate g at most LIMIT and u within ±LIMIT.
# "relu2" is max(u, 0) squared, and has no gate.
type Activation = Literal["silu", "gelu_tanh", "clamped", "relu2"]

LIMIT, SLOPE = 7.0, 1.702


def count_parts(activation: Activation | None) -> int:
    """Returns how many of a weight's rows make one output: two with a gate, and otherwise one."""
    return 1 if activation in (None, "relu2") else 2
