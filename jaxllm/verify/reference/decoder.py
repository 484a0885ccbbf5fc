"""The language model, a block at a time: the family's own wiring over NumPy twins of its layers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from jaxllm.verify.reference.functions import log_softmax
from jaxllm.verify.reference.layers import TWINS, Batch, RMSNorm, Text
from jaxllm.verify.reference.weights import HEAD, Weights


class Decoder:
    """Runs texts end to end, so that each weight is read once. `x` is [lanes, tokens, hidden]."""

    def __init__(self, weights: Weights, texts: Sequence[Text]) -> None:
        self._weights, self._model, self._texts = weights, weights.stored.model, texts
        lengths = [len(text.token_ids) for text in texts]
        self.rows = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        self._positions = np.concatenate([np.arange(length) for length in lengths])
        self._adapters = np.repeat([text.adapter for text in texts], lengths)
        self.experts_reached: list[float] = []  # the fraction of them, in each layer that has run

    def embed(self) -> np.ndarray:
        """Return [tokens, hidden], with no lanes, and with no features in the places of tiles."""
        token_ids = np.concatenate([text.token_ids for text in self._texts])
        return self._weights.look_up(token_ids, self._adapters) * self._model.embedding_scale

    def layer(self, index: int, x: np.ndarray, hint: np.ndarray) -> np.ndarray:
        """Run one block. `hint` [tokens, hidden] is its output elsewhere, to settle router ties."""
        block = self._model.layers[index]
        twins = {
            name: TWINS[type(spec)](self._weights, f"model.layers.{index}.{name}", spec)
            for name, spec in block.layers.items()
        }
        block = replace(block, **twins)
        batch = Batch(
            self._texts, self.rows, self._positions, self._adapters, hint, self.experts_reached
        )
        x, _ = block.mix(x, batch, None)
        return block.feed_forward(x, batch)

    def logprobs(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return [lanes, rows, vocabulary], from the last block's output."""
        normed = RMSNorm(self._weights, "model.norm", self._model.norm)(x[:, rows])
        logits = self._weights.linear(HEAD, normed, self._adapters[rows])
        return log_softmax(logits * self._model.logit_scale)
