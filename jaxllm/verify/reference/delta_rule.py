"""The gated delta rule within one text, a token at a time."""

from collections.abc import Callable

import numpy as np

from jaxllm.config.layers import GatedDeltaNet


def convolve(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Convolve each channel of x [lanes, tokens, channels] causally with taps [channels, taps]."""
    padded = np.pad(x, [(0, 0), (taps.shape[1] - 1, 0), (0, 0)])
    return np.sum([padded[:, n : n + x.shape[1]] * tap for n, tap in enumerate(taps.T)], axis=0)


def recur(
    qkv: np.ndarray,
    strengths: np.ndarray,
    decays: np.ndarray,
    spec: GatedDeltaNet,
    rounded: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return [lanes, tokens, value heads, value dim], with gates [lanes, tokens, value heads]."""
    (lanes, tokens, heads), width = decays.shape, spec.key_heads * spec.key_dim

    def unit_heads(x: np.ndarray) -> np.ndarray:
        x = x.reshape(lanes, tokens, spec.key_heads, 1, spec.key_dim)
        x = rounded(x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6))
        return x.repeat(heads // spec.key_heads, axis=2)

    queries, keys = unit_heads(qkv[..., :width]), unit_heads(qkv[..., width : 2 * width])
    values = qkv[..., 2 * width :].reshape(lanes, tokens, heads, 1, spec.value_dim)
    state = np.zeros((lanes, heads, spec.key_dim, spec.value_dim), np.float32)
    result = np.empty_like(values)
    for t in range(tokens):
        state *= decays[:, t, :, None, None]
        error = rounded(values[:, t] - keys[:, t] @ state)
        state += keys[:, t].swapaxes(-1, -2) * (strengths[:, t, :, None, None] * error)
        result[:, t] = queries[:, t] @ state
    return rounded(result[:, :, :, 0] * spec.key_dim**-0.5)
