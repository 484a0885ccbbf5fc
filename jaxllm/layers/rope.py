"""Rotary position embedding."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.config.layers import Rope
from jaxllm.config.vision import SquareTower


def cos_sin(positions: jax.Array, rope: Rope, axes: tuple[int, ...] = ()) -> jax.Array:
    """Return float32 [tokens, rotary dim] for positions [tokens]: cosines, then sines.

    Under M-RoPE, positions are [tokens, 3], and `axes` says which of them turns each pair.
    """
    by_pair = positions[:, None] if positions.ndim == 1 else positions[:, np.array(axes)]
    angles = by_pair.astype(jnp.float32) * jnp.array(rope.frequencies, jnp.float32)
    return rope.magnitude * jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)


def grid_angles(vision: SquareTower) -> jax.Array:
    """Return [patches, head_dim / 2]: half by a patch's column and half by its row, from one."""
    assert vision.rope_base is not None
    count = vision.head_dim // 4
    rows, columns = np.divmod(np.arange(vision.grid**2), vision.grid)
    places = np.zeros((vision.num_patches, 2, 1))  # the class token does not turn
    places[: len(rows), :, 0] = np.stack([columns, rows], axis=1) + 1
    angles = places * vision.rope_base ** (-np.arange(count) / count)
    return jnp.array(angles.reshape(len(places), -1), jnp.float32)


def turn_neighbours(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns elements 2i and 2i + 1 of x [..., tokens, heads, dim] by angles [tokens, dim / 2]."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    turned = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
    return turned.reshape(x.shape).astype(x.dtype)
