"""Reading collectives out of programs whose contents the test itself wrote."""

from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.config.gpus import GPUS
from jaxllm.parallel.mesh import TENSOR, make_mesh
from jaxllm.runtime.compile.inspection import CUBLAS, inspect, traced_collectives
from tests.gpu_targets import compile_only_mesh, programs_for

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")


@jax.jit
def layer(x):
    return jnp.tanh(x * jax.lax.psum(x, TENSOR))


def program(x):
    x = layer(layer(layer(x)))
    x = jax.lax.fori_loop(0, x[0, 0].astype(int), lambda _, x: layer(x), x)
    x = jnp.sin(jax.lax.all_gather(x, TENSOR, axis=1, tiled=True))
    return jax.lax.psum_scatter(x, TENSOR, scatter_dimension=0, tiled=True)


def trace_on(mesh):
    split = PartitionSpec(TENSOR)
    x = jax.ShapeDtypeStruct((8 * mesh.size, 5), "float32", sharding=NamedSharding(mesh, split))
    return jax.jit(jax.shard_map(program, mesh=mesh, in_specs=split, out_specs=split)).trace(x)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_each_call_site_counts_and_has_its_shape(platform):
    if platform == "cuda":
        pytest.importorskip("triton", reason="Triton is for Linux only")
    mesh = make_mesh(jax.devices()[:4]) if platform == "cpu" else compile_only_mesh(GPUS["l4"], 4)
    traced = trace_on(mesh)
    written = {
        ("all-reduce", (8, 5)): 4,
        ("all-gather", (8, 20)): 1,
        ("reduce-scatter", (2, 20)): 1,
    }
    assert Counter(traced_collectives(traced)) == written
    found = inspect(traced.lower().compile()).collectives
    # XLA is free to reshape what it sends.
    assert Counter((kind, jnp.empty(shape).size) for kind, shape in found) == {
        (kind, jnp.empty(shape).size): count for (kind, shape), count in written.items()
    }


def test_one_device_asks_for_no_collective():
    assert traced_collectives(trace_on(make_mesh(jax.devices()[:1]))) == []


def test_kernels_have_the_names_and_shared_memory_that_triton_gave_them(tiny, monkeypatch):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    from jaxllm.runtime.compile.xla import xla_options
    from pallas_kernels import triton_call

    compile_kernel, built = triton_call.compile_to_ptx, set()

    def record(source):
        built.add((source.kernel.__name__, compile_kernel(source).shared_bytes))
        return compile_kernel(source)

    monkeypatch.setattr(triton_call, "compile_to_ptx", record)
    # No other test has this shape, whose calls would be remembered.
    folder = tiny(hidden_size=56, num_attention_heads=14, head_dim=32, num_hidden_layers=3)
    traced = programs_for(folder, 80).trace("forward_64")
    kernels = Counter(inspect(traced.lower().compile(xla_options(on_gpu=True))).kernels)
    assert kernels.pop((CUBLAS, 0)) == 3 * 4
    assert kernels == dict.fromkeys(built, 3) | {("page_table_write", 0): 1}
    assert max(kernel.shared_bytes for kernel in kernels) > 0
