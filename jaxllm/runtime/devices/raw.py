"""Raw access to device memory by address. JAX does not order it with its own work: wait first."""

import ctypes
from typing import NamedTuple

import jax
import numpy as np
from jaxlib._jax import cuda_array_interface_to_buffer

from jaxllm.runtime.devices import cuda
from jaxllm.types.errors import EngineError


class Pointer(NamedTuple):
    device: jax.Device
    address: int

    def plus(self, offset: int) -> "Pointer":
        return Pointer(self.device, self.address + offset)


def pointers_to(array: jax.Array) -> list[Pointer]:
    """Wait for an array, and return the address of each of its shards on this host."""
    shards = array.block_until_ready().addressable_shards
    return [Pointer(shard.device, shard.data.unsafe_buffer_pointer()) for shard in shards]


def view(pointers: list[Pointer], like: jax.ShapeDtypeStruct) -> jax.Array:
    """Wrap memory as a flat array that does not own it. Delete the array before that is freed."""
    [length] = like.sharding.shard_shape(like.shape)
    shards = [_view_shard(pointer, length, like.dtype) for pointer in pointers]
    array = jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
    if pointers_to(array) != pointers:
        raise EngineError("JAX copied memory that it was to share. Use --packed-weights off.")
    return array


def copy(source: jax.Array, target: jax.Array) -> None:
    """Overwrite an array in place with one of the same shape and sharding."""
    size = source.addressable_shards[0].data.nbytes
    addresses = dict(pointers_to(source))
    for device, address in pointers_to(target):
        if device.platform == "cpu":
            ctypes.memmove(address, addresses[device], size)
        else:
            cuda.copy(device.local_hardware_id, address, addresses[device], size)


def zero(pointer: Pointer, size: int) -> None:
    if pointer.device.platform == "cpu":
        ctypes.memset(pointer.address, 0, size)
    else:
        cuda.zero(pointer.device.local_hardware_id, pointer.address, size)


def _view_shard(pointer: Pointer, length: int, dtype: np.dtype) -> jax.Array:
    device, address = pointer
    if device.platform == "cpu":
        memory = (ctypes.c_byte * (length * dtype.itemsize)).from_address(address)
        return jax.device_put(np.frombuffer(memory, dtype), device, may_alias=True)
    interface = {"data": (address, False), "shape": (length,), "typestr": dtype.str, "version": 2}
    return cuda_array_interface_to_buffer(interface, device.client, device.local_hardware_id)
