"""Divides a device's memory: weights and activations first, the KV cache in what is left."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from jaxllm.config.engine import EngineConfig
from jaxllm.layers.adapters import abstract_lora_pool, staging_bytes
from jaxllm.layers.groups import count_arrays, within
from jaxllm.layers.kv_cache import abstract_cache, cache_groups
from jaxllm.layers.recurrent import abstract_memories
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import Layout, bytes_per_device
from jaxllm.quantization.packed import abstract_packed
from jaxllm.runtime.devices import nccl
from jaxllm.runtime.devices.allocator import SPACER_BYTES, Memory
from jaxllm.runtime.drafting.build import draft_capacity, draft_state, is_head
from jaxllm.runtime.planning.activations import activation_bytes
from jaxllm.runtime.planning.limits import batch_limits, quick_tokens
from jaxllm.runtime.planning.offload import buffer_bytes, transfer_bytes, with_offload
from jaxllm.runtime.planning.state_rows import state_fraction, with_state_rows
from jaxllm.runtime.step import functions as step
from jaxllm.runtime.tail import layer_copies, pages_to_hold
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity
from pallas_kernels.packed import MAX_TOKENS

GIB = 2**30
# Estimates of what is not allocated through JAX.
DRIVER_BYTES = GIB  # the CUDA context, compiled code, graphs and cuBLAS
CPU_PROCESS_BYTES = GIB // 2  # the compiler, and the weights on their way in
# A CPU shares its memory with everything else, so its cache is larger only if one request needs it.
CPU_CACHE_BYTES = GIB
MAX_PACKED_FRACTION = 0.25  # of the KV cache, for `--packed-weights auto`
PACKING_ROOM = 1.5  # a copy on its way into the cache's tail, with its temporaries


class MemoryBudget(NamedTuple):
    """What each device's memory is kept for, in bytes."""

    weights: int
    packed_weights: int  # apart from those that lie in the KV cache
    adapters: int
    kv_cache: int
    state: int  # the rest of `step.State`, the allocator's spacers, and KV offload's buffers
    working: int  # a program's temporaries, and an adapter on its way to a slot
    driver: int
    nccl: int  # the collectives' scratch
    recurrent_state: int = 0  # of running sequences, and the prefix cache's snapshots


class Fit(NamedTuple):
    capacity: Capacity
    budgets: list[MemoryBudget]  # for each stage


class StageBytes(NamedTuple):
    """A stage's layout, and the bytes that its model takes on each device."""

    layout: Layout
    weights: int
    packed: int  # if it is given a packed copy
    layer_copies: tuple[int, ...]  # the parts of that which can lie in the cache's tail
    adapters: int
    staging: int
    draft: "StageBytes | None" = None  # a draft model on the same devices


def measure_stage(model: Model, layout: Layout) -> StageBytes:
    lora_pool = bytes_per_device(abstract_lora_pool(model, layout))
    copies = abstract_packed(model, layout)
    weights, packed = map(bytes_per_device, (model, copies))
    in_layers = tuple(map(bytes_per_device, layer_copies(model, copies).values()))
    return StageBytes(layout, weights, packed, in_layers, lora_pool, staging_bytes(model, layout))


def allowed_bytes(config: EngineConfig, layout: Layout, memory: Memory) -> int:
    """Return the bytes that --gpu-memory-utilization allows on a device.

    A GPU is ours, as in vLLM. A CPU's memory is mostly other programs'.
    """
    return int(
        config.options.gpu_memory_utilization * (memory.total if layout.gpu else memory.free)
    )


