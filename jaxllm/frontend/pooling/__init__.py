"""Requests that end with their prompt: embeddings, classes and scores of pairs."""

from jaxllm.frontend.pooling.frontend import PoolingFrontend, Scoring
from jaxllm.frontend.pooling.pooled import Pooled
from jaxllm.frontend.pooling.texts import Tokenization

__all__ = ["Pooled", "PoolingFrontend", "Scoring", "Tokenization"]
