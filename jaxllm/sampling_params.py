"""The sampling parameters, under vLLM's import path."""

from jaxllm.types.beams import BeamSearchParams
from jaxllm.types.sampling import RequestOutputKind, SamplingParams
from jaxllm.types.structured import StructuredOutputsParams

__all__ = ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