def attempt_fit(config: EngineConfig, stages: list[StageBytes], memory: Memory) -> Fit | str:
    """Return each stage's memory budget, or why the model does not fit."""
    mode, layout = config.options.packed_weights, stages[0].layout
    can_pack = any(stage.packed for stage in stages)
    if mode == "on" and not can_pack:
        raise ConfigError(
            f"--packed-weights on needs bfloat16, and this runs in {layout.dtype}. Add --dtype "
            "bfloat16, or leave it out."
        )
    if mode == "on":
        return _divide_with_copy(config, stages, memory)
    outcome = _divide(config, [s._replace(packed=0, layer_copies=()) for s in stages], memory)
    may_pack = mode == "auto" and can_pack and layout.gpu and not layout.batch_invariant
    if may_pack and isinstance(outcome, Fit):
        each = zip(stages, outcome.budgets, strict=True)
        is_cheap = all(
            stage.packed < MAX_PACKED_FRACTION * (own.kv_cache + own.recurrent_state)
            for stage, own in each
        )
        if is_cheap and isinstance(packed := _divide_with_copy(config, stages, memory), Fit):
            return packed
    return outcome


def _divide_with_copy(config: EngineConfig, stages: list[StageBytes], memory: Memory) -> Fit | str:
    """Divide memory, with packed weights.

    The layers' copies lie in the cache if that is larger, and some step can do without them.
    """
    if isinstance(outcome := _divide(config, stages, memory), str):
        return outcome
    capacity = outcome.capacity
    if capacity.num_tokens_before_tail > 0 and capacity.max_num_batched_tokens > MAX_TOKENS:
        return outcome
    return _divide(config, [stage._replace(layer_copies=()) for stage in stages], memory)


def _divide(config: EngineConfig, stages: list[StageBytes], memory: Memory) -> Fit | str:
    """Divide memory, so that every stage has as many pages as the fullest can hold."""
    layout = stages[0].layout
    capacity = batch_limits(config, [stage.layout for stage in stages], memory)
    if config.options.offload_bytes or config.options.kv_transfer:
        units = _units(config, stages, capacity)
        size = config.options.offload_bytes or transfer_bytes(capacity, units, config.max_model_len)
        capacity = with_offload(capacity, size, units, layout, memory)
    if layout.model.recurrent_layers:
        capacity = with_state_rows(
            config, capacity, _affordable_rows(config, stages, capacity, memory)
        )
    return _add_pages(config, stages, capacity, memory)


def _units(config: EngineConfig, stages: list[StageBytes], capacity: Capacity) -> list[step.State]:
    """Return the abstract state of each stage and draft model, with one page and one state."""
    one, length = structs.replace(capacity, num_pages=1, state_rows=1), config.max_model_len
    groups = cache_groups(stages[0].layout, length, capacity.stage_starts)
    parts = [(stage.layout, within(groups, stage.layout.layers)) for stage in stages]
    drafts = [draft_state(stage.draft.layout, one, length) for stage in stages if stage.draft]
    return [step.abstract_state(layout, one, own, length) for layout, own in parts] + drafts


