"""`Logprob`, under vLLM's import path."""

from jaxllm.types.outputs import Logprob

__all__ = ["Logprob"]
