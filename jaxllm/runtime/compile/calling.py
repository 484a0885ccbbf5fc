"""Calls an executable without JAX's checks of each argument, which are half the cost of a call."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.xla_client import batched_device_put


class Replicate:
    """Puts a host's array on each device of a mesh. One that is already there stays."""

    def __init__(self, mesh: Mesh) -> None:
        self._everywhere, self._devices = NamedSharding(mesh, PartitionSpec()), mesh.local_devices

    def __call__(self, array: jax.Array | np.ndarray) -> jax.Array:
        if not isinstance(array, np.ndarray):
            return array
        like, copies = jax.core.ShapedArray(array.shape, array.dtype), [array] * len(self._devices)
        return batched_device_put(like, self._everywhere, copies, self._devices, True)


class Call:
    """A program with its weights bound. Other arguments must be exactly what it was made for."""

    def __init__(self, compiled: Any, weights: list[jax.Array], put: Replicate) -> None:
        executable = compiled._executable
        # JAX may pass a large constant, such as a tower's table of pixel levels, as an argument
        # before all the others.
        bound = [*executable.shard_const_args(compiled._params.const_args), *weights]
        plain = executable.unsafe_call
        used = sorted(plain.kept_var_idx)
        self._bound = [bound[index] for index in used if index < len(bound)]
        self._others = [index - len(bound) for index in used if index >= len(bound)]
        self._execute = compiled.runtime_executable().execute_sharded
        self._handlers, self._result_tree = plain.out_handler.handlers, compiled.out_tree
        self._put = put

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        results = self._execute(self._bound + [self._put(leaves[i]) for i in self._others])
        return self._result_tree.unflatten(results.consume_with_handlers(self._handlers))
