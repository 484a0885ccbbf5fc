"""SwiGLU and GeGLU in XLA."""

import jax
import jax.numpy as jnp

from pallas_kernels.gate import Activation


def apply_gate(y: jax.Array, activation: Activation) -> jax.Array:
    """Applies the gate: [tokens, 2 * out], with the gate first, to float32 [tokens, out]."""
    y, half = y.astype(jnp.float32), y.shape[1] // 2
    gate, up = y[:, :half], y[:, half:]
    return (jax.nn.silu(gate) if activation == "silu" else jax.nn.gelu(gate, approximate=True)) * up
