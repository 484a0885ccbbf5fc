"""Random weights of a realistic size, since a GPU's power draw and so its speed depend on them.

A value depends only on the seed, its tensor's canonical name and its index in the unsharded tensor.
So it is the same model on any mesh, and in any stage.
"""

import hashlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.checkpoints.load import leaves_of
from jaxllm.checkpoints.views import stack
from jaxllm.config.model import ModelConfig
from jaxllm.models.decoder import Model
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.sharding import PADDING, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.interface import WeightFormat
from jaxllm.quantization.registry import format_of
from jaxllm.types.tensor import Tensor


def dummy_weights(model: nnx.Module, layout: Layout, seed: int) -> Generator[jax.Array]:
    """Yield the model's leaves, drawn on its mesh. With threads, several shapes compile at once."""
    return leaves_of(model, partial(_dummy_weight, layout, seed))


def _dummy_weight(layout: Layout, seed: int, weight: Weight, names: list[str]) -> list[jax.Array]:
    abstract = weight.get_value()
    if weight.is_scale:
        ones = np.ones(abstract.sharding.shard_shape(abstract.shape), abstract.dtype)
        return [jax.make_array_from_callback(abstract.shape, abstract.sharding, lambda _: ones)]
    places = _places(weight, [_key(seed, name) for name in names], layout)
    return _draw(*places, format_of(weight, names, layout), abstract)


class DummyCheckpoint:
    """The dummy weights unsharded, as a `ModelCheckpoint` would give them. Drawn when read."""

    def __init__(self, model: ModelConfig, seed: int) -> None:
        # They are drawn in their format, and not quantized from anything.
        stored = model.quantization and replace(model.quantization, on_load=False)
        self.model = replace(model, quantization=stored)
        self.tensors: dict[str, Tensor] = {}
        self.input_scales: dict[str, float] = {}
        self.cache_scales: dict[str, np.ndarray] = {}
        layout = Layout(model, make_mesh(jax.local_devices()[:1]), np.dtype(np.float32), None)
        for weight, names in named_weights(Model(layout)):
            format = format_of(weight, names, layout)
            for source, name in zip(weight.sources, names, strict=True):
                shape = (*map(layout.size, source.axes),)
                self._add(name, shape, weight, format, _key(seed, name))

    def _add(
        self,
        name: str,
        shape: tuple[int, ...],
        weight: Weight,
        format: WeightFormat,
        key: np.uint32,
    ) -> None:
        if not shape:
            self.cache_scales[name] = np.ones(2, np.float32)
            return
        self.input_scales[name] = format.dummy_input_scale
        constant = 1 - weight.offset if weight.is_scale else None
        tensor = _DrawnTensor(name, shape[-2:], key, format, constant)
        experts = [replace(tensor, expert=e) for e in range(shape[0] if len(shape) == 3 else 0)]
        self.tensors[name] = stack([*experts]) if experts else tensor


@dataclass(frozen=True)
class _DrawnTensor:
    name: str
    shape: tuple[int, ...]
    key: np.uint32
    format: WeightFormat
    constant: float | None
    expert: int | None = None

    file = Path("the dummy weights")
    dtype = np.dtype(np.float32)

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        whole = (slice(None),) * (len(self.shape) - len(index))
        indices = [np.arange(n)[part] for n, part in zip(self.shape, index + whole, strict=True)]
        shape = (*map(len, indices),)
        if self.constant is not None:
            return np.full(shape, self.constant, self.dtype)
        if self.expert is not None:
            indices.insert(0, np.array([self.expert]))
        values = _draw_decoded(np.array([self.key]), indices, self.format)
        return np.asarray(values).reshape(shape)


def _key(seed: int, name: str) -> np.uint32:
    return np.frombuffer(hashlib.sha256(f"{seed} {name}".encode()).digest(), "<u4")[0]


def _places(
    weight: Weight, keys: list[np.uint32], layout: Layout
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each output's key, and along each axis every element's index in its own tensor."""
    axes = weight.sources[0].axes
    outputs = max(0, len(axes) - 2)
    parts = [layout.indices(source.axes[outputs]) for source in weight.sources]
    by_device = [layout.indices(axis) for axis in axes]
    by_device[outputs] = np.concatenate(parts, axis=1)
    indices = [
        (each.ravel() if layout.is_split(axis) else each[0]).astype(np.int32)
        for axis, each in zip(axes, by_device, strict=True)
    ]
    of_one_device = np.repeat(keys, [part.shape[1] for part in parts])
    return np.resize(of_one_device, len(indices[outputs])), indices


@partial(jax.jit, static_argnums=(2, 3))
def _draw(
    keys: jax.Array, indices: list[jax.Array], format: WeightFormat, like: Any
) -> list[jax.Array]:
    shardings = [leaf.sharding for leaf in jax.tree.leaves(like)]
    return jax.lax.with_sharding_constraint(format.dummy(_normal(keys, indices), like), shardings)


@partial(jax.jit, static_argnums=2)
def _draw_decoded(keys: jax.Array, indices: list[jax.Array], format: WeightFormat) -> jax.Array:
    return format.decoded_dummy(_normal(keys, indices))


def _normal(keys: jax.Array, indices: list[jax.Array]) -> jax.Array:
    """Return standard normal values from a hash of each element's place, which takes no memory.

    It also compiles many times faster than `jax.random`, and is compiled for every shape.
    """
    bits, held = keys[:, None] if len(indices) > 1 else keys, jnp.bool(True)
    for along in jnp.ix_(*indices):
        bits = _mix(bits ^ along.astype(jnp.uint32))
        held &= along != PADDING
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    return jnp.where(held, 2**0.5 * jax.lax.erf_inv(uniform), 0)


def _mix(bits: jax.Array) -> jax.Array:
    """Hash 32 bits, so that every bit of the result depends on every bit of the argument."""
    for _ in range(3):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)
    return bits ^ (bits >> 16)
