"""Starts a model on this host's devices. What can be refused is refused before the slow parts."""

from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import jax

from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import check_tensors
from jaxllm.checkpoints.draft_head import HeadCheckpoint
from jaxllm.checkpoints.dummy import dummy_weights
from jaxllm.checkpoints.load import compile_loader, load_weights
from jaxllm.checkpoints.lora.rows import AdapterReader
from jaxllm.checkpoints.update import Update
from jaxllm.config.draft_head import DraftHeadConfig
from jaxllm.config.engine import EngineConfig
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_head, fetch_weights
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import Layout
from jaxllm.progress import log, phase
from jaxllm.runtime.adapters import AdapterLoader
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.devices import allocator
from jaxllm.runtime.devices.layouts import choose_layouts
from jaxllm.runtime.drafting.build import draft_layout, draft_module, draft_programs
from jaxllm.runtime.drafting.programs import HeadPrograms
from jaxllm.runtime.drafting.stage import HeadStage
from jaxllm.runtime.executor import DeviceExecutor, Part
from jaxllm.runtime.offload import host_memory
from jaxllm.runtime.offload.mover import Mover
from jaxllm.runtime.offload.portable import PortableSlots
from jaxllm.runtime.offload.programs import copy_programs
from jaxllm.runtime.planning import fitting
from jaxllm.runtime.planning.balance import stage_layouts
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.transfer import PipelineTransfer, TransferPrograms
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity


def create_executor(config: EngineConfig, *, warm_up: bool | None = None) -> DeviceExecutor:
    """Load the model and return its executor.

    Without `warm_up`, a program is compiled when first used. By default only a GPU warms up.
    """
    with jax.set_mesh(None):  # a trainer's mesh may be current on this thread
        with phase("Starting the devices"):
            layouts = choose_layouts(config)
        everything = wants_warm_up(config, layouts[0], warm_up)
        executor = load(config, layouts, partial(allocator.measure, *layouts), everything)
        if everything:
            with _closing_on_failure(executor):
                _compile_and_warm(executor)
        return executor


def wants_warm_up(config: EngineConfig, layout: Layout, asked: bool | None) -> bool:
    return (layout.gpu is not None if asked is None else asked) and not config.options.enforce_eager


def load(
    config: EngineConfig,
    layouts: list[Layout],
    measure: Callable[[], allocator.Memory],
    everything: bool,
) -> DeviceExecutor:
    """Load this host's part of each stage. Meanwhile, compile `everything` or just what is first.

    `layouts` has the whole model on the mesh of each stage.
    """
    options, layout = config.options, layouts[0]
    with phase("Preparing the model"), _naming_jaxs_limit(config, layout):
        model = Model(layout)
        if options.load_format != "dummy":
            fitting.plan_memory(config, layout, model, measure())  # before a download
        layout, model, checkpoint = _open(options, layout, model)
        config, draft_checkpoint = replace(config, model=layout.model), None
        if config.draft is not None:
            settled, draft_checkpoint = _open_draft(config.draft, layout, checkpoint)
            config = replace(config, draft=settled)
        layouts = [replace(each, model=layout.model) for each in layouts]
        capacity = fitting.fit(config, layout, model, measure())
        route = _route(config, model, layouts, capacity)
        stages, adapters = [part for part in route if isinstance(part, Stage)], None
        if checkpoint is None or (layout.model.quantization and layout.model.quantization.on_load):
            for stage in stages:
                compile_loader(stage.model, stage.layout)
        if layout.lora:
            reader = AdapterReader(model, layout, checkpoint, own_copies=options.has_workers)
            adapters = AdapterLoader(reader, options.max_cpu_loras or options.max_loras, stages)
        draft, draft_stages = _draft(config, stages[0])
        own_movers, draft_movers = _movers(stages), _movers(draft_stages)
        if movers := own_movers + draft_movers:
            host_memory.require(sum(mover.slots.num_bytes for mover in movers))
    check_update = partial(Update, model=model, layout=layout)
    executor = DeviceExecutor(route, adapters, check_update, draft, movers)
    with _closing_on_failure(executor):
        for part in executor.parts:
            part.compiler.start(_names(part, everything))
        _load_weights(stages, checkpoint, options.seed)
        if draft_stages:
            _load_weights(draft_stages, draft_checkpoint, options.seed)
        if movers:
            _reserve_host_memory(movers)
        if options.kv_transfer:
            length = capacity.max_model_len or config.max_model_len
            executor.portable = PortableSlots(layout, capacity, length, own_movers, draft_movers)
    return executor


