"""The sampling parameters, under vLLM's import path."""

from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
