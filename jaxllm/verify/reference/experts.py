"""Which experts a token takes, where rounding may have decided that either way."""

from itertools import product

import numpy as np

from jaxllm.config.layers import MoE, Router
from jaxllm.verify.reference.functions import sigmoid, softmax

# Two experts are tied if their logits are within this many times what rounding moves a logit by.
TIE = 10.0


def candidates(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """From logits [lanes, tokens, experts]: the experts that may be taken, and those that must."""
    moved = np.sqrt(np.mean((logits[1] - logits[0]) ** 2, axis=-1, keepdims=True))
    margin = TIE * np.maximum(moved, np.median(moved))
    ranked = np.pad(-np.sort(-logits), [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf)
    last_in, first_out = ranked[..., count - 1, None], ranked[..., count, None]
    return logits >= last_in - margin, logits > first_out + margin


def routing_weights(logits: np.ndarray, taken: np.ndarray, router: Router) -> np.ndarray:
    """Return each expert's weight, given which are taken. Both are [..., experts]."""
    if router.scoring == "softmax" and router.renormalize:
        return softmax(np.where(taken, logits, -np.inf))
    return taken * (sigmoid(logits) if router.scoring == "sigmoid" else softmax(logits))


def mix(
    logits: np.ndarray,
    may: np.ndarray,
    must: np.ndarray,
    outputs: dict[int, np.ndarray],
    hint: np.ndarray,
    moe: MoE,
) -> np.ndarray:
    """One token's sum [hidden] of its experts' outputs. Ties are settled to be nearest `hint`."""
    experts = np.flatnonzero(may)
    rows = np.stack([outputs[expert] for expert in experts.tolist()])
    taken = np.zeros_like(may)
    taken[np.argsort(-logits)[: moe.experts_per_token]] = True
    for _ in experts:  # the best exchange of one tied expert for another, until none helps
        exchanges = list(product(np.flatnonzero(taken & ~must), np.flatnonzero(may & ~taken)))
        choices = np.tile(taken, (1 + len(exchanges), 1))
        for choice, (dropped, added) in zip(choices[1:], exchanges, strict=True):
            choice[dropped], choice[added] = False, True
        router = moe.router
        weights = choices if router.weights_input else routing_weights(logits, choices, router)
        sums = weights[:, experts].astype(np.float32) @ rows
        best = np.linalg.norm(sums - hint, axis=1).argmin()
        if best == 0:
            break
        taken = choices[best]
    return sums[best]
