"""The sizes of an engine's LoRA pool."""

from dataclasses import dataclass

from jaxllm.config.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The LoRA settings that compiled programs depend on."""

    slots: int
    max_rank: int
    fully_sharded: bool
    target_modules: tuple[str, ...] | None = None  # the only modules that slots have room for


def lora_config(options: EngineOptions) -> LoraConfig | None:
    if not options.enable_lora:
        return None
    return LoraConfig(
        slots=options.max_loras,
        max_rank=options.max_lora_rank,
        fully_sharded=options.fully_sharded_loras and options.tensor_parallel_size > 1,
        target_modules=tuple(sorted(options.lora_target_modules or ())) or None,
    )
