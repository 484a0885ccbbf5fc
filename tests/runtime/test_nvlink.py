"""Programs for several H100s with NVLink, which are compiled here and never run."""

import json
from dataclasses import replace

import pytest

from jaxllm.config.gpus import GPUS
from jaxllm.models.decoder import Model
from jaxllm.runtime.compile.inspection import inspect
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.compile.xla import compile_program, xla_options
from jaxllm.runtime.devices.absent import abstract_layout, target_of
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.planning import fitting
from jaxllm.runtime.planning.budget import GIB
from jaxllm.runtime.planning.plan import CONTEXT_BYTES
from tests.gpu_targets import compile_only_mesh, programs_for
from tests.layouts import config_of
from tests.runtime.test_gpu_programs import LLAMA_8B

pytest.importorskip("triton", reason="Triton is for Linux only")

H100 = GPUS["h100"]
XLAS_ALL_REDUCE = "__triton_collective"  # which keeps scratch for each call site


def plan_memory(folder, **options):
    config = config_of(folder, **options)
    layout = abstract_layout(config, target_of(H100))
    room = Memory(H100.memory_bytes, H100.memory_bytes - CONTEXT_BYTES)
    return config, layout, *fitting.plan_memory(config, layout, Model(layout), room)


def compile_with_thunks(programs, name, folder):
    """Also returns the kinds of what the host launches in turn, from XLA's thunk sequence."""
    options = xla_options(on_gpu=True) | {"xla_dump_to": str(folder / name)}
    compiled = compile_program(programs.trace(name).lower(), options)
    (dump,) = (folder / name).glob("*thunk_sequence_after_thunk_passes.txt")
    outermost = [line for line in dump.read_text().splitlines() if line[:1].isdigit()]
    for file in dump.parent.iterdir():  # hundreds of megabytes at full size
        file.unlink()
    return compiled, [line.split()[1] for line in outermost]


@pytest.fixture
def two_layers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


def test_a_decode_step_is_one_cuda_graph_of_nccls_collectives(two_layers):
    programs = programs_for(two_layers, 90, devices=8)
    for name in ("forward_1", "sample_1"):
        compiled, launches = compile_with_thunks(programs, name, two_layers)
        assert inspect(compiled).collectives
        assert XLAS_ALL_REDUCE not in compiled.as_text()
        assert launches == ["kCommandBuffer"]


def test_an_absent_h100_has_the_links_for_which_xla_would_choose_its_own_kernels(two_layers):
    lowered = programs_for(two_layers, 90, devices=8).trace("forward_1").lower()
    options = xla_options(on_gpu=True)
    del options["xla_gpu_experimental_use_collective_kernels"]
    assert XLAS_ALL_REDUCE in lowered.compile(options).as_text()


@pytest.mark.parametrize(
    ("options", "gibibytes"),
    [
        ({}, [0]),
        ({"tensor_parallel_size": 8}, [1.25]),
        ({"tensor_parallel_size": 8, "batch_invariant": True}, [3.875]),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 3}, [1, 1.375, 1]),
    ],
)
def test_the_collectives_scratch_grows_with_a_gpus_peers(two_layers, options, gibibytes):
    *_, stages = plan_memory(two_layers, hf_overrides={"num_hidden_layers": 3}, **options)
    assert [shares.nccl / GIB for shares in stages] == gibibytes


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("model", "options", "every_bucket"),
    [
        ("llama-3.1-70b", {"tensor_parallel_size": 4}, False),
        ("llama-3.1-70b", {"tensor_parallel_size": 8}, True),
        ("llama-4-maverick-fp8", {"tensor_parallel_size": 8, "max_model_len": 131072}, False),
    ],
)
def test_a_large_models_programs_fit(configs, tmp_path, model, options, every_bucket):
    config, layout, capacity, [shares] = plan_memory(configs / model, **options)
    layout = replace(layout, mesh=compile_only_mesh(H100, layout.mesh.size))
    programs = Programs(Model(layout), layout, capacity, config.max_model_len)
    assert shares.nccl and sum(shares) <= config.options.gpu_memory_utilization * H100.memory_bytes
    held, largest = sum(shares) - shares.working - shares.driver - shares.nccl, 0
    # Temporaries grow with the bucket, and peak again in the last one that runs its own last MLP.
    buckets = programs.token_buckets
    peak = max(size for size in buckets if not programs.needs_finish("forward", size))
    between = {f"forward_{size}" for size in buckets if size.bit_count() > 1 and size != peak}
    for name in (each for each in programs.names if every_bucket or each not in between):
        if name.rpartition("_")[2] in ("1", "32", "256") and name.startswith(("forward", "sample")):
            compiled, launches = compile_with_thunks(programs, name, tmp_path)
            assert launches == ["kCommandBuffer"], name
        else:
            compiled = compile_program(programs.trace(name).lower(), xla_options(on_gpu=True))
        assert XLAS_ALL_REDUCE not in compiled.as_text(), name
        assert compiled.memory_analysis().argument_size_in_bytes <= held + shares.working, name
        largest = max(largest, inspect(compiled).temporary_bytes)
        assert largest <= shares.working, name
    print(len(programs.names), "programs", {k: v / GIB for k, v in shares._asdict().items()})
    print(f"The largest temporaries take {largest / GIB:.2f} GiB.")
