"""The output classes, under vLLM's import path."""

from jaxllm.types.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
