"""Shares out a device's memory: weights and working memory first, the KV cache in what is left."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from msgspec import structs

from jaxllm.config.engine import EngineConfig
from jaxllm.config.options import FIT_MEMORY
from jaxllm.config.precision import with_precision
from jaxllm.layers.adapters import abstract_bank, staging_bytes
from jaxllm.layers.kv_cache import (
    abstract_cache,
    count_arrays,
    group_layers,
    one_group,
    stage_layers,
    within,
)
from jaxllm.layers.packed import abstract_packed
from jaxllm.layers.sharding import Layout, bytes_per_device
from jaxllm.models.llama import Llama
from jaxllm.progress import log
from jaxllm.runtime import step
from jaxllm.runtime.absent import abstract_layout
from jaxllm.runtime.allocator import Memory
from jaxllm.runtime.balance import balance, stage_layouts
from jaxllm.runtime.drafter import draft_capacity, draft_layout
from jaxllm.runtime.limits import batch_limits
from jaxllm.runtime.nearest import Changes, nearest_flags
from jaxllm.runtime.working import working_bytes
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity
from pallas_kernels.packed import MAX_TOKENS

GIB = 2**30
# Estimates of what is not allocated through JAX.
DRIVER_BYTES = GIB  # the CUDA context, compiled code, graphs and cuBLAS
NCCL_BYTES = GIB  # its buffers and kernels, on each of several GPUs
CPU_PROCESS_BYTES = GIB // 2  # the compiler, and the weights on their way in
# A CPU shares its memory with everything else, so its cache is larger only if one request needs it.
CPU_CACHE_BYTES = GIB
# These GPUs read so many bytes in about 3 ms, and the host takes about 1 ms for a step.
FAST_GPUS, QUICK_WEIGHT_BYTES = (90, 100, 103), 8 * GIB
MAX_PACKED_SHARE = 0.25  # of the KV cache, for `--packed-weights auto`


class Shares(NamedTuple):
    """The bytes on each device."""

    weights: int
    packed_weights: int
    adapters: int
    kv_cache: int
    state: int  # the rest of `step.State`
    working: int  # a program's temporaries, and an adapter on its way to a slot
    driver: int
    nccl: int


class Fit(NamedTuple):
    capacity: Capacity
    shares: list[Shares]  # for each stage


class DoesNotFitError(ConfigError):
    """Each suggestion is flags to add, with which the deployment does fit."""

    def __init__(self, reason: str, suggestions: list[str]) -> None:
        self.reason, self.suggestions = reason, suggestions
        heading = "It fits with" + (" any one of these:" if len(suggestions) > 1 else ":")
        super().__init__(
            "\n    ".join([f"{reason} {heading}", *suggestions]) if suggestions else reason
        )


class _Stage(NamedTuple):
    """With the bytes that its model takes on each device."""

    layout: Layout
    weights: int
    packed: int  # if it is given a packed copy
    adapters: int
    staging: int
    draft: "_Stage | None" = None  # a draft model on the same devices


def fit(config: EngineConfig, layout: Layout, model: Llama, memory: Memory) -> Capacity:
    """As `share_out`, and tell the log."""
    if layout.gpu and memory.free < (allowed := _allowed(config, layout, memory)):
        log.warning(
            "--gpu-memory-utilization allows %.1f GiB, but only %.1f GiB are free to use.",
            *(allowed / GIB, memory.free / GIB),
        )
    capacity, stages = share_out(config, layout, model, memory)
    if (tiles := capacity.tiles) and tiles.whole:
        ample = capacity.max_num_seqs - 1 + tiles.tokens
        if capacity.max_num_batched_tokens < ample:
            log.warning(
                "Under load, an image and the requests behind it will wait for others to end. To "
                "avoid that, raise --max-num-batched-tokens to %d or lower --max-num-seqs.",
                ample,
            )
    if capacity.max_model_len:
        log.info(
            "max_model_len is %d, of the model's %d.", capacity.max_model_len, config.max_model_len
        )
    layers = stage_layers(capacity.stage_starts, layout.model.num_layers)
    for own, shares in zip(layers, stages, strict=True):
        log.info(
            "Each device%s holds %.2f GiB of weights%s and %.2f GiB of KV cache (%d tokens), and "
            "keeps %.2f GiB to work in.",
            f" with layers {own[0]} to {own[-1]}" if len(stages) > 1 else "",
            shares.weights / GIB,
            f", {shares.adapters / GIB:.2f} GiB of adapter slots" if layout.lora else "",
            *(shares.kv_cache / GIB, capacity.num_tokens),
            (shares.state + shares.working) / GIB,
        )
    if packed := max(shares.packed_weights for shares in stages):
        log.info(
            "Steps of up to %d tokens read a packed copy of the weights. It takes %.2f GiB on each "
            "device, which --packed-weights off gives to the KV cache.",
            *(MAX_TOKENS, packed / GIB),
        )
    return capacity


def share_out(config: EngineConfig, layout: Layout, model: Llama, memory: Memory) -> Fit:
    """What this deployment holds, or a DoesNotFitError with the nearest flags that do fit."""
    attempt = _attempt_longest if config.options.max_model_len == FIT_MEMORY else _attempt
    build, mine = cache(Llama), abstract_layout(config, layout.gpu)

    @cache
    def stages_of(other: Layout, count: int) -> list[_Stage]:
        def built(part: Layout) -> Llama:
            part = replace(part, lora=None)  # which is no part of a model
            return model if part == replace(mine, lora=None) else build(part)

        parts = stage_layouts([other] * count, balance(built(other), count))
        stages = [_measure(built(part), part) for part in parts]
        if config.draft is not None:
            small = draft_layout(config.draft.model, other)
            stages[0] = stages[0]._replace(draft=_measure(build(small), small))
        return stages

    stages = stages_of(mine, config.options.pipeline_parallel_size)
    if isinstance(outcome := attempt(config, stages, memory), Fit):
        return outcome

    def fits(changes: Changes) -> bool:
        length = changes.get("max_model_len", config.max_model_len)
        changed = replace(config, options=replace(config.options, **changes), max_model_len=length)
        try:
            if changes.keys() & {"dtype", "quantization", "kv_cache_dtype"}:
                changed = replace(changed, model=with_precision(config.model, changed.options))
            other = abstract_layout(changed, layout.gpu)
            stages = stages_of(other, changed.options.pipeline_parallel_size)
            return isinstance(_attempt(changed, stages, memory), Fit)
        except ConfigError:  # these flags contradict each other
            return False

    limits = batch_limits(config, [stage.layout for stage in stages], memory)
    raise DoesNotFitError(outcome, nearest_flags(config, layout, limits, fits))


def _measure(model: Llama, layout: Layout) -> _Stage:
    bank = bytes_per_device(abstract_bank(model, layout))
    weights, packed = map(bytes_per_device, (model, abstract_packed(model, layout)))
    return _Stage(layout, weights, packed, bank, staging_bytes(model, layout))


def _allowed(config: EngineConfig, layout: Layout, memory: Memory) -> int:
    """A GPU is ours, as in vLLM. A CPU's memory is mostly other programs'."""
    return int(
        config.options.gpu_memory_utilization * (memory.total if layout.gpu else memory.free)
    )


def _attempt(config: EngineConfig, stages: list[_Stage], memory: Memory) -> Fit | str:
    """The shares, or why there are none."""
    mode, layout = config.options.packed_weights, stages[0].layout
    can_pack = any(stage.packed for stage in stages)
    if mode == "on" and not can_pack:
        raise ConfigError(
            f"--packed-weights on needs bfloat16, and this runs in {layout.dtype}. Add --dtype "
            "bfloat16, or leave it out."
        )
    outcome = _divide(config, stages, memory, packs=mode == "on")
    may_pack = mode == "auto" and can_pack and layout.gpu and not layout.batch_invariant
    if may_pack and isinstance(outcome, Fit):
        each = zip(stages, outcome.shares, strict=True)
        is_cheap = all(stage.packed < MAX_PACKED_SHARE * own.kv_cache for stage, own in each)
        if is_cheap and isinstance(packed := _divide(config, stages, memory, packs=True), Fit):
            return packed
    return outcome


def _divide(
    config: EngineConfig, stages: list[_Stage], memory: Memory, *, packs: bool
) -> Fit | str:
    """Every stage has as many pages as the fullest can hold."""
    options, length, layout = config.options, config.max_model_len, stages[0].layout
    capacity = batch_limits(config, [stage.layout for stage in stages], memory)
    devices = options.devices_per_replica
    groups = group_layers(layout.model, length, capacity.stage_starts)
    page_bytes = bytes_per_device(abstract_cache(layout, 1, options.block_size))
    shares, row_bytes = [], []
    for part, weights, packed, adapters, staging, draft in stages:
        own = within(groups, part.layers)
        shares.append(
            Shares(
                weights=weights,
                packed_weights=packed * packs,
                adapters=adapters,
                kv_cache=0,
                state=bytes_per_device(step.abstract_state(part, capacity, own, length)),
                working=working_bytes(part, capacity) + staging,
                driver=DRIVER_BYTES if layout.gpu else CPU_PROCESS_BYTES // devices,
                nccl=NCCL_BYTES if layout.gpu and devices > 1 else 0,
            )
        )
        # What users call a page is a row of them: one for each group.
        row_bytes.append(page_bytes * count_arrays(own) * len(groups))
        if draft is not None:
            shares[-1], draft_page_bytes = _with_draft(shares[-1], draft, capacity, length)
            row_bytes[-1] += draft_page_bytes * len(groups)  # any page may be of the first group
    allowed = _allowed(config, layout, memory)
    budget = min(allowed, memory.free)
    each = list(zip(shares, row_bytes, strict=True))
    fitting, fullest = min(((budget - sum(own)) // row, own) for own, row in each)
    if not layout.gpu:
        cure = "Free some memory"
    elif memory.free < allowed and memory.free < memory.total - DRIVER_BYTES:
        cure = "Close other models on this GPU, or give them a lower --gpu-memory-utilization"
    else:
        cure = "Raise --tensor-parallel-size or --gpu-memory-utilization"
    if fitting < 1:
        return _explain_no_room(layout, fullest, budget, cure)

    needed = capacity.rows_for(length)
    if (rows := options.num_gpu_blocks_override) is not None:
        if rows > fitting:
            return f"--num-gpu-blocks-override is {rows}, but only {fitting} pages fit. Lower it."
        cure = "Raise --num-gpu-blocks-override"
    else:
        wanted = fitting if layout.gpu else CPU_CACHE_BYTES // (sum(row_bytes) * layout.mesh.size)
        # Local layers take a prompt in whole steps only if they have room for one.
        ample = needed + capacity.max_num_batched_tokens // options.block_size
        rows = min(fitting, max(min(ample, -(-length // options.block_size)), _round_down(wanted)))
    if rows < needed:
        return (
            f"The KV cache holds {rows * options.block_size} tokens, too few for one request of "
            f"{length}. {cure}, or lower --max-model-len."
        )
    is_fast = layout.gpu is not None and layout.gpu.compute_capability in FAST_GPUS
    quick = MAX_TOKENS if is_fast and fullest.weights < QUICK_WEIGHT_BYTES else 0
    return Fit(
        structs.replace(
            capacity, num_pages=rows * len(groups), packed_weights=packs, quick_tokens=quick
        ),
        [own._replace(kv_cache=rows * row) for own, row in each],
    )


def _with_draft(shares: Shares, draft: _Stage, main: Capacity, length: int) -> tuple[Shares, int]:
    """Also returns the bytes of one page of its cache."""
    layout, capacity = draft.layout, draft_capacity(main)
    state = step.abstract_state(layout, capacity, one_group(layout.model), length)
    page_bytes = bytes_per_device(abstract_cache(layout, 1, main.page_size))
    return shares._replace(
        weights=shares.weights + draft.weights,
        state=shares.state + bytes_per_device(state),
        working=max(shares.working, working_bytes(layout, capacity)),
    ), page_bytes * layout.model.num_layers


def _attempt_longest(config: EngineConfig, stages: list[_Stage], memory: Memory) -> Fit | str:
    """The same for the model's length or, failing that, for the most whole pages that fit."""

    def attempt(length: int) -> Fit | str:
        outcome = _attempt(replace(config, max_model_len=length), stages, memory)
        if isinstance(outcome, str):
            return outcome
        return outcome._replace(capacity=structs.replace(outcome.capacity, max_model_len=length))

    page = config.options.block_size
    lengths = range(page, config.max_model_len, page)
    if isinstance(whole := attempt(config.max_model_len), Fit):
        return whole
    fitting = bisect_left(lengths, True, key=lambda length: isinstance(attempt(length), str))
    return attempt(lengths[fitting - 1]) if fitting else whole


def _explain_no_room(layout: Layout, shares: Shares, budget: int, cure: str) -> str:
    room = max(0, budget - shares.driver - shares.nccl)
    adapters = f", {shares.adapters / GIB:.1f} GiB for adapters" if layout.lora else ""
    kind = "FP8" if layout.model.quantization else layout.dtype
    if shares.packed_weights:
        cure = f"--packed-weights on takes {shares.packed_weights / GIB:.1f} GiB more: drop it"
    elif shares.weights < room:
        lora_flags = ", or --max-loras or --max-lora-rank" if layout.lora else ""
        cure = (
            f"The weights alone fit: lower --max-num-seqs or --max-num-batched-tokens{lora_flags}"
        )
    else:
        cure += ", or use a smaller model"
    return (
        f"The model does not fit: a device needs {shares.weights / GIB:.1f} GiB for weights in "
        f"{kind}{adapters} and {(shares.state + shares.working) / GIB:.1f} GiB to work in, "
        f"and has {room / GIB:.1f} GiB. {cure}."
    )


def _round_down(pages: int) -> int:
    """To seven bits, so that a few more free megabytes do not miss the executable cache."""
    shift = max(0, pages.bit_length() - 7)
    return pages >> shift << shift
