"""An LLM inference server compiled by JAX/XLA."""

import importlib
from typing import Any

# Type checkers and editors find these in __init__.pyi.
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "Delta",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "GenerationError",
    "JaxllmError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]

# Searched in this order, the lightest first, when a name is used: `import jaxllm` costs nothing.
_MODULES = (
    "types.errors",
    "types.prompts",
    "types.lora",
    "types.outputs",
    "types.pooling",
    "types.sampling",
    "engine.arg_utils",
    "llm",
    "async_llm",
)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _installed_version()
    if name in __all__:
        for path in _MODULES:
            module = importlib.import_module(f"{__name__}.{path}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _installed_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(__name__)
    except PackageNotFoundError:  # a checkout that was not installed
        return "0+unknown"
