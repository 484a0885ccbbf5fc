"""A call that skips JAX's checks gives the results of the function that was compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxllm.runtime.compile.calling import Call, Replicate
from jaxllm.runtime.compile.executable_cache import ExecutableCache


@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_large_constants_and_unused_arguments_shift_no_argument(tmp_path, count, from_disk):
    devices = jax.devices("cpu")[-count:]
    mesh = Mesh(np.array(devices), ("all",))
    table, offsets, scale = np.random.default_rng(0).integers(99, size=(3, 4096), dtype=np.int32)
    ids = np.arange(4096, dtype=np.int32)[::-1].copy()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())
    def program(weights, unused, ids):
        return jnp.array(table)[ids] * weights[1] + offsets

    put = Replicate(mesh)
    weights = [put(-scale), put(scale)]
    compiled = program.lower(weights, put(-ids), put(ids)).compile()
    if from_disk:
        cache = ExecutableCache(tmp_path / "cache", "key", devices)
        cache.store("program", compiled)
        compiled = cache.load("program")
    result = Call(compiled, weights, put)(-ids, ids)
    np.testing.assert_array_equal(result, table[ids] * scale + offsets)
