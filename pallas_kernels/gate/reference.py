"""SwiGLU, its clamped form, GeGLU and the squared ReLU in XLA."""

import jax
import jax.numpy as jnp

from pallas_kernels.gate import LIMIT, SLOPE, Activation


def apply_gate(y: jax.Array, activation: Activation) -> jax.Array:
    """Applies the gate: [tokens, 2 * out], with the gate first, to float32 [tokens, out]."""
    if activation == "relu2":  # from [tokens, out]
        return jnp.square(jnp.maximum(y.astype(jnp.float32), 0))
    y, half = y.astype(jnp.float32), y.shape[1] // 2
    gate, up = y[:, :half], y[:, half:]
    if activation == "clamped":
        gate = jnp.minimum(gate, LIMIT)
        return gate * jax.nn.sigmoid(SLOPE * gate) * (jnp.clip(up, -LIMIT, LIMIT) + 1)
    return (jax.nn.silu(gate) if activation == "silu" else jax.nn.gelu(gate, approximate=True)) * up
