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
from jaxllm.checkpoints.safetensors import Tensor
from jaxllm.checkpoints.views import stack
from jaxllm.config.model import ModelConfig
from jaxllm.models.decoder import Model
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.sharding import PADDING, Layout
from jaxllm.parallel.weight import Weight, named_weights
from pallas_kernels.fp8 import FP8_MAX, Fp8, narrow, widen

WEIGHT_STD = 0.02
FP8_STD = FP8_MAX / 4  # a real row's largest value, which becomes FP8_MAX, is about four deviations
INPUT_PEAK = 16.0  # what a static scale allows for


def dummy_weights(model: nnx.Module, layout: Layout, seed: int) -> Generator[jax.Array]:
    """The model's leaves, drawn on its mesh. With threads, several shapes compile at once."""
    return leaves_of(model, partial(_dummy_weight, layout, seed))


def _dummy_weight(layout: Layout, seed: int, weight: Weight, names: list[str]) -> list[jax.Array]:
    abstract = weight.get_value()
    if weight.is_scale:
        return [_full(abstract, 1)]
    places = _places(weight, [_key(seed, name) for name in names], layout)
    if not isinstance(abstract, Fp8):
        return [_draw(*places, abstract)]
    leaves = [_draw(*places, abstract.values), _full(abstract.scales, WEIGHT_STD / FP8_STD)]
    if abstract.input_scale is not None:
        leaves.append(_full(abstract.input_scale, INPUT_PEAK / FP8_MAX))
    return leaves


class DummyCheckpoint:
    """The same weights whole, as a `ModelCheckpoint` would give them. They are drawn when read."""

    def __init__(self, model: ModelConfig, seed: int) -> None:
        stored = model.quantization and replace(model.quantization, on_load=False)  # drawn in FP8
        self.model = replace(model, quantization=stored)
        self.tensors: dict[str, Tensor] = {}
        self.input_scales: dict[str, float] = {}
        self.cache_scales: dict[str, np.ndarray] = {}
        layout = Layout(model, make_mesh(jax.local_devices()[:1]), np.dtype(np.float32), None)
        for weight, names in named_weights(Model(layout)):
            for source, name in zip(weight.sources, names, strict=True):
                self._add(name, (*map(layout.size, source.axes),), weight, _key(seed, name))

    def _add(self, name: str, shape: tuple[int, ...], weight: Weight, key: np.uint32) -> None:
        if not shape:
            self.cache_scales[name] = np.ones(2, np.float32)
            return
        if is_fp8 := isinstance(weight.get_value(), Fp8):
            self.input_scales[name] = INPUT_PEAK / FP8_MAX
        constant = 1 - weight.offset if weight.is_scale else None
        tensor = _DrawnTensor(name, shape[-2:], key, is_fp8, constant)
        experts = [replace(tensor, expert=e) for e in range(shape[0] if len(shape) == 3 else 0)]
        self.tensors[name] = stack([*experts]) if experts else tensor


@dataclass(frozen=True)
class _DrawnTensor:
    name: str
    shape: tuple[int, ...]
    key: np.uint32
    is_fp8: bool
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
        values = _draw_widened(np.array([self.key]), indices, self.is_fp8)
        return np.asarray(values).reshape(shape)


def _key(seed: int, name: str) -> np.uint32:
    return np.frombuffer(hashlib.sha256(f"{seed} {name}".encode()).digest(), "<u4")[0]


def _places(
    weight: Weight, keys: list[np.uint32], layout: Layout
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The key of each output, and along each axis every element's index in its own tensor."""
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


def _full(like: Any, value: float) -> jax.Array:
    share = np.full(like.sharding.shard_shape(like.shape), value, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: share)


@partial(jax.jit, static_argnums=2)
def _draw(keys: jax.Array, indices: list[jax.Array], like: Any) -> jax.Array:
    values = _values(keys, indices, like.dtype == jnp.uint8)
    return jax.lax.with_sharding_constraint(values.astype(like.dtype), like.sharding)


@partial(jax.jit, static_argnums=2)
def _draw_widened(keys: jax.Array, indices: list[jax.Array], is_fp8: bool) -> jax.Array:
    values = _values(keys, indices, is_fp8)
    return widen(values) * (WEIGHT_STD / FP8_STD) if is_fp8 else values


def _values(keys: jax.Array, indices: list[jax.Array], is_fp8: bool) -> jax.Array:
    """A hash of each element's place, which needs no memory beside the result.

    It also compiles many times faster than `jax.random`, and is compiled for every shape.
    """
    bits, held = keys[:, None] if len(indices) > 1 else keys, jnp.bool(True)
    for along in jnp.ix_(*indices):
        bits = _mix(bits ^ along.astype(jnp.uint32))
        held &= along != PADDING
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    normal = jnp.where(held, 2**0.5 * jax.lax.erf_inv(uniform), 0)
    return narrow(FP8_STD * normal) if is_fp8 else WEIGHT_STD * normal


def _mix(bits: jax.Array) -> jax.Array:
    """Every bit of the result depends on every bit of the argument."""
    for _ in range(3):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)
    return bits ^ (bits >> 16)
