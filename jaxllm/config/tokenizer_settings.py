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
    default = _is_mistral_of_transformers_4(Settings.read_optional(folder / "config.json"))
    return Settings.read_optional(folder / TOKENIZER_CONFIG).flag(FIX_MISTRAL_REGEX, default)


def settings_for_copy(folder: Path, config: Settings) -> Settings | None:
    """Return a tokenizer_config.json that keeps the tokenizer the same beside another config.json.

    Returns None if the one in `folder` already does.
    """
    needs_fix = needs_mistral_regex_fix(folder)
    if needs_fix == _is_mistral_of_transformers_4(config):
        return None
    return Settings.read_optional(folder / TOKENIZER_CONFIG).updated({FIX_MISTRAL_REGEX: needs_fix})


def _is_mistral_of_transformers_4(config: Settings) -> bool:
    major_version = str(config.get("transformers_version", "4")).partition(".")[0]
    return config.get("model_type") in _MISTRAL_TYPES and major_version == "4"