def _affordable_rows(
    config: EngineConfig, stages: list[StageBytes], capacity: Capacity, memory: Memory
) -> int:
    """Return how many rows of recurrent state fit in its part of every stage's free memory."""
    layout, counts = stages[0].layout, []
    usable = min(allowed_bytes(config, layout, memory), memory.free)
    budgets, row_bytes, _ = _fixed_budgets(config, stages, capacity)
    for stage, budget, row in zip(stages, budgets, row_bytes, strict=True):
        if size := bytes_per_device(abstract_memories(stage.layout, 1)):
            room = usable - sum(budget)
            fraction = state_fraction(size, row / capacity.page_size)
            part = min(fraction * room, room - row * capacity.rows_for(config.max_model_len))
            if not layout.gpu:
                part = min(part, CPU_CACHE_BYTES / config.options.devices_per_replica)
            counts.append(max(0, int(part // size)))
    return _round_down(min(counts), bits=5)


def _fixed_budgets(
    config: EngineConfig, stages: list[StageBytes], capacity: Capacity
) -> tuple[list[MemoryBudget], list[int], int]:
    """Return each stage's budget with no pages and its bytes for a row, and the tail's pages."""
    options, length, layout = config.options, config.max_model_len, stages[0].layout
    devices = options.devices_per_replica
    groups = cache_groups(layout, length, capacity.stage_starts)
    page_bytes = bytes_per_device(abstract_cache(layout, 1, capacity.page_size))
    budgets, row_bytes, tail_pages = [], [], 0
    for part, weights, packed, in_tail, adapters, staging, draft in stages:
        own = within(groups, part.layers)
        tail_pages = max(tail_pages, pages_to_hold(in_tail, count_arrays(own), page_bytes))
        tapped = 2 * len(capacity.taps) * capacity.max_num_batched_tokens * part.model.hidden_size
        tapped *= part.dtype.itemsize  # they outlive their layers
        packing = int(PACKING_ROOM * max(in_tail, default=0))
        budgets.append(
            MemoryBudget(
                weights=weights,
                packed_weights=packed - sum(in_tail),
                adapters=adapters,
                kv_cache=0,
                state=_state_bytes(
                    part, step.abstract_state(part, capacity, own, length), capacity
                ),
                working=max(activation_bytes(part, capacity, length) + tapped, packing) + staging,
                driver=DRIVER_BYTES if layout.gpu else CPU_PROCESS_BYTES // devices,
                nccl=nccl.scratch_bytes(part),
                recurrent_state=bytes_per_device(abstract_memories(part, capacity.state_rows)),
            )
        )
        # What users call a page is a row of them: one for each group.
        row_bytes.append(page_bytes * count_arrays(own) * len(capacity.windows))
        if draft is not None:
            draft = draft if packed and is_head(draft.layout) else draft._replace(packed=0)
            budgets[-1], draft_page_bytes = _with_draft(budgets[-1], draft, capacity, length)
            # Any page may be of the first group.
            row_bytes[-1] += draft_page_bytes * len(capacity.windows)
    return budgets, row_bytes, tail_pages


def _add_pages(
    config: EngineConfig, stages: list[StageBytes], capacity: Capacity, memory: Memory
) -> Fit | str:
    """Give the KV cache the memory that all else leaves."""
    options, length, layout = config.options, config.max_model_len, stages[0].layout
    budgets, row_bytes, tail_pages = _fixed_budgets(config, stages, capacity)
    allowed = allowed_bytes(config, layout, memory)
    usable = min(allowed, memory.free)
    each = list(zip(budgets, row_bytes, strict=True))
    fitting, fullest = min(((usable - sum(own)) // row, own) for own, row in each)
    if not layout.gpu:
        cure = "Free some memory"
    elif memory.free < allowed and memory.free < memory.total - DRIVER_BYTES:
        cure = "Close other models on this GPU, or give them a lower --gpu-memory-utilization"
    else:
        cure = "Raise --tensor-parallel-size or --gpu-memory-utilization"
    if fitting < 1:
        return _explain_no_room(layout, fullest, usable, cure)

    needed = capacity.rows_for(length)
    rows = options.num_gpu_blocks_override
    if layout.model.is_encoder:  # one for each text, and the spare one that admission asks for
        rows = 2 * capacity.max_num_seqs
    elif rows is not None:
        if rows > fitting:
            return f"--num-gpu-blocks-override is {rows}, but only {fitting} pages fit. Lower it."
        cure = "Raise --num-gpu-blocks-override"
    else:
        wanted = fitting if layout.gpu else CPU_CACHE_BYTES // (sum(row_bytes) * layout.mesh.size)
        if not layout.gpu or memory.free < allowed:  # only the total is the same every time
            wanted = _round_down(wanted)
        # Local layers take a prompt in whole steps only if they have room for one.
        ample = needed + capacity.max_num_batched_tokens // capacity.page_size
        rows = min(fitting, max(min(ample, -(-length // capacity.page_size)), wanted))
    if rows < needed:
        return (
            f"The KV cache holds {rows * capacity.page_size} tokens, too few for one request of "
            f"{length}. {cure}, or lower --max-model-len."
        )
    packs = any(stage.packed for stage in stages)
    return Fit(
        structs.replace(
            capacity,
            num_pages=rows * len(capacity.windows),
            packed_weights=packs,
            packed_tokens=MAX_TOKENS * packs,
            tail_pages=tail_pages,
            quick_tokens=quick_tokens(layout, fullest.weights),
        ),
        [own._replace(kv_cache=rows * row) for own, row in each],
    )


def _state_bytes(layout: Layout, state: step.State, capacity: Capacity) -> int:
    others = buffer_bytes(layout, state, capacity) + (SPACER_BYTES if layout.gpu else 0)
    return bytes_per_device(state._replace(memories=None)) + others


def _with_draft(
    budget: MemoryBudget, draft: StageBytes, main: Capacity, length: int
) -> tuple[MemoryBudget, int]:
    """Return the budget with a draft model or head in it, and the bytes of one of its pages."""
    layout, capacity = draft.layout, draft_capacity(main)
    page_bytes = bytes_per_device(abstract_cache(layout, 1, main.page_size))
    # A head's inputs, side by side and through their norms.
    taps = main.max_num_batched_tokens * 4 * len(main.taps) * layout.model.hidden_size * 4
    return budget._replace(
        weights=budget.weights + draft.weights,
        packed_weights=budget.packed_weights + draft.packed,
        state=budget.state + _state_bytes(layout, draft_state(layout, main, length), main),
        working=max(budget.working, activation_bytes(layout, capacity, length) + taps),
    ), page_bytes * len(layout.model.paged_layers)


def attempt_longest(config: EngineConfig, stages: list[StageBytes], memory: Memory) -> Fit | str:
    """Run `attempt_fit` at the model's length or, failing that, at the longest that fits."""

    def attempt(length: int) -> Fit | str:
        outcome = attempt_fit(replace(config, max_model_len=length), stages, memory)
        if isinstance(outcome, str):
            return outcome
        return outcome._replace(capacity=structs.replace(outcome.capacity, max_model_len=length))

    page = config.options.block_size
    lengths = range(page, config.max_model_len, page)
    if isinstance(whole := attempt(config.max_model_len), Fit):
        return whole
    fitting = bisect_left(lengths, True, key=lambda length: isinstance(attempt(length), str))
    return attempt(lengths[fitting - 1]) if fitting else whole


def _explain_no_room(layout: Layout, budget: MemoryBudget, usable: int, cure: str) -> str:
    room = max(0, usable - budget.driver - budget.nccl)
    adapters = f", {budget.adapters / GIB:.1f} GiB for adapters" if layout.lora else ""
    if budget.recurrent_state:
        adapters += f", {budget.recurrent_state / GIB:.1f} GiB for recurrent state"
    kind = layout.model.quantization.name if layout.model.quantization else layout.dtype
    if budget.packed_weights and sum(budget) - budget.packed_weights < usable:
        cure = f"--packed-weights on takes {budget.packed_weights / GIB:.1f} GiB more: drop it"
    elif budget.weights < room:
        lora_flags = ", or --max-loras or --max-lora-rank" if layout.lora else ""
        cure = (
            f"The weights alone fit: lower --max-num-seqs or --max-num-batched-tokens{lora_flags}"
        )
    else:
        cure += ", or use a smaller model"
    return (
        f"The model does not fit: a device needs {budget.weights / GIB:.1f} GiB for weights in "
        f"{kind}{adapters} and {(budget.state + budget.working) / GIB:.1f} GiB to work in, "
        f"and has {room / GIB:.1f} GiB. {cure}."
    )


def _round_down(count: int, bits: int = 7) -> int:
    """Round to a few bits, so that a few more free megabytes do not miss the executable cache."""
    shift = max(0, count.bit_length() - bits)
    return count >> shift << shift
