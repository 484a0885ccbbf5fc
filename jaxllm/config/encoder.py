"""The layer specs of encoders, in which every token sees its whole text and no state is kept."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxllm.config.layers import Array, Attention, FeedForward, Layer, Projection, RMSNorm


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """A norm that centres its input, with a weight and a bias."""

    eps: float

    def __call__(self, x: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class NoNorm(RMSNorm):
    """Stands for the final norm of a model whose blocks each end with a norm."""

    eps: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Attention):
    """Attention in both directions, over a text that lies whole in one step."""

    @property
    def state(self) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class GeluMLP(FeedForward):
    """down_proj(gelu(up_proj(x))), with biases."""

    intermediate_size: int
    exact: bool = True  # or else GELU is approximated with tanh

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        yield Projection("up_proj", hidden_size, self.intermediate_size)
        yield Projection("down_proj", self.intermediate_size, hidden_size)


@dataclass(frozen=True, kw_only=True)
class EncoderInputs:
    """What the first block is given: input_norm(embedding + positions[p] + token_types[t]).

    A token's type is 1 in the second text of a pair, if there are two types, and otherwise 0.
    """

    num_positions: int
    first_position: int  # the row of a text's first token
    num_token_types: int
    norm: LayerNorm
