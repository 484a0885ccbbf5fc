"""The one linear layer, and the two ways to split it over devices."""

from collections.abc import Mapping

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.lora_layer import LoraLayer
from jaxllm.layers.norm import RMSNorm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight, value_of
from pallas_kernels.linear import Activation


class Affine(nnx.Module):
    """The weights of a linear layer."""

    def __init__(
        self,
        layout: Layout,
        inputs: Axis,
        outputs: Axis | Mapping[str, Axis],
        *,
        bias: bool = False,
        stacked: tuple[Axis, ...] = (),
    ) -> None:
        """With a mapping of outputs, it fuses the checkpoint's modules of those names.

        `stacked` axes come before each matrix, as for the experts.
        """
        parts = _parts(outputs)
        weights = [Source((*stacked, axis, inputs), name) for name, axis in parts]
        biases = [Source((axis,), name) for name, axis in parts]
        self.weight = Weight.abstract(layout, *weights)
        self.bias = Weight.abstract(layout, *biases) if bias else None


class Linear(Affine):
    """One of the language model, which adapters can alter."""

    def __init__(
        self,
        layout: Layout,
        inputs: Axis,
        outputs: Axis | Mapping[str, Axis],
        *,
        bias: bool = False,
        stacked: tuple[Axis, ...] = (),
    ) -> None:
        super().__init__(layout, inputs, outputs, bias=bias, stacked=stacked)
        self.site = nnx.data(LoraLayer(inputs, _parts(outputs), layout.gpu, bool(stacked)))

    def expand(
        self,
        x: jax.Array,
        norm: RMSNorm,
        *,
        gate: Activation | None = None,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """The residual stream [tokens, hidden] to this device's share of the outputs."""
        return self.site.linear(
            x,
            self.weight.get_value(),
            norm=norm.weight.get_value(),
            eps=norm.eps,
            bias=value_of(self.bias),
            gate=gate,
            dtype=dtype,
        )

    def partial(self, x: jax.Array, residual: jax.Array | None) -> jax.Array:
        """As `reduce` with no bias, for a caller that has more to add before the all-reduce."""
        return self.site.linear(x, self.weight.get_value(), residual=residual)

    def reduce(self, x: jax.Array, residual: jax.Array, norm: RMSNorm | None = None) -> jax.Array:
        """This device's share of the inputs, added to the residual stream [tokens, hidden].

        With a `norm`, the outputs go through it first.
        """
        weight, bias = self.weight.get_value(), value_of(self.bias)
        if norm is None and not mesh.is_split():  # only then can the kernel add them, and just once
            return mesh.all_reduce(self.site.linear(x, weight, bias=bias, residual=residual))
        y = mesh.all_reduce(self.site.linear(x, weight))
        y = y if bias is None else y + bias
        return residual + y if norm is None else norm(y, residual)


def _parts(outputs: Axis | Mapping[str, Axis]) -> tuple[tuple[str | None, Axis], ...]:
    return ((None, outputs),) if isinstance(outputs, Axis) else tuple(outputs.items())
