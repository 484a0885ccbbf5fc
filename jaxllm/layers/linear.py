"""Linear layers, and the two ways to shard one: by its outputs, or by its inputs."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.lora_layer import LoraLayer
from jaxllm.layers.norm import RMSNorm, fused_norm
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight, value_of
from pallas_kernels.linear import Activation

# One axis, or the checkpoint's modules that the layer merges, each with its axis.
type Outputs = Axis | Sequence[tuple[str, Axis]]


class Affine(nnx.Module):
    """The weights of a linear layer. `stacked` axes come before each matrix, as for experts."""

    def __init__(
        self,
        layout: Layout,
        inputs: Axis,
        outputs: Outputs,
        *,
        bias: bool = False,
        stacked: tuple[Axis, ...] = (),
    ) -> None:
        parts = _parts(outputs)
        weights = [Source((*stacked, axis, inputs), name) for name, axis in parts]
        biases = [Source((axis,), name) for name, axis in parts]
        self.weight = Weight.abstract(layout, *weights)
        self.bias = Weight.abstract(layout, *biases) if bias else None


class Linear(Affine):
    """A linear layer of the language model, which LoRA adapters can alter."""

    def __init__(
        self,
        layout: Layout,
        inputs: Axis,
        outputs: Outputs,
        *,
        bias: bool = False,
        stacked: tuple[Axis, ...] = (),
    ) -> None:
        super().__init__(layout, inputs, outputs, bias=bias, stacked=stacked)
        self.lora = nnx.data(LoraLayer(inputs, _parts(outputs), layout.gpu, bool(stacked)))


class ColumnParallelLinear(Linear):
    """Each device has all the inputs, and computes its shard of the outputs."""

    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm | None = None,
        *,
        gate: Activation | None = None,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """Return gate(linear(norm(x))), from [tokens, inputs] to [tokens, local outputs]."""
        weight, bias = self.weight.get_value(), value_of(self.bias)
        return self.lora.linear(x, weight, **fused_norm(norm), bias=bias, gate=gate, dtype=dtype)


class RowParallelLinear(Linear):
    """Each device has a shard of the inputs, and an all-reduce sums their products."""

    def __call__(
        self, x: jax.Array, post_norm: RMSNorm | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """Return residual + post_norm(linear(x)), from [tokens, local inputs]."""
        weight, bias = self.weight.get_value(), value_of(self.bias)
        if post_norm is None and not mesh.is_split():  # only then can the kernel add both, once
            return mesh.all_reduce(self.lora.linear(x, weight, bias=bias, residual=residual))
        y = mesh.all_reduce(self.lora.linear(x, weight))
        return add_residual(y if bias is None else y + bias, post_norm, residual)

    def partial(self, x: jax.Array, residual: jax.Array | None) -> jax.Array:
        """Return this device's product with no bias, for a caller that adds more and reduces."""
        return self.lora.linear(x, self.weight.get_value(), residual=residual)


def add_residual(y: jax.Array, post_norm: RMSNorm | None, residual: jax.Array | None) -> jax.Array:
    if post_norm is not None:
        return post_norm(y, residual)
    return y if residual is None else residual + y


def _parts(outputs: Outputs) -> tuple[tuple[str | None, Axis], ...]:
    return ((None, outputs),) if isinstance(outputs, Axis) else tuple(outputs)
