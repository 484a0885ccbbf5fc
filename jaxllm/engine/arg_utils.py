"""An engine's options as an object, under vLLM's import path."""

import os
from typing import Any

from jaxllm.config.options import EngineOptions


class EngineArgs(EngineOptions):
    """The arguments of `LLM`, as a dataclass. Changes to it are checked when an engine starts."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        vars(self).update(vars(EngineOptions.from_arguments(model=model, **options)))

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value


class AsyncEngineArgs(EngineArgs):
    """The same, by the name that vLLM's `AsyncLLM` takes."""
