"""Everything that is known about an engine before it touches a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.config.images import ImageConfig
from jaxllm.config.lora import LoraConfig, lora_config
from jaxllm.config.model import ModelConfig
from jaxllm.config.options import EngineOptions
from jaxllm.config.pooling import PoolingConfig
from jaxllm.types.routed_experts import RoutesFormat


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    options: EngineOptions
    model: ModelConfig
    folder: Path  # holds config.json; a hub model's weights may not be downloaded yet
    max_model_len: int  # with FIT_MEMORY, a running engine may have shortened it
    eos_token_ids: tuple[int, ...]  # from the config files; the tokenizer may add its own
    sampling_defaults: dict[str, Any]  # SamplingParams fields set by generation_config.json
    images: ImageConfig | None  # None exactly when `model.vision` is
    pooling: PoolingConfig | None = None  # None exactly when `model.pooler` is
    # Which replica this engine is. If its process sees no other's devices, `options` have just one.
    replica: int = 0
    draft: "EngineConfig | None" = None  # for speculation. Only its model and its files count.

    @property
    def lora(self) -> LoraConfig | None:
        return lora_config(self.options)

    @property
    def routes(self) -> RoutesFormat | None:
        """The form in which answers have the experts that their tokens took, if they do."""
        if not (self.options.enable_return_routed_experts and (moe := self.model.moe)):
            return None
        return RoutesFormat(self.model.num_layers, moe.experts_per_token, moe.num_experts)

    def capped(self, max_tokens: int | None) -> int | None:
        """Return `max_tokens`, lowered to the operator's cap if there is one.

        As in vLLM, the model's own max_new_tokens is no cap, but the operator's is.
        """
        cap, options = self.sampling_defaults.get("max_tokens"), self.options
        overridden = (options.override_generation_config or {}).get("max_new_tokens") is not None
        if cap is None or not (overridden or options.generation_config not in ("auto", "vllm")):
            return max_tokens
        return cap if max_tokens is None else min(max_tokens, cap)