def await_compiler(executor: DeviceExecutor, everything: bool) -> None:
    compiling = [
        one for part in executor.parts for one in part.compiler.start(_names(part, everything))
    ]
    with phase("Compiling", len(compiling), "program") as advance:
        for done in as_completed(compiling):
            done.result()
            advance(1)


def warm(executor: DeviceExecutor, everything: bool) -> None:
    """Run each program. Several hosts do so together, which also connects their devices."""
    runs = [(part, name) for part in executor.parts for name in _names(part, everything)]
    on_gpus = executor.stages[0].layout.gpu is not None
    with phase("Warming up", len(runs), "program") as advance:
        for part, name in runs:
            # With collectives, a first run only connects the GPUs, and a second records the graph.
            for _ in range(2 if on_gpus and part.programs.mesh.size > 1 else 1):
                part.warm_up(name)
            advance(1)


def _compile_and_warm(executor: DeviceExecutor) -> None:
    """Compile and run every program: overlapped on one device, in turn if there are collectives."""
    if any(part.programs.mesh.size > 1 for part in executor.parts):
        await_compiler(executor, everything=True)
        warm(executor, everything=True)
        return
    runs = [(part, name) for part in executor.parts for name in _names(part, everything=True)]
    with phase("Compiling and warming up", len(runs), "program") as advance:
        for part, name in runs:
            part.compiler.start([name])[0].result()
            part.warm_up(name)
            advance(1)


def _names(part: Part, everything: bool) -> list[str]:
    """Return the names of the programs to compile, in the order that finishes soonest.

    Forward passes alternate between the smallest and the largest. Neighbours share kernels, so in
    order of size every thread would wait for the same one, and the slowest would come last.
    """
    first, names = part.programs.first_needed, part.programs.names
    if not everything:
        return first
    bodies = [name for name in names if name.startswith("forward")]
    from_both_ends = chain.from_iterable(zip(bodies, reversed(bodies), strict=True))
    return list(dict.fromkeys([*first, *from_both_ends, *names]))


def _open(
    options: EngineOptions, layout: Layout, model: Model
) -> tuple[Layout, Model, ModelCheckpoint | None]:
    """Open and check the checkpoint. Returns it with the layout and the model that match it."""
    if options.load_format == "dummy":
        return layout, model, None
    checkpoint = ModelCheckpoint(fetch_weights(options), layout.model)
    if checkpoint.model != layout.model:  # the tensors show more than config.json says
        model = Model(layout := replace(layout, model=checkpoint.model))
    check_tensors(checkpoint, model, layout)
    return layout, model, checkpoint


def _open_draft(
    draft: EngineConfig, main: Layout, target: ModelCheckpoint | None
) -> tuple[EngineConfig, ModelCheckpoint | None]:
    """Open and check a draft model's or a head's checkpoint. Returns the config that matches it."""
    if target is None:
        return draft, None
    if isinstance(draft.model, DraftHeadConfig):
        folder = (
            fetch_weights(draft.options) if draft.model.mtp_prefix else fetch_head(draft.options)
        )
        checkpoint: ModelCheckpoint = HeadCheckpoint(folder, draft.model, target)
    else:
        checkpoint = ModelCheckpoint(fetch_weights(draft.options), draft.model)
    layout = draft_layout(checkpoint.model, main)
    check_tensors(checkpoint, draft_module(layout), layout)
    return replace(draft, model=checkpoint.model), checkpoint


