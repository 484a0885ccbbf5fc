"""Tower specs: the plain data from which a family builds a vision tower for packed patches.

A tower is a tree. Its leaves are layers, which `jaxllm.layers.packed_tower` implements in JAX and
`jaxllm.verify.reference.packed_tower` in NumPy. Its other nodes are `Wiring`, which both share. A
part's path in the tree is its canonical name.
"""

from dataclasses import dataclass
from typing import Any, Literal

# [..., patches, width], with the patches of a token adjacent, by row. Wiring may use arithmetic,
# indexing, `reshape` and `swapaxes` on the last axes. Earlier ones are the implementation's own.
type Array = Any
type Patches = Any  # where each patch lies in its tile

type Function = Literal["gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, kw_only=True)
class Part:
    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Linear(Part):
    """Is called with x. Devices may shard its outputs, and then the next one's inputs."""

    inputs: int
    outputs: int
    bias: bool = False
    sharded: Literal["inputs", "outputs"] | None = None
    unit: int | None = None  # the elements that are never cut apart, such as those of a head
    fused: int = 1  # it is stored as so many matrices in one tensor, and each has `outputs`


@dataclass(frozen=True, kw_only=True)
class ClippedLinear(Linear):
    """Clips its inputs and its outputs, to bounds that the checkpoint holds."""


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Part):
    width: int
    eps: float


@dataclass(frozen=True, kw_only=True)
class RMSNorm(Part):
    """Normalizes each run of `width` elements: a whole row, or each of its heads."""

    width: int
    eps: float
    weighted: bool = True


@dataclass(frozen=True, kw_only=True)
class Activation(Part):
    function: Function


@dataclass(frozen=True, kw_only=True)
class Attend(Part):
    """Attention within each tile, after RoPE on two axes. Is called with q, k, v and patches."""

    head_dim: int
    scale: float
    frequencies: tuple[float, ...]  # half go with a patch's row, and then half with its column
    # Each axis has half of a head to itself, the column first. Otherwise, a pair is one element
    # from each half of the head.
    split_by_axis: bool = False
    windowed: bool = False  # a patch sees only its own window


@dataclass(frozen=True, kw_only=True)
class StretchedPositions(Part):
    """A square of embeddings, stretched over each tile from corner to corner. Takes patches."""

    side: int
    width: int


@dataclass(frozen=True, kw_only=True)
class AxialPositions(Part):
    """The sum of an embedding of a patch's column and one of its row. Takes patches."""

    length: int  # of each of the two tables
    width: int


@dataclass(frozen=True, kw_only=True)
class Pool(Part):
    """Averages a token's patches and scales them by √width. It may then standardize them."""

    patches: int
    width: int
    standardize: bool  # subtract `std_bias`, and multiply by `std_scale`


@dataclass(frozen=True, kw_only=True)
class Wiring(Part):
    """Has parts, or tuples of them, as fields. They are implementations by the time it is called.

    The root is called with pixels [..., patches, pixels of a patch, 3] and patches. It returns a
    list of [..., tokens, hidden]: the tokens' embeddings, and then any deep-stack features.
    """

    @property
    def parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Part | tuple)}


@dataclass(frozen=True, kw_only=True)
class MLP(Wiring):
    fc1: Linear
    activation: Activation
    fc2: Linear

    def __call__(self, x: Array) -> Array:
        return self.fc2(self.activation(self.fc1(x)))


@dataclass(frozen=True, kw_only=True)
class GatedMLP(Wiring):
    gate_proj: Linear
    up_proj: Linear
    activation: Activation
    down_proj: Linear

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


@dataclass(frozen=True, kw_only=True)
class Block(Wiring):
    """A norm before attention, and one before the MLP."""

    norm1: Part
    attn: Part
    norm2: Part
    mlp: Part

    def __call__(self, x: Array, patches: Patches) -> Array:
        x = x + self.attn(self.norm1(x), patches)
        return x + self.mlp(self.norm2(x))


def mlp(inputs: int, inner: int, outputs: int, function: Function, *, bias: bool) -> MLP:
    return MLP(
        fc1=Linear(inputs=inputs, outputs=inner, bias=bias, sharded="outputs"),
        activation=Activation(function=function),
        fc2=Linear(inputs=inner, outputs=outputs, bias=bias, sharded="inputs"),
    )


def gated_mlp(
    width: int, inner: int, function: Function, *, bias: bool, linear: type[Linear] = Linear
) -> GatedMLP:
    widening = linear(inputs=width, outputs=inner, bias=bias, sharded="outputs")
    return GatedMLP(
        gate_proj=widening,
        up_proj=widening,
        activation=Activation(function=function),
        down_proj=linear(inputs=inner, outputs=width, bias=bias, sharded="inputs"),
    )


def frequencies(base: float, count: int) -> tuple[float, ...]:
    return tuple(base ** (-index / count) for index in range(count))


def channels_first(x: Array) -> Array:
    """Flatten the last two axes with the last one outermost, as a convolution's kernel has them."""
    return x.swapaxes(-1, -2).reshape(*x.shape[:-2], -1)
