"""The JAX layer for each spec in `config.tower`. `x` is [patches, width], for several tiles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.config import tower as specs
from jaxllm.layers import tower
from jaxllm.parallel.sharding import Axis, Layout, fused_parts
from jaxllm.parallel.weight import Source, Weight, value_of
from pallas_kernels.attention.dense import packed_attention
from pallas_kernels.norm.reference import rms_norm


class Patches(NamedTuple):
    """Where each patch lies. All are int32 [patches, 2]."""

    place: jax.Array  # its row and column in its tile
    grid: jax.Array  # the rows and columns of that tile
    tile: jax.Array  # the indices of that tile's first patch, and just past its last
    window: jax.Array  # the same for its window


def linear_axes(spec: specs.Linear) -> tuple[Axis, Axis]:
    """Return the axis of a linear layer's inputs, and that of each of its fused outputs."""
    inputs, outputs = (
        Axis(size, "tensor", spec.unit) if spec.sharded == side else Axis(size)
        for side, size in (("inputs", spec.inputs), ("outputs", spec.outputs))
    )
    return inputs, outputs


class Linear(tower.Dense):
    def __init__(self, layout: Layout, spec: specs.Linear) -> None:
        inputs, outputs = linear_axes(spec)
        parts = fused_parts("", *[outputs] * spec.fused) if spec.fused > 1 else outputs
        super().__init__(layout, inputs, parts, bias=spec.bias)
        self.dtype = layout.dtype

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x.astype(self.dtype))


class ClippedLinear(Linear):
    def __init__(self, layout: Layout, spec: specs.ClippedLinear) -> None:
        super().__init__(layout, spec)
        self.input_min, self.input_max, self.output_min, self.output_max = (
            Weight.abstract(layout, Source((Axis(1),))) for _ in range(4)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = super().__call__(jnp.clip(x, self.input_min.get_value(), self.input_max.get_value()))
        return jnp.clip(y, self.output_min.get_value(), self.output_max.get_value())


class RMSNorm(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.RMSNorm) -> None:
        source = Source((Axis(spec.width),))
        self.weight = Weight.abstract(layout, source, is_scale=True) if spec.weighted else None
        self.spec = spec

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = jnp.ones(()) if (own := value_of(self.weight)) is None else own
        runs = x.reshape(len(x), -1, self.spec.width)
        return rms_norm(runs, weight, self.spec.eps).reshape(x.shape)


class Activation(nnx.Module):
    def __init__(self, _: Layout, spec: specs.Activation) -> None:
        self.function = spec.function

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        if self.function == "silu":
            return jax.nn.silu(wide).astype(x.dtype)
        return jax.nn.gelu(wide, approximate=self.function == "gelu_tanh").astype(x.dtype)


class Attend(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.Attend) -> None:
        self.spec, self.gpu = spec, layout.gpu

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, patches: Patches) -> jax.Array:
        spec = self.spec
        q, k, v = (x.reshape(len(x), -1, spec.head_dim) for x in (q, k, v))
        angles = patches.place[:, :, None] * jnp.array(spec.frequencies, jnp.float32).reshape(2, -1)
        angles = angles[:, ::-1] if spec.split_by_axis else angles.reshape(len(q), 1, -1)
        bounds = patches.window if spec.windowed else patches.tile
        q, k = _turn_halves(q, angles), _turn_halves(k, angles)
        return packed_attention(q, k, v, bounds, gpu=self.gpu, scale=spec.scale).reshape(len(q), -1)


def _turn_halves(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Rotate x [patches, heads, dim] by angles [patches, sections of a head, pairs in each]."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    first, second = jnp.unstack(x.reshape(*x.shape[:2], angles.shape[1], 2, -1), axis=3)
    turned = jnp.stack([first * cos - second * sin, first * sin + second * cos], axis=3)
    return turned.reshape(x.shape).astype(x.dtype)


class StretchedPositions(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.StretchedPositions) -> None:
        self.weight = Weight.abstract(layout, Source((Axis(spec.side**2), Axis(spec.width))))
        self.side = spec.side

    def __call__(self, patches: Patches) -> jax.Array:
        table, spans = self.weight.get_value(), jnp.maximum(patches.grid - 1, 1)
        before, rest = jnp.divmod(patches.place * (self.side - 1), spans)
        taps = [(before, 1 - rest / spans), (jnp.minimum(before + 1, self.side - 1), rest / spans)]
        corners = [
            table[rows[:, 0] * self.side + columns[:, 1]] * (down[:, :1] * across[:, 1:])
            for rows, down in taps
            for columns, across in taps
        ]
        return sum(corners[1:], corners[0]).astype(table.dtype)


class AxialPositions(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.AxialPositions) -> None:
        self.weight = Weight.abstract(layout, Source((Axis(2 * spec.length), Axis(spec.width))))

    def __call__(self, patches: Patches) -> jax.Array:
        table = self.weight.get_value()
        return table[patches.place[:, 1]] + table[len(table) // 2 + patches.place[:, 0]]


class Pool(nnx.Module):
    def __init__(self, layout: Layout, spec: specs.Pool) -> None:
        source = Source((Axis(spec.width),))
        self.std_bias, self.std_scale = (
            Weight.abstract(layout, source, is_scale=is_scale) if spec.standardize else None
            for is_scale in (False, True)
        )
        self.spec = spec

    def __call__(self, x: jax.Array) -> jax.Array:
        count, width = self.spec.patches, self.spec.width
        y = x.reshape(-1, count, width).mean(axis=1, dtype=jnp.float32) * width**0.5
        if self.std_bias is not None and self.std_scale is not None:
            y = (y - self.std_bias.get_value()) * self.std_scale.get_value()
        return y.astype(x.dtype)


class Wired(nnx.Module):
    """A family's wiring with its weights. Under `jit`, equal ones are traced only once."""

    def __init__(self, layout: Layout, spec: specs.Wiring) -> None:
        self.spec = spec
        for name, part in spec.parts.items():
            if isinstance(part, tuple):
                setattr(self, name, nnx.List([_build(layout, each) for each in part]))
            else:
                setattr(self, name, _build(layout, part))

    @jax.jit
    def __call__(self, *arguments: Any) -> Any:
        parts = {name: getattr(self, name) for name in self.spec.parts}
        return replace(self.spec, **parts)(*arguments)


_LAYERS: dict[type[specs.Part], Callable[[Layout, Any], nnx.Module]] = {
    specs.Linear: Linear,
    specs.ClippedLinear: ClippedLinear,
    specs.LayerNorm: lambda layout, spec: tower.LayerNorm(layout, spec.width, spec.eps),
    specs.RMSNorm: RMSNorm,
    specs.Activation: Activation,
    specs.Attend: Attend,
    specs.StretchedPositions: StretchedPositions,
    specs.AxialPositions: AxialPositions,
    specs.Pool: Pool,
}


def _build(layout: Layout, spec: specs.Part) -> nnx.Module:
    if isinstance(spec, specs.Wiring):
        return Wired(layout, spec)
    return _LAYERS[type(spec)](layout, spec)