def _draft(
    config: EngineConfig, target: Stage
) -> tuple[DeviceExecutor | HeadStage | None, list[Stage]]:
    """Return what drafts on the target's devices, and its stage in a list."""
    if config.draft is None:
        return None, []
    layout = draft_layout(config.draft.model, target.layout)
    module, length = draft_module(layout), target.programs.capacity.max_model_len
    programs = draft_programs(module, layout, target.programs, length or config.max_model_len)
    compiler = Compiler(programs, cuda_graphs=not config.options.enforce_eager)
    if isinstance(programs, HeadPrograms):
        head = HeadStage(module, programs, compiler, target)
        return head, [head]
    stage = Stage(module, programs, compiler)
    return DeviceExecutor([stage], None, partial(Update, model=module, layout=layout)), [stage]


def _route(
    config: EngineConfig, whole: Model, layouts: list[Layout], capacity: Capacity
) -> list[Stage | PipelineTransfer]:
    """Build the stages that have devices on this host, and the pipeline transfers around them."""
    compiler = partial(Compiler, cuda_graphs=not config.options.enforce_eager)
    length = capacity.max_model_len or config.max_model_len

    def stage(layout: Layout) -> Stage:
        model = Model(layout) if layout.stage else whole
        programs = Programs(model, layout, capacity, length)
        return Stage(model, programs, compiler(programs))

    layouts = stage_layouts(layouts, capacity.stage_starts)
    here = [[stage(layout)] if layout.mesh.local_devices else [] for layout in layouts]
    route: list[Stage | PipelineTransfer] = [*here[0]]
    for (sender, receiver), (before, after) in zip(pairwise(layouts), pairwise(here), strict=True):
        if both := before + after:
            programs = TransferPrograms(sender, receiver, both[0].programs)
            route += [PipelineTransfer(programs, compiler(programs), both), *after]
    return route


def _movers(stages: list[Stage]) -> list[Mover]:
    """Return what copies these stages' caches to and from host memory."""
    return [
        Mover(stage, programs, Compiler(programs, cuda_graphs=False))
        for stage in stages
        for programs in copy_programs(stage.layout, stage.programs.state, stage.programs.capacity)
    ]


def _reserve_host_memory(movers: list[Mover]) -> None:
    # Again, as the weights and other replicas have taken theirs since.
    host_memory.require(size := sum(mover.slots.num_bytes for mover in movers))
    with phase("Reserving host memory for KV offload", size, "B") as advance:
        for mover in movers:
            mover.allocate_buffers()
            mover.slots.allocate()
            advance(mover.slots.num_bytes)


def _load_weights(stages: list[Stage], checkpoint: ModelCheckpoint | None, seed: int) -> None:
    size = sum(
        each.size * each.dtype.itemsize for stage in stages for each in stage.programs.weights
    )
    with phase("Loading weights", size, "B") as advance:
        for stage in stages:
            if checkpoint is None:
                weights = dummy_weights(stage.model, stage.layout, seed)
            else:
                weights = load_weights(checkpoint, stage.model, stage.layout)
            with closing(weights):
                stage.device_memory().install(weights, advance)


@contextmanager
def _closing_on_failure(executor: DeviceExecutor) -> Iterator[None]:
    try:
        with allocator.explain_exhaustion(ConfigError):
            yield
    except BaseException:  # a notebook keeps the traceback, and would keep the arrays with it
        executor.close()
        raise


@contextmanager
def _naming_jaxs_limit(config: EngineConfig, layout: Layout) -> Iterator[None]:
    """Add advice on JAX's own memory limit, which no flag lifts, to an error or the log."""
    advice = allocator.describe_limit(layout, config.options.gpu_memory_utilization)
    try:
        yield
    except fitting.DoesNotFitError as error:
        if advice is None:
            raise
        raise ConfigError(f"{error}\n{advice}") from None
    if advice is not None:
        log.warning("%s", advice)
