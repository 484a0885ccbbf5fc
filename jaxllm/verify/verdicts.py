"""Decides whether a part of a deployment strays further from the reference than rounding would.

Errors are counted in multiples of the noise: the error of the reference's own rounded lane.
docs/check.md has the measurements behind the limits.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

GROUP_LIMIT = 3.0  # on the median of tokens that were computed alike
TOKEN_LIMIT = 8.0  # on any one token
MIN_GROUP = 3


class Part(NamedTuple):
    kind: Literal["embedding", "tower", "layer", "head", "serving"]
    layer: int | None = None
    stage: int | None = None  # of the pipeline


class Verdict(NamedTuple):
    part: Part
    # Of the median token: a fraction of what the part adds or, for logprobs, a difference in nats.
    error: float
    noise: float
    # In multiples of the noise. They are infinite where a value is not finite.
    worst_group: float
    worst_token: float | None  # None if single tokens were not judged
    where: str  # the group or the token that is furthest toward its limit

    @property
    def departs(self) -> bool:
        return self.worst_group > GROUP_LIMIT or (self.worst_token or 0) > TOKEN_LIMIT


class Label(NamedTuple):
    """What a report calls a token, and each group that it belongs to."""

    token: str
    groups: tuple[str, ...]


class Distances(NamedTuple):
    """Distances from the reference's exact lane. Each is [tokens]."""

    error: np.ndarray  # of the deployment
    noise: np.ndarray  # of a rounded lane
    unit: np.ndarray | float = 1.0  # in which both are reported


def of_stream(given: np.ndarray, observed: np.ndarray, lanes: np.ndarray, bits: int) -> Distances:
    """Measure a part's output against the reference's `lanes` [lanes, tokens, hidden]."""
    exact, rounded = lanes[:2]
    # A trained model has a few channels that are thousands of times the rest. Their rounding would
    # drown any other error, so each counts only as much as an ordinary one.
    size = np.maximum(np.abs(given), np.abs(exact))
    scale = np.maximum(size, np.quantile(size, 0.9, axis=1, keepdims=True)).clip(1e-30)
    error, noise, added = (_rms((x - exact) / scale) for x in (observed, rounded, given))
    least = _rms(size / scale).clip(1e-3) * 2.0**-bits / 4  # from rounding the output alone
    return Distances(error, np.maximum(noise, least), added.clip(1e-30))


def of_logprobs(observed: np.ndarray, exact: np.ndarray, rounded: np.ndarray) -> Distances:
    """Measure logprobs against the reference's. Each is [..., entries]."""
    return Distances(_rms(observed - exact), _rms(rounded - exact).clip(1e-6))


def of_vectors(
    observed: np.ndarray, exact: np.ndarray, rounded: np.ndarray, bits: int
) -> Distances:
    """Measure a pooler's results against the reference's. Each is [prompts, size]."""
    size = _rms(exact).clip(1e-30)
    # A classifier may have one logit, whose own rounding is then a single draw.
    noise = np.maximum(_rms(rounded - exact), size.max() * 2.0**-bits / 2)
    return Distances(_rms(observed - exact), noise, size)


def judge(
    part: Part, distances: Distances, labels: Sequence[Label], *, singly: bool = True
) -> Verdict:
    """Return the verdict on a part. Without `singly`, only groups of tokens can depart."""
    error, noise, unit = distances
    # A token's own noise is one draw, which may be lucky.
    ratios = error / np.maximum(noise, np.median(noise))
    ratios[~np.isfinite(ratios)] = np.inf
    groups = defaultdict(list)
    for label, ratio in zip(labels, ratios.tolist(), strict=True):
        for name in label.groups:
            groups[name].append(ratio)
    medians = {name: median_low(each) for name, each in groups.items() if len(each) >= MIN_GROUP}
    where, worst_group = max(medians.items(), key=lambda item: item[1], default=("", 0.0))
    worst_token = float(ratios.max()) if singly or np.isinf(ratios).any() else None
    if worst_group / GROUP_LIMIT < min(1, (worst_token or 0) / TOKEN_LIMIT):
        where = labels[ratios.argmax()].token
    usual_error, usual_noise = (float(np.median(each / unit)) for each in (error, noise))
    return Verdict(part, usual_error, usual_noise, worst_group, worst_token, where)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=-1))
