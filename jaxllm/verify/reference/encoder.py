"""The NumPy twins of an encoder's layers, and of the pooler. `x` is [lanes, tokens, hidden]."""

import numpy as np

from jaxllm.config import encoder as specs
from jaxllm.config.pooling import Classifier
from jaxllm.verify.reference.attention import Attention
from jaxllm.verify.reference.functions import gelu, gelu_tanh
from jaxllm.verify.reference.layers import Batch, RMSNorm, Text, Twin
from jaxllm.verify.reference.weights import Weights, read_rows


class LayerNorm(Twin[specs.LayerNorm]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.round(self.exact(x))

    def exact(self, x: np.ndarray) -> np.ndarray:
        weight, bias = (self.weights.read(f"{self.module}.{name}") for name in ("weight", "bias"))
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self.spec.eps)
        return (x - x.mean(axis=-1, keepdims=True)) / spread * weight + bias


class EncoderAttention(Attention):
    def _mask(self, text: Text) -> np.ndarray:
        return np.ones((len(text.token_ids),) * 2, bool)


class GeluMLP(Twin[specs.GeluMLP]):
    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        inner = self.linear("up_proj", norm(x) if norm else x, batch)
        inner = self.weights.round(gelu(inner) if self.spec.exact else gelu_tanh(inner))
        return self.add_residual(self.linear("down_proj", inner, batch), post_norm, residual)


def with_inputs(
    weights: Weights, spec: specs.EncoderInputs, x: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return the first block's input, from embeddings x [tokens, hidden] of single texts."""
    tensors = weights.stored.tensors
    places = read_rows(tensors["model.inputs.positions"], positions + spec.first_position)
    first_type = read_rows(tensors["model.inputs.token_types"], np.zeros(1, int))
    return LayerNorm(weights, "model.inputs.input_norm", spec.norm).exact(x + places + first_type)


def classify(weights: Weights, spec: Classifier, x: np.ndarray) -> np.ndarray:
    """Return logits [lanes, texts, labels], from pooled vectors [lanes, texts, hidden]."""
    if spec.dense:
        x = np.tanh(weights.linear("classifier.dense", x))
    return weights.linear("classifier.out_proj", x)
