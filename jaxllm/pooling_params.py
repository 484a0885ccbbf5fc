"""`PoolingParams`, under vLLM's import path."""

from jaxllm.types.pooling import PoolingParams

__all__ = ["PoolingParams"]
