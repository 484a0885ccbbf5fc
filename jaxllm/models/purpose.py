"""Refuses checkpoints that have a generator's architecture but were made for something else."""

import json
import re
from pathlib import Path

from jaxllm.config.files import SENTENCE_TRANSFORMERS_MODULES
from jaxllm.config.settings import Settings
from jaxllm.config.text import read_text
from jaxllm.types.errors import ConfigError

EAGLE_WAY_OUT = (
    "It only drafts tokens from another model's hidden states. Pass the model that it was "
    "trained for, and name an EAGLE-3 head in --speculative-config. Earlier EAGLEs are not run."
)

_EAGLE_KEYS = ("draft_vocab_size", "eagle_config")
_EAGLE_NAME = re.compile(r"^p?eagle3?([a-z]|$)|eagle3?$", re.IGNORECASE)


def refuse_eagle_draft(config: Settings) -> None:
    types = (str(config.get(key)) for key in ("model_type", "speculators_model_type"))
    signs = [key for key in _EAGLE_KEYS if config.get(key) is not None]
    signs += filter(_EAGLE_NAME.search, (*config.names("architectures"), *types))
    if signs:
        raise config.unsupported(f"an EAGLE draft ({signs[0]})", EAGLE_WAY_OUT)


def refuse_embedding_model(folder: Path, model: str) -> None:
    file = folder / SENTENCE_TRANSFORMERS_MODULES
    if not file.exists():
        return
    text = read_text(file)
    try:
        pools = any(step["type"].endswith("Pooling") for step in json.loads(text))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(
            f"{file} is not a JSON list of modules, each with a type. Correct it, or download it "
            "again."
        ) from None
    if pools:
        raise ConfigError(
            f"{model!r} is an embedding model: its {file.name} has a pooling step. jaxllm only "
            "generates text. Pass a model that was trained to generate."
        )
