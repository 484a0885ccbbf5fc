"""Gated DeltaNet: a recurrent mixer, whose state has the same size at any length."""

from itertools import accumulate

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import layers as specs
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import ColumnParallelLinear, Outputs, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.recurrent import by_key_head
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight
from pallas_kernels.delta_rule import Memory, Parameters, gated_delta_rule


def delta_axes(spec: specs.GatedDeltaNet) -> tuple[Axis, ...]:
    """Return the axis of all queries or all keys, that of all values, and that of value heads."""
    sizes = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim, spec.value_heads
    return tuple(by_key_head(spec.key_heads, size) for size in sizes)


class Convolution(nnx.Module):
    """The taps of a depthwise convolution, [channels, taps]."""

    def __init__(self, layout: Layout, channels: Axis, taps: int, *, bias: bool = False) -> None:
        source = Source((channels, Axis(taps)))
        self.weight = Weight.abstract(layout, source, dtype=jnp.float32)  # and so never packed
        self.bias = (
            Weight.abstract(layout, Source((channels,)), dtype=jnp.float32) if bias else None
        )


class GatedDeltaNet(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.GatedDeltaNet) -> None:
        keys, values, heads = delta_axes(spec)
        channels = Axis.of_pieces(keys, keys, values)
        qkvz: Outputs = [("in_proj_qkv", channels), ("in_proj_z", values)]
        ba: Outputs = [("in_proj_b", heads), ("in_proj_a", heads)]
        if spec.stored_by_head:
            qkvz = by_key_head(spec.key_heads, 2 * (layout.size(keys) + layout.size(values)))
            ba = by_key_head(spec.key_heads, 2 * spec.value_heads)
        self.in_proj_qkvz = ColumnParallelLinear(layout, Axis.HIDDEN, qkvz)
        self.in_proj_ba = ColumnParallelLinear(layout, Axis.HIDDEN, ba)
        self.conv1d = Convolution(layout, channels, spec.taps)
        self.A_log, self.dt_bias = (
            Weight.abstract(layout, Source((heads,)), dtype=jnp.float32) for _ in range(2)
        )
        self.norm = RMSNorm(layout, spec.norm, Axis(spec.value_dim))
        self.out_proj = RowParallelLinear(layout, values, Axis.HIDDEN)
        self.spec, self.gpu = spec, layout.gpu

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        memory: Memory,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Memory]:
        assert batch.recurrence is not None
        spec, qkvz, ba = self.spec, self.in_proj_qkvz(x, norm), self.in_proj_ba(x, norm)
        if spec.stored_by_head:
            group = spec.value_heads // spec.key_heads
            qkvz = _by_kind(qkvz, [spec.key_dim] * 2 + [group * spec.value_dim] * 2)
            ba = _by_kind(ba, [group] * 2)
        weights = self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight
        parameters = Parameters(*(weight.get_value() for weight in weights))
        heads, memory = gated_delta_rule(
            qkvz, ba, parameters, memory, batch.recurrence, gpu=self.gpu, eps=self.norm.eps
        )
        return self.out_proj(heads, post_norm, residual), memory


def _by_kind(x: jax.Array, widths: list[int]) -> jax.Array:
    """Regroup x [tokens, heads * parts of these widths], so that each part's heads are together."""
    *ends, total = accumulate(widths)
    parts = jnp.split(x.reshape(len(x), -1, total), ends, axis=2)
    return jnp.concatenate([part.reshape(len(x), -1) for part in parts], axis=1)
