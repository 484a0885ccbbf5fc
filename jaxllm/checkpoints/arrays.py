"""Arrays in memory, as the tensors that the readers of files take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoints.safetensors import Checkpoint, StoredTensor
from jaxllm.types import torch_tensors
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import IN_MEMORY, Tensor, once


@dataclass(frozen=True, kw_only=True)
class ArrayTensor(StoredTensor):
    """A tensor inside the array that `fetch` brings to the host, `offset` bytes from its start."""

    fetch: Callable[[], np.ndarray]
    file: Path = IN_MEMORY
    offset: int = 0

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """The result may be the caller's memory, and must not be written to."""
        first = self.offset // self.dtype.itemsize
        flat = once(self.fetch).reshape(-1)[first : first + math.prod(self.shape)]
        return flat.reshape(self.shape)[index or ...]


def as_tensors(source: Mapping[str, Any] | Path) -> dict[str, Tensor]:
    """Return named arrays, or what a folder's safetensors files hold, without reading them."""
    if isinstance(source, Path):
        return Checkpoint(source).tensors
    return {name: as_tensor(name, array) for name, array in source.items()}


def as_tensor(name: str, array: Any) -> ArrayTensor:
    """Check an array and wrap it as a tensor, without reading it."""
    if torch_tensors.is_tensor(array):
        dtype = torch_tensors.checked_dtype(name, array, ConfigError)
        read = partial(_fetch, name, partial(torch_tensors.to_numpy, array, dtype))
        return ArrayTensor(name=name, shape=tuple(array.shape), dtype=dtype, fetch=read)
    if not isinstance(array, jax.Array | np.ndarray) or isinstance(array, jax.core.Tracer):
        raise ConfigError(
            f"{name!r} is a {type(array).__name__}. Pass a jax.Array, from outside jax.jit, a "
            "torch.Tensor or a NumPy array."
        )
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ConfigError(f"{name!r} has been deleted or donated. Pass the array that replaced it.")
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        raise ConfigError(f"{name!r} is partly on other hosts. Gather it on this one first.")
    fetch = partial(_fetch, name, partial(to_host, array))
    return ArrayTensor(name=name, shape=array.shape, dtype=array.dtype, fetch=fetch)


def _fetch(name: str, read: Callable[[], np.ndarray]) -> np.ndarray:
    try:
        return read()
    except RuntimeError as error:  # it was donated meanwhile, or what computed it has failed
        raise ConfigError(f"{name!r} cannot be read: {error}") from None


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """Copy an array to the host without compiling. What other hosts hold is left at zero."""
    if isinstance(array, np.ndarray):
        return np.asarray(array, order="C")
    # JAX keeps a host copy for as long as the object that it was read through, so that is not the
    # caller's but another, over the same buffers.
    shards = [
        jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        for data in (shard.data for shard in array.addressable_shards)
    ]
    if array.is_fully_addressable:
        twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        return np.asarray(twin, order="C")
    whole = np.zeros(array.shape, array.dtype)
    for shard, data in zip(array.addressable_shards, shards, strict=True):
        whole[shard.index] = data
    return whole


def to_devices(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Shard a host array. With `jax.device_put`, all hosts would first compare their copies."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
