"""Operations that have no weights."""

import math
from collections.abc import Callable

import numpy as np

from jaxllm.config.layers import Activation

QUERIES_AT_ONCE = 512

_erf = np.vectorize(math.erf, otypes=[np.float32])


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def softmax(x: np.ndarray) -> np.ndarray:
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + _erf(x / math.sqrt(2))) / 2


def gated(gate: np.ndarray, up: np.ndarray, activation: Activation) -> np.ndarray:
    if activation == "clamped":
        gate = np.minimum(gate, 7)
        return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
    return {"silu": silu, "gelu_tanh": gelu_tanh}[activation](gate) * up


def rotate(x: np.ndarray, angles: np.ndarray, *, interleaved: bool) -> np.ndarray:
    """Turns pairs of elements of x [lanes, tokens, heads, dim] by angles [tokens, dim / 2].

    The result has its elements in another order, which no product of a query and a key can tell.
    """
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles[:, None]).astype(np.complex64)
    return turned.view(np.float32)


def attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    for_each: Callable[[Callable[[int], None], range], object],
    visible: np.ndarray | None = None,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """Attend within a sequence, from [lanes, tokens, heads, dim] to [lanes, tokens, heads * dim].

    The queries are scaled already. `visible` is [queries, keys], and `sinks` [heads].
    """
    lanes, tokens, heads, _ = queries.shape
    result = np.empty_like(queries)

    def one_head(head: int) -> None:
        shared = head // (heads // keys.shape[2])
        for start in range(0, tokens, QUERIES_AT_ONCE):
            some = slice(start, start + QUERIES_AT_ONCE)
            scores = queries[:, some, head] @ keys[:, :, shared].swapaxes(1, 2)
            if visible is not None:
                scores = np.where(visible[some], scores, -np.inf)
            if sinks is not None:
                scores = np.pad(scores, [(0, 0), (0, 0), (0, 1)], constant_values=sinks[head])
            result[:, some, head] = softmax(scores)[..., :tokens] @ values[:, :, shared]

    for_each(one_head, range(heads))
    return result.reshape(lanes, tokens, -1)
