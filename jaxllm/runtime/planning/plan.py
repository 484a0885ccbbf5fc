"""What `serve` would do on GPUs that are not here, from the model's config alone."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import GpuModel
from jaxllm.config.names import TOWER
from jaxllm.models.decoder import Model
from jaxllm.parallel.mesh import stage_meshes
from jaxllm.parallel.sharding import Axis, Layout, bytes_per_device
from jaxllm.parallel.weight import named_weights
from jaxllm.progress import phase
from jaxllm.runtime.compile import inspection
from jaxllm.runtime.compile.compiler import Traceable
from jaxllm.runtime.compile.inspection import Collective, Contents
from jaxllm.runtime.compile.programs import FINISHED_ROWS, Programs
from jaxllm.runtime.compile.xla import compile_program, xla_options
from jaxllm.runtime.devices import describe
from jaxllm.runtime.devices.absent import abstract_layout, compile_only_devices, target_of
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.drafting.build import draft_layout, draft_module, draft_programs
from jaxllm.runtime.drafting.programs import HeadPrograms
from jaxllm.runtime.offload.programs import copy_programs
from jaxllm.runtime.planning import fitting, offload
from jaxllm.runtime.planning.balance import stage_layouts
from jaxllm.runtime.planning.budget import GIB, MemoryBudget
from jaxllm.runtime.transfer import TransferPrograms
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity
from pallas_kernels.fp8 import Fp8

CONTEXT_BYTES = GIB // 2  # an estimate of what is no longer free when `serve` measures


class Summary(NamedTuple):
    """What one run of a program does. What only a compiler knows is None if there was none."""

    collectives: dict[str, int]
    kernels: dict[str, int] | None = None
    temporary_bytes: int | None = None


class Floor(NamedTuple):
    """The least seconds for a token of one request, leaving out attention and collectives."""

    decode: float
    prefill: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    dtype: str
    types: str  # the same in words, with what is quantized
    back_ends: str
    capacity: Capacity
    offload: str | None  # what host memory holds, in words
    budgets: list[MemoryBudget]  # for each stage
    floor: Floor
    programs: dict[str, Summary]  # those that were looked at
    program_count: int
    why_not_compiled: str | None


class _Job(NamedTuple):
    programs: Traceable
    name: str
    budget: MemoryBudget  # of its devices

    def trace(self) -> jax.stages.Traced:
        return self.programs.trace(self.name)


def make_plan(config: EngineConfig, gpu: GpuModel) -> Plan:
    """Plan a deployment on GPUs of this model. Raises ConfigError if it cannot run."""
    layout, why_not_compiled = abstract_layout(config, target_of(gpu)), None
    room = Memory(gpu.memory_bytes, gpu.memory_bytes - CONTEXT_BYTES)
    model = Model(layout)
    capacity, budgets = fitting.plan_memory(config, layout, model, room)
    try:
        devices = compile_only_devices(gpu, config.options.devices_per_replica)
        layouts = [replace(layout, mesh=mesh) for mesh in stage_meshes(devices, layout.mesh.size)]
    except ImportError as error:  # each kernel's XLA reference stands in for it
        layouts, why_not_compiled = [replace(layout, gpu=None)] * len(budgets), str(error)

    length = capacity.max_model_len or config.max_model_len
    layouts = stage_layouts(layouts, capacity.stage_starts)
    stages = [Programs(Model(each), each, capacity, length) for each in layouts]
    parts = {
        f"stage_{index}." if len(stages) > 1 else "": (programs, own)
        for index, (programs, own) in enumerate(zip(stages, budgets, strict=True))
    }
    if config.draft is not None:
        small = draft_layout(config.draft.model, layouts[0])
        drafts = draft_programs(draft_module(small), small, stages[0], length)
        parts["draft."] = (drafts, budgets[0])
    jobs = {
        prefix + name: _Job(programs, name, own)
        for prefix, (programs, own) in parts.items()
        for name in _extremes(programs)
    }
    count = sum(len(programs.names) for programs, _ in parts.values())
    for prefix, (programs, own) in parts.items():
        for copies in copy_programs(programs.layout, programs.state, capacity):
            jobs |= {prefix + name: _Job(copies, name, own) for name in copies.names}
            count += len(copies.names)
    count += (len(stages) - 1) * len(stages[0].token_buckets)
    if why_not_compiled is None:
        if len(stages) > 1:
            transfer = TransferPrograms(layouts[0], layouts[1], stages[0])
            jobs[transfer.names[-1]] = _Job(transfer, transfer.names[-1], budgets[0])
        found = _compile(jobs, cuda_graphs=not config.options.enforce_eager)
        for name, contents in found.items():
            _check(name, contents, gpu, jobs[name].budget)
        summaries = {name: _summarise(contents) for name, contents in found.items()}
    else:
        with phase("Tracing"):
            summaries = {
                name: Summary(_count(inspection.traced_collectives(job.trace())))
                for name, job in jobs.items()
            }
    return Plan(
        dtype=str(layout.dtype),
        types=describe.describe_types(layout),
        back_ends=describe.describe_back_ends(layout),
        capacity=capacity,
        offload=offload.describe(capacity) if capacity.offload else None,
        budgets=budgets,
        floor=_floor(model, layout, gpu, bytes_per_device([each.packed for each in stages])),
        programs=summaries,
        program_count=count,
        why_not_compiled=why_not_compiled,
    )


def _extremes(programs: Programs) -> list[str]:
    """Return the smallest and largest programs, as those between would take many minutes."""
    if isinstance(programs, HeadPrograms):
        return programs.extremes
    sizes, rows = (programs.token_buckets[0], programs.token_buckets[-1]), programs.row_buckets[-1]
    kinds = ["", "_lora"] if programs.layout.lora else [""]
    names = [f"forward{kind}_{size}" for kind in kinds for size in sizes]
    names += [f"finish{kind}_{FINISHED_ROWS}" for kind in kinds]
    names += [*programs.first_needed, f"sample{kinds[-1] or '_full'}_{rows}", f"score{kinds[-1]}"]
    names += [f"set_masks_{rows}", f"pool_{rows}"]
    names += [f"encode_{tiles}" for tiles in programs.tile_buckets[-1:]]
    return [name for name in dict.fromkeys(names) if name in programs.names]


def _compile(jobs: dict[str, _Job], *, cuda_graphs: bool) -> dict[str, Contents]:
    """Compile the jobs.

    Lowering holds the GIL and compiling does not, so each overlaps with the next.
    """
    names, options = list(jobs), xla_options(on_gpu=True, cuda_graphs=cuda_graphs)
    pool, compiling, found = ThreadPoolExecutor(os.cpu_count()), {}, {}
    try:
        with phase("Compiling", 2 * len(names), "stage") as advance:
            for name in names:
                with _explain_failure(name):
                    lowered = jobs[name].trace().lower()
                compiling[name] = pool.submit(compile_program, lowered, options)
                advance(1)
            for name in names:
                with _explain_failure(name):
                    compiled = compiling.pop(name).result()
                found[name] = inspection.inspect(compiled)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return found


@contextmanager
def _explain_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton and XLA raise many kinds
        raise ConfigError(
            f"The program {name} does not compile for this GPU: {type(error).__name__}: {error}"
        ) from error


def _check(name: str, contents: Contents, gpu: GpuModel, budget: MemoryBudget) -> None:
    """Refuse a program with a fault that would show only when it runs."""
    for kernel in contents.kernels:
        if kernel.shared_bytes > gpu.shared_bytes:
            raise ConfigError(
                f"The kernel {kernel.name} in {name} needs {kernel.shared_bytes} bytes of shared "
                f"memory, and this GPU has {gpu.shared_bytes}. Use a 16-bit --dtype or another GPU."
            )
    if contents.temporary_bytes > gpu.memory_bytes - sum(budget) + budget.working:
        raise ConfigError(
            f"The program {name} needs {contents.temporary_bytes / GIB:.2f} GiB to work in, and "
            f"only {budget.working / GIB:.2f} GiB are kept for it. Lower --gpu-memory-utilization."
        )


def _summarise(contents: Contents) -> Summary:
    kernels = Counter(kernel.name for kernel in contents.kernels)
    return Summary(_count(contents.collectives), dict(kernels), contents.temporary_bytes)


def _count(collectives: list[Collective]) -> dict[str, int]:
    return dict(Counter(collective.kind for collective in collectives))


def _floor(model: Model, layout: Layout, gpu: GpuModel, packed_bytes: int) -> Floor:
    """Return the least time for a token.

    A token takes neither the embedding nor most experts. A prompt's also skip the head and the last
    MLP.
    """
    read = layout.local_size(Axis.VOCAB) * layout.model.hidden_size * layout.dtype.itemsize
    read *= layout.model.has_lm_head
    saved = packed_bytes / 3  # 12 bits are read for 16
    decode, prefill = (read - saved) / gpu.bytes_per_s, 0.0
    for weight, names in named_weights(model):
        axes, size = weight.sources[0].axes, bytes_per_device(weight)
        if Axis.VOCAB in axes or names[0].startswith((TOWER, "model.inputs.")):
            continue
        one_token = on_average = 1.0
        if Axis.EXPERTS in axes and (moe := layout.model.moe):
            held = layout.local_size(Axis.EXPERTS)
            on_average = moe.experts_per_token / moe.num_experts
            one_token = math.ceil(moe.experts_per_token * held / moe.num_experts) / held
        decode += one_token * size / gpu.bytes_per_s
        # Tensor cores take as many bytes a second in any type that they have.
        in_fp8 = isinstance(weight.get_value(), Fp8) and describe.has_fp8_cores(layout)
        elements = sum(math.prod(map(layout.local_size, source.axes)) for source in weight.sources)
        multiplied = elements * (1 if in_fp8 else layout.dtype.itemsize)
        if not names[0].startswith(f"model.layers.{layout.model.num_layers - 1}.mlp."):
            prefill += on_average * multiplied / gpu.flops_per_s
    return Floor(decode, prefill)
