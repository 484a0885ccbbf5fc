"""Finds the smallest changes to the flags that let a deployment start, by trying them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import MAX_DEVICES
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import Capacity

MAX_UTILIZATION_PERCENT = 95
MAX_STAGES = 16
USEFUL_LENGTH = 4096  # other flags are changed rather than going below this context

type Changes = dict[str, Any]  # to engine options
type Ladders = Mapping[str, Sequence[Any]]  # for each option, values that help more and more


def suggest_flags(
    config: EngineConfig, layout: Layout, limits: Capacity, fits: Callable[[Changes], bool]
) -> list[str]:
    """Return alternative sets of flags, each of which `fits` has accepted."""
    lengths = _lengths(config)
    shorter = _least({"max_model_len": lengths}, fits)
    useful = {"max_model_len": [length for length in lengths if length >= USEFUL_LENGTH]}

    def one_by_one(remedies: list[Ladders]) -> list[Changes]:
        if shorter.get("max_model_len", 0) < USEFUL_LENGTH:
            remedies = [*remedies, *({**remedy, **useful} for remedy in remedies)]
        return [_least(remedy, fits) for remedy in remedies]

    def together(remedies: list[Ladders]) -> list[Changes]:
        everything = {name: ladder for remedy in remedies for name, ladder in remedy.items()}
        return [_least(everything | useful, fits)]

    # These cost images or accuracy, so they are named last and never hide a way that does not.
    remedies, costly = _remedies(config, layout, limits), _costly_remedies(config)
    found = [shorter, *one_by_one(remedies)]
    found = (found if any(found) else together(remedies)) + one_by_one(costly)
    found = found if any(found) else together(costly + remedies)
    return list(dict.fromkeys(_as_flags(changes) for changes in found if changes))


def _least(ladders: Ladders, fits: Callable[[Changes], bool]) -> Changes:
    """Start at the far end of every ladder, and come back along each as far as still fits."""
    changes = {name: ladder[-1] for name, ladder in ladders.items() if ladder}
    if not changes or not fits(changes):
        return {}
    for name in list(changes):
        others = {other: value for other, value in changes.items() if other != name}
        if others and fits(others):
            changes = others
        else:
            changes[name] = _first_that_fits(name, ladders[name], others, fits)
    return changes


def _first_that_fits(
    name: str, ladder: Sequence[Any], others: Changes, fits: Callable[[Changes], bool]
) -> Any:
    """Return the first value of the ladder that fits. The last is known to."""
    last = len(ladder) - 1
    return ladder[bisect_left(ladder, True, hi=last, key=lambda at: fits(others | {name: at}))]


def _lengths(config: EngineConfig) -> list[int]:
    length, page = config.max_model_len, config.options.block_size
    return sorted({*range(256, length, 256), *range(page, min(256, length), page)}, reverse=True)


def _remedies(config: EngineConfig, layout: Layout, limits: Capacity) -> list[Ladders]:
    options, devices = config.options, layout.mesh.size
    remedies: list[Ladders] = []
    if (pages := options.num_gpu_blocks_override) is not None:
        needed = limits.rows_for(config.max_model_len)
        counts = [needed] if pages < needed else range(pages - 1, needed - 1, -1)
        remedies.append({"num_gpu_blocks_override": counts})
    if options.packed_weights == "on":
        remedies.append({"packed_weights": ["off"]})
    if layout.gpu and layout.ranks == 1:  # simulated devices share one memory
        remedies.append({"tensor_parallel_size": range(devices + 1, MAX_DEVICES + 1)})
    if layout.gpu and (stages := options.pipeline_parallel_size) > 1:
        most = min(MAX_STAGES, config.model.num_layers)
        remedies.append({"pipeline_parallel_size": range(stages + 1, most + 1)})
    if layout.dtype.itemsize > 2:
        remedies.append({"dtype": ["bfloat16"]})
    if lora := layout.lora:
        if devices > 1 and layout.ranks == 1 and not lora.fully_sharded:
            remedies.append({"fully_sharded_loras": [True]})
        # Not a lower rank, which the adapters decide.
        remedies.append({"max_loras": range(lora.slots - 1, 0, -1)})
    fractions = [percent / 100 for percent in range(1, MAX_UTILIZATION_PERCENT + 1)]
    sequences, tokens = limits.of_one_rank.max_num_seqs, limits.of_one_rank.max_num_batched_tokens
    return [
        *remedies,
        {"gpu_memory_utilization": [s for s in fractions if s > options.gpu_memory_utilization]},
        {
            "max_num_batched_tokens": _powers_of_two(below=tokens, least=256),
            "max_num_seqs": _powers_of_two(below=sequences, least=16),
        },
    ]


def _costly_remedies(config: EngineConfig) -> list[Ladders]:
    in_use = {"kv_cache_dtype": config.model.fp8_cache, "quantization": config.model.quantization}
    text_only: list[Ladders] = [{"language_model_only": [True]}] * bool(config.model.vision)
    return [*text_only, *({name: ["fp8"]} for name, used in in_use.items() if not used)]


def _powers_of_two(below: int, least: int) -> list[int]:
    return [2**n for n in reversed(range(below.bit_length())) if least <= 2**n < below]


def _as_flags(changes: Changes) -> str:
    return " ".join(
        f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
        for name, value in changes.items()
    )
