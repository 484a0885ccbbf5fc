"""PEFT's one pair of matrices for a tensor that stacks a layer's experts, and may fuse two parts.

Unless transformers tells it, PEFT does not know which of the tensor's axes is the inputs, and it
changed its guess in 0.19.1. Where it guessed wrong, A and B have each other's roles.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxllm.config.names import Names

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_PARTS["up_proj"] = ("up_proj",)  # of experts with no gate
_FIRST_EXPERT = ".0.down_proj"


class Stack(NamedTuple):
    """One of a layer's tensors [experts, ...], as transformers holds it."""

    block: str  # such as model.layers.0.mlp.experts
    tensor: str
    experts: int
    inputs: int
    outputs: int  # of all its parts
    interleaved: bool  # whether the parts' outputs alternate

    @property
    def holders(self) -> tuple[str, ...]:
        """The modules that its pair may be saved under. PEFT wraps the block once for each pair."""
        return f"{self.block}.{self.tensor}", f"{self.block}.base_layer", self.block

    @property
    def modules(self) -> list[str]:
        parts = _PARTS[self.tensor]
        return [of_expert(f"{self.block}.{p}", e) for e in range(self.experts) for p in parts]

    def roles(self, a: tuple[int, ...], b: tuple[int, ...]) -> set[bool]:
        """Return whether a pair of these shapes is swapped: both answers for a square matrix."""
        sizes = {False: (self.inputs, self.outputs), True: (self.outputs, self.inputs)}
        return {swapped for swapped, size in sizes.items() if (*a[1:], *b[:1]) == size}

    def split(
        self, a: np.ndarray, b: np.ndarray, swapped: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield A [rank, in] and B [out, rank] for each of `modules`."""
        rows = a.reshape(self.experts, -1, a.shape[1])
        columns = np.ascontiguousarray(b.reshape(len(b), -1, self.experts).T)
        count = len(_PARTS[self.tensor])
        for down, up in zip(*((columns, rows) if swapped else (rows, columns)), strict=True):
            alternate = [up.T[first::count] for first in range(count)]
            parts = alternate if self.interleaved else np.split(up.T, count)
            yield from ((down, part) for part in parts)


def of_expert(module: str, expert: int | None) -> str:
    """Return a canonical name with an expert's number in it, if there is one."""
    return Names().spelled(module, expert)[0]


def stacks(modules: Mapping[str, tuple[int, int]], interleaved: bool) -> Iterator[Stack]:
    """Yield a model's stacks, given the (in, out) of every module, each expert's included."""
    for name in modules:
        if (block := name.removesuffix(_FIRST_EXPERT)).endswith(".experts"):
            count = 1
            while f"{block}.{count}.down_proj" in modules:
                count += 1
            first = "gate_up_proj" if f"{block}.0.gate_proj" in modules else "up_proj"
            for tensor in (first, "down_proj"):
                parts = _PARTS[tensor]
                inputs, outputs = modules[f"{block}.0.{parts[0]}"]
                yield Stack(block, tensor, count, inputs, len(parts) * outputs, interleaved)
