"""Blocks of any arrays go to host memory and back, and their programs suit a GPU."""

import ctypes
import importlib.util
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.parallel.sharding import bytes_per_device
from jaxllm.runtime.compile.calling import Replicate
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.compile.xla import compile_program, xla_options
from jaxllm.runtime.devices import cuda
from jaxllm.runtime.offload import slots
from jaxllm.runtime.offload.mover import Mover, all_of
from jaxllm.runtime.offload.programs import PAGES, STATES, CopyPrograms
from jaxllm.types.offload import HostCopy, HostPool, Moves
from tests.gpu_targets import programs_for
from tests.layouts import layout_of

NUM_PAGES = 12


class FakeStage:
    """Holds a cache of arrays that differ in shape, type and sharding."""

    def __init__(self, layout):
        self.like = {
            "keys": layout.array((NUM_PAGES, 3, 5), jnp.bfloat16, split=1),
            "latent": [layout.array((NUM_PAGES, 7), jnp.uint8)] * 2,
            "values": layout.array((NUM_PAGES, 2, 1, 3), jnp.bfloat16, split=2),
            "weights": layout.array((NUM_PAGES, 1), jnp.float32, split=1),
        }
        rng = np.random.default_rng(0)
        self.original = jax.tree.map(lambda a: rng.integers(0, 200, a.shape, int), self.like)
        self.arrays = jax.tree.map(
            lambda values, like: jax.device_put(values.astype(like.dtype), like.sharding),
            *(self.original, self.like),
        )
        self.put = Replicate(layout.mesh)

    def run_on(self, field, program):
        self.arrays, result = program(self.arrays)
        return result

    def assert_holds(self, pages):
        leaves = jax.tree.leaves(self.arrays), jax.tree.leaves(self.original)
        for array, original in zip(*leaves, strict=True):
            for shard in array.addressable_shards:
                np.testing.assert_array_equal(shard.data.astype(int), original[pages][shard.index])


def round_trip(layout):
    stage, pool = FakeStage(layout), HostPool(slots=9, slot_bytes=0, block=3, buffers=2)
    programs = CopyPrograms(layout, SimpleNamespace(caches=stage.like), PAGES, pool)

    def copy(**moves):
        all_of(mover.start(HostCopy(Moves(**moves), Moves()))).result()

    with closing(Mover(stage, programs, Compiler(programs, cuda_graphs=False))) as mover:
        assert mover.slots.num_bytes == 9 * sum(a[0].nbytes for a in jax.tree.leaves(stage.arrays))
        mover.allocate_buffers()
        mover.slots.allocate()
        copy(stores=[(0, 4), (1, 3), (11, 5), (2, 8), (3, 0)])
        copy(stores=[(7, 1), (5, 2)], loads=[(5, 4), (6, 3), (7, 5), (8, 8), (9, 0)])
        copy(loads=[(0, 1), (11, 2)])
        stage.assert_holds([7, 1, 2, 3, 4, 0, 1, 11, 2, 3, 10, 5])


def test_pages_of_any_arrays_come_back_and_a_replicated_one_is_kept_once(tiny):
    round_trip(layout_of(tiny(), tensor_parallel_size=min(2, jax.device_count())))


def test_the_drivers_calls_follow_its_header_and_consecutive_slots_are_one_copy(
    tiny, tmp_path, monkeypatch
):
    triton = importlib.util.find_spec("triton")
    if not (triton and shutil.which("gcc")) or jax.default_backend() != "cpu":
        pytest.skip("needs gcc, Triton's copy of cuda.h and CPU devices")
    include, library = Path(triton.origin).parent / "backends/nvidia/include", tmp_path / "fake.so"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-I", include, source, "-o", library], check=True)
    driver = ctypes.PyDLL(library)
    monkeypatch.setattr(cuda, "_driver", lambda _: driver)
    monkeypatch.setattr(slots, "link_to", lambda device: slots.GpuLink(device.id))
    round_trip(layout_of(tiny()))
    assert ctypes.c_int.in_dll(driver, "held").value == 0
    # For each of 3 types: slots 0, 3-4 and 5, 8 both ways, 1 and 2 apart, and then together.
    assert ctypes.c_int.in_dll(driver, "copies").value == 3 * (2 * 4 + 2 + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "field", "devices", "options"),
    [
        ("llama-3.1-8b", PAGES, 1, {}),
        ("llama-3.1-8b", PAGES, 8, {"kv_cache_dtype": "fp8"}),
        ("qwen3.5-9b", STATES, 2, {}),
    ],
)
@pytest.mark.parametrize("capability", [80, 90])
def test_programs_work_in_place_with_no_collective_on_a_gpu(
    configs, capability, model, field, devices, options
):
    pytest.importorskip("jax_cuda13_plugin")
    stage = programs_for(configs / model, capability, devices, **options)
    pool = HostPool(slots=99, slot_bytes=0, block=32 if field == PAGES else 1, buffers=2)
    programs = CopyPrograms(stage.layout, stage.state, field, pool)
    block = bytes_per_device(programs.buffer)
    donated = block, bytes_per_device(getattr(stage.state, field))
    for name, size in zip(programs.names, donated, strict=True):
        compiled = compile_program(programs.trace(name).lower(), xla_options(True, False))
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes == size and memory.temp_size_in_bytes <= 1.1 * block
        assert "replica_groups" not in compiled.as_text()
