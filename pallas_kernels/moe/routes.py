"""Which experts a step's tokens take. Pair t * choices + c is token t with its choice c."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax


class Routing(NamedTuple):
    choices: int  # experts for each token
    held: int  # experts on this device
    # A pair's weight comes from a softmax over all experts or over the chosen ones, or a sigmoid.
    gate: Literal["softmax", "chosen_softmax", "sigmoid"]
    gates_input: bool  # the weight multiplies the expert's input, not its output
    # Experts are chosen only from the best groups. A group's score is the sum of its best two
    # sigmoids, or under a softmax its best logit.
    groups: int = 1
    chosen_groups: int = 1
    renormalize: bool = False  # a token's sigmoids are divided by their sum
    scale: float = 1.0  # multiplies every weight, last
    logit_scale: float = 1.0  # multiplies the logits first. It is for a softmax.


class Groups(NamedTuple):
    """Pairs sorted into tiles, each of one expert. Every pair has a place, so none is dropped."""

    pairs: jax.Array  # int32 [tiles, tile]: filled from the left, and then -1
    experts: jax.Array  # int32 [tiles]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routes:
    experts: jax.Array  # int32 [tokens, choices]: among those held, or -1 for any other
    routing_weights: jax.Array  # float32 [tokens, choices]
    groups: Groups | None  # only the kernels for several tokens need them
    gates_input: bool = field(metadata={"static": True})

    @property
    def input_weights(self) -> jax.Array | None:
        return self.routing_weights if self.gates_input else None

    @property
    def output_weights(self) -> jax.Array | None:
        return None if self.gates_input else self.routing_weights
