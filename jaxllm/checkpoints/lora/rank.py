"""The rank that an adapter needs, from its config alone, so that it is known before a start."""

from pathlib import Path

from jaxllm.checkpoints.lora.peft_config import MERGE_IT, PeftConfig
from jaxllm.config.declaring import option_fields
from jaxllm.config.options import EngineOptions
from jaxllm.hub.adapter_files import ADAPTER_CONFIG, stamp
from jaxllm.types.errors import ConfigError


def needed_rank(folder: Path, max_rank: int | None) -> int:
    """Return the rank to start with. Refuses a config that is unusable or over `max_rank`."""
    stamp(folder)
    ranks = PeftConfig(folder / ADAPTER_CONFIG).declared_ranks
    lowest, highest = min(ranks), max(ranks)
    spans = {each.name: each.span for each in option_fields(EngineOptions)}
    limit = spans["max_lora_rank"][-1]
    if lowest > limit:
        raise ConfigError(
            f"The adapter in {folder} has rank {highest}, and the limit is {limit}. {MERGE_IT}"
        )
    needed = min(max(highest, 1), limit)
    if max_rank is not None and lowest > max_rank:
        raise ConfigError(
            f"The adapter in {folder} has rank {highest}, but --max-lora-rank is {max_rank}. "
            f"Start with --max-lora-rank {needed}."
        )
    return needed
