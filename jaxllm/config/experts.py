"""The specs of mixtures of experts, and of their routers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from jaxllm.config.layers import (
    MLP,
    Activation,
    Array,
    Batch,
    FeedForward,
    GatedMLP,
    Projection,
    RMSNorm,
)


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses each token's experts by their scores, which then weight them."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: bool = False  # on its logits
    renormalize: bool = True  # the chosen experts' weights add up to one
    weights_input: bool = False  # a weight multiplies the expert's input, not its output
    scale: float = 1.0  # multiplies every weight, last
    # These affect only which experts are chosen.
    choice_bias: bool = False  # `e_score_correction_bias` is added to sigmoid scores
    groups: int = 1  # of adjacent experts, scored by their best two sigmoids or their best softmax
    chosen_groups: int = 1  # experts are chosen only from the best groups


@dataclass(frozen=True, kw_only=True)
class MoE(FeedForward):
    """A mixture of experts, each a gated MLP."""

    expert_type: ClassVar[type[MLP]] = GatedMLP

    num_experts: int
    experts_per_token: int
    expert_width: int
    router: Router = field(default_factory=Router)
    activation: Activation = "silu"
    bias: bool = False  # on each projection of the routed experts
    shared_width: int | None = None  # of an expert that every token also takes
    shared_fused: bool = False  # that one is stored with one `gate_up_proj`
    stored_inputs_first: bool = False  # stacked tensors are [experts, in, out] in the checkpoint
    stored_interleaved: bool = False  # the outputs of `gate_up_proj` alternate, a gate's first
    stored_either_way: bool = False  # checkpoints differ in that, and their shapes tell
    peft_knows_order: bool = False  # transformers marks its inputs-first stacks `is_transposed`

    @property
    def expert(self) -> MLP:
        """One routed expert."""
        width = self.expert_width
        return self.expert_type(intermediate_size=width, activation=self.activation, bias=self.bias)

    @property
    def shared_expert(self) -> MLP | None:
        if not (width := self.shared_width):
            return None
        return replace(
            self.expert, intermediate_size=width, bias=False, stored_fused=self.shared_fused
        )

    @property
    def has_mlp_beside(self) -> bool:
        """Whether every token also takes an MLP, which needs nothing from the router."""
        return self.shared_expert is not None

    def outer_width(self, hidden_size: int) -> int:
        """Return the width of a routed expert's inputs and outputs."""
        return hidden_size

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        counts = self.num_experts, self.experts_per_token
        for each in self.expert.projections(self.outer_width(hidden_size)):
            yield Projection(f"experts.{each.name}", each.inputs, each.outputs, *counts)
        for each in self.shared_expert.projections(hidden_size) if self.shared_expert else ():
            yield each._replace(name=f"shared_expert.{each.name}")


@dataclass(frozen=True, kw_only=True)
class UngatedMoE(MoE):
    """A mixture whose experts have no gate."""

    expert_type = MLP


@dataclass(frozen=True, kw_only=True)
class LatentMoE(UngatedMoE):
    """Its routed experts take `fc1_latent_proj` of x, and their sum passes `fc2_latent_proj`."""

    latent_width: int

    def outer_width(self, hidden_size: int) -> int:
        return self.latent_width

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        yield from super().projections(hidden_size)
        yield Projection("fc1_latent_proj", hidden_size, self.latent_width)
        yield Projection("fc2_latent_proj", self.latent_width, hidden_size)


@dataclass(frozen=True, kw_only=True)
class GatedSharedMoE(MoE):
    """A mixture whose shared expert is weighted by the sigmoid of `shared_expert_gate`."""


@dataclass(frozen=True, kw_only=True)
class ParallelMoE(MoE):
    """A mixture that runs beside a dense MLP, with a norm of its own on its output.

    Its router reads x through a norm of its own too, and divides its logits by sqrt(hidden). It has
    a stored factor for each expert's weight.
    """

    own_norm: RMSNorm  # as `output_norm`, and as the router's `norm`

    @property
    def has_mlp_beside(self) -> bool:
        return True

    def __call__(
        self,
        x: Array,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: Array | None = None,
        beside: Array = 0,
    ) -> Array:
        """Return `residual + post_norm(beside + output_norm(experts(norm(x))))`."""
        raise NotImplementedError
