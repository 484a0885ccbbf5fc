"""From tokens to their pairs with experts, and back, on any back end."""

import jax
import jax.numpy as jnp

from pallas_kernels.moe.routes import Routes
from pallas_kernels.norm import rms_norm
from pallas_kernels.target import Gpu


def pair_inputs(
    x: jax.Array,
    pairs: int,
    norm: jax.Array | None,
    eps: float,
    routing_weights: jax.Array | None,
    gpu: Gpu | None,
) -> jax.Array:
    """Returns what each pair's expert is given: [pairs, in]."""
    x = x if norm is None else rms_norm(x, norm, eps, gpu=gpu)
    x = jnp.repeat(x, pairs // len(x), axis=0)
    return x if routing_weights is None else (x * routing_weights.reshape(-1, 1)).astype(x.dtype)


def combine(y: jax.Array, routes: Routes, residual: jax.Array | None) -> jax.Array:
    """Sums each token's rows of y [pairs, hidden]. On a GPU too: XLA makes it one fused pass."""
    parts = y.reshape(*routes.experts.shape, -1).astype(jnp.float32)
    if (routing_weights := routes.output_weights) is not None:
        parts *= routing_weights[..., None]
    parts = jnp.where(routes.experts[..., None] < 0, 0, parts)
    # Written out, the sum is an elementwise loop, which is faster than a reduction across rows.
    start = 0 if residual is None else residual.astype(jnp.float32)
    return jnp.asarray(sum(jnp.unstack(parts, axis=1), start), y.dtype)
