"""Refuses checkpoints that have a generator's architecture but were made for something else."""

import re

from jaxllm.config.settings import Settings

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
