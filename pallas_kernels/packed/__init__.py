"""bfloat16 weights in 12 bits each, for batches so small that reading weights is all their time.

Each row is scaled by a power of two that makes its largest exponent field 15. That clears the top
four bits of every exponent, so three words have room for a fourth weight. Only weights under 2**-14
of their row's largest lose bits, by becoming subnormal.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

MAX_TOKENS = 64  # beyond, unpacking costs more than it saves
ALIGNMENT = 8  # words
# Kernels multiply the scaled weights by 2 to this power, or their products would be subnormal.
RAISED = 100

_SIGN, _OWN, _SPARE, _FRACTION = 0x8000, 0x87FF, 0x7800, 0x7F
_TOP_FIELD, _INFINITE, _BIAS, _NAN = 15, 255, 127, 0x7FC0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A bfloat16 weight [out, in] in 12 bits each, for products of up to MAX_TOKENS."""

    # int16, flat. First [out, 3, quarter]: three quarters of each row, with the last in their spare
    # bits. Then [out] in bfloat16: scales that undo both the row's scaling and RAISED.
    # It is one array because each argument of a program costs the host time in every step.
    words: jax.Array
    inputs: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words) // words_for(1, self.inputs), self.inputs


def words_for(out: int, inputs: int) -> int:
    return out * (3 * quarter_of(inputs) + 1)


def quarter_of(inputs: int) -> int:
    return -(-inputs // (4 * ALIGNMENT)) * ALIGNMENT


def pack(weight: jax.Array) -> Packed:
    """Packs bfloat16 [out, in]. It works on the bits, since XLA flushes subnormals to zero."""
    inputs, quarter = weight.shape[1], quarter_of(weight.shape[1])
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint16).astype(jnp.int32)
    top = (bits >> 7 & 0xFF).max(axis=1, keepdims=True)
    lowered = jnp.maximum(top - _TOP_FIELD, 0)

    def scaled(bits: jax.Array) -> jax.Array:
        field = jnp.maximum(bits >> 7 & 0xFF, 1) - lowered
        lost = jnp.clip(1 - field, 0, 9)
        rounded = (_significand(bits) + (1 << lost >> 1)) >> lost
        return bits & _SIGN | (jnp.maximum(field - 1, 0) << 7) + rounded

    quarters = jnp.split(jnp.pad(bits, ((0, 0), (0, 4 * quarter - inputs))), 4, axis=1)
    a, b, c, d = map(scaled, quarters)
    spare = (d << 4 & _SPARE, d << 8 & _SPARE, (d & 7) << 11 | (d & _SIGN) >> 1)
    words = jnp.stack([own | rest for own, rest in zip((a, b, c), spare, strict=True)], axis=1)
    scales = jnp.where(
        top == _INFINITE, _NAN, jnp.minimum(lowered - RAISED + _BIAS, _INFINITE) << 7
    )
    return Packed(jnp.hstack([words.ravel(), scales.ravel()]).astype(jnp.int16), inputs)


def unpack(weight: Packed) -> jax.Array:
    """Returns the weight in bfloat16 [out, in]."""
    out = weight.shape[0]
    a, b, c = jnp.unstack(weight.words[:-out].reshape(out, 3, -1).astype(jnp.int32), axis=1)
    scales = jax.lax.bitcast_convert_type(weight.words[-out:], jnp.bfloat16)
    d = (a & _SPARE) >> 4 | (b & _SPARE) >> 8 | c >> 11 & 7 | c << 1 & _SIGN
    bits = jnp.hstack([a & _OWN, b & _OWN, c & _OWN, d])[:, : weight.inputs]
    unit = _power_of_two(jnp.maximum(bits >> 7 & _TOP_FIELD, 1) - _BIAS - 7 + RAISED)
    values = _significand(bits) * unit * scales[:, None]
    return jnp.where(bits & _SIGN, -values, values).astype(jnp.bfloat16)


def _significand(bits: jax.Array) -> jax.Array:
    return bits & _FRACTION | jnp.where(bits >> 7 & 0xFF, _FRACTION + 1, 0)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type((exponent + _BIAS) << 23, jnp.float32)
