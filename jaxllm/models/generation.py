"""Sampling defaults, from a generation_config.json and the options that change it."""

import os
from pathlib import Path
from typing import Any

from jaxllm.config.files import GENERATION_CONFIG
from jaxllm.config.options import EngineOptions
from jaxllm.config.settings import Settings
from jaxllm.progress import log
from jaxllm.types.checks import int_if_whole
from jaxllm.types.errors import ConfigError
from jaxllm.types.sampling import SamplingParams

# The keys that vLLM applies, and the fields that they set.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# The keys that other programs apply but vLLM does not, and the values at which they do nothing.
_UNAPPLIED_KEYS: dict[str, Any] = {
    "do_sample": True,
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "top_h")),
    **dict.fromkeys(("stop_strings", "sequence_bias", "exponential_decay_length_penalty")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
}


def read_generation_config(options: EngineOptions, model_folder: Path) -> Settings | None:
    if options.generation_config in ("auto", "vllm"):
        file = model_folder / GENERATION_CONFIG
        return Settings.read(file) if file.exists() else None
    file = Path(os.path.expanduser(options.generation_config), GENERATION_CONFIG)
    if not os.path.isfile(file):
        raise ConfigError(
            f"--generation-config must be auto, vllm or a folder that holds {GENERATION_CONFIG}, "
            f"not {options.generation_config!r}."
        )
    return Settings.read(file)


def sampling_defaults(options: EngineOptions, generation: Settings | None) -> dict[str, Any]:
    """Return generation_config.json's sampling defaults, as fields of SamplingParams."""
    overrides = options.override_generation_config or {}
    for key in sorted(overrides.keys() - _SAMPLING_KEYS):
        log.warning(
            "%r in override_generation_config has no effect. The keys are: %s.",
            *(key, ", ".join(_SAMPLING_KEYS)),
        )
    overridden = _checked(overrides, "--override-generation-config", "")
    if generation is None or options.generation_config == "vllm":
        return overridden
    if unapplied := [
        key for key, idle in _UNAPPLIED_KEYS.items() if generation.get(key) not in (None, [], idle)
    ]:
        log.warning(
            "As in vLLM, these keys of %s have no effect: %s. A request's own settings decide.",
            *(generation.file, ", ".join(unapplied)),
        )
    cure = " Correct the file, or pass --generation-config vllm to ignore its defaults."
    return _checked(generation.values | overrides, str(generation.file), cure)


def _checked(values: dict[str, Any], source: str, cure: str) -> dict[str, Any]:
    defaults = {
        name: int_if_whole(values[key]) if name in ("top_k", "max_tokens") else values[key]
        for key, name in _SAMPLING_KEYS.items()
        if values.get(key) is not None
    }
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ConfigError(f"{source} sets an invalid sampling default: {error}{cure}") from None
    return defaults
