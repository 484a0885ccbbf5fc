"""Weights in FP8 (e4m3), and the scales that go with them."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

FP8_MAX = 448.0
MIN_SCALE = 1e-30  # so that a row of zeros can be divided by its scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8:
    """A linear weight [..., out, in] in FP8. Its value is `values` times `scales`."""

    values: jax.Array  # uint8 [..., out, in]: bytes, since an A100 has no FP8 type
    scales: jax.Array  # float32 [..., ceil(out / rows), ceil(in / group)]
    input_scale: jax.Array | None = None  # float32 [1]. Without it, inputs are measured.
    # Outputs under one scale: a power of two, which divides every part of a fused weight.
    rows: int = field(default=1, metadata={"static": True})
    # Inputs under one scale: a power of two, or None for all of them.
    group: int | None = field(default=None, metadata={"static": True})
    # Whether inputs may be rounded to FP8 too, and a limit on the maximum that scales them.
    rounds_inputs: bool = field(default=True, metadata={"static": True})
    input_cap: float | None = field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def narrow(x: jax.Array) -> jax.Array:
    """Returns the bytes of the nearest FP8 values. It saturates, and only NaN becomes NaN."""
    rounded = jnp.clip(x, -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn)
    return jax.lax.bitcast_convert_type(rounded, jnp.uint8)


def widen(values: jax.Array) -> jax.Array:
    """Converts FP8 bytes to float32."""
    return jax.lax.bitcast_convert_type(values, jnp.float8_e4m3fn).astype(jnp.float32)


def quantize_rows(x: jax.Array, cap: float | None = None) -> tuple[jax.Array, jax.Array]:
    """Quantizes x [..., width] to bytes [..., width] and float32 scales [..., 1]."""
    x = x.astype(jnp.float32)
    peak = jnp.clip(jnp.abs(x).max(axis=-1, keepdims=True), max=cap)
    scales = jnp.maximum(peak / FP8_MAX, MIN_SCALE)
    return narrow(x / scales), scales


def dequantize(weight: Fp8) -> jax.Array:
    """Returns the weight in float32 [..., out, in]."""
    *_, out, width = weight.shape
    scales = jnp.repeat(weight.scales, weight.rows, axis=-2)[..., :out, :]
    if weight.group is not None:
        scales = jnp.repeat(scales, weight.group, axis=-1)[..., :width]
    return widen(weight.values) * scales


def round_inputs(x: jax.Array, weight: Fp8) -> jax.Array:
    """Returns x [tokens, in] in float32, as FP8 tensor cores would see it."""
    x = x.astype(jnp.float32)
    if not weight.rounds_inputs:
        return x
    if weight.input_scale is not None:
        return widen(narrow(x / weight.input_scale)) * weight.input_scale
    tokens, width = x.shape
    group = weight.group or width
    groups = jnp.pad(x, ((0, 0), (0, -width % group))).reshape(tokens, -1, group)
    values, scales = quantize_rows(groups, weight.input_cap)
    return (widen(values) * scales).reshape(tokens, -1)[:, :width]
