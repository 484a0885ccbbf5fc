"""A tokenizer's settings, which tokenizer_config.json and the config.json beside it share."""

from pathlib import Path

from jaxllm.config.settings import Settings

TOKENIZER_CONFIG = "tokenizer_config.json"
FIX_MISTRAL_REGEX = "fix_mistral_regex"

_MISTRAL_TYPES = ("mistral", "ministral", "mistral3", "pixtral", "voxtral")


def needs_mistral_regex_fix(folder: Path) -> bool:
    """Whether the tokenizer may be one of Mistral's that transformers 4 converted.

    That conversion wrote Llama 3's split pattern in the place of Mistral's.
    """
    default = is_mistral_of_transformers_4(Settings.read_optional(folder / "config.json"))
    return Settings.read_optional(folder / TOKENIZER_CONFIG).flag(FIX_MISTRAL_REGEX, default)


def is_mistral_of_transformers_4(config: Settings) -> bool:
    major_version = str(config.get("transformers_version", "4")).partition(".")[0]
    return config.get("model_type") in _MISTRAL_TYPES and major_version == "4"
