"""Walks through the model, and gives each part of the reference the deployment's own input.

So errors do not pile up, and the first part that departs is the one at fault. Of the three
lanes, the last is fed its own outputs instead, and shows how far rounding does pile up.
"""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from itertools import compress, zip_longest
from typing import NamedTuple

import numpy as np

from jaxllm.types.requests import TokenLogprobs
from jaxllm.verify.deployment import Answer, Trace
from jaxllm.verify.reference.decoder import Decoder
from jaxllm.verify.reference.layers import Text
from jaxllm.verify.reference.tower import encode
from jaxllm.verify.reference.weights import Weights
from jaxllm.verify.verdicts import (
    Distances,
    Label,
    Part,
    Verdict,
    judge,
    of_logprobs,
    of_stream,
    of_vectors,
)

SCORED_TOKENS = 48  # the last of each prompt: a row of logits is large


class _Token(NamedTuple):
    trace: Trace
    position: int

    @property
    def label(self) -> Label:
        name, kind = self.trace.probe.name, self.trace.kinds[self.position]
        return Label(f"token {self.position} of {name}", (f"{name}, in {kind}", kind))

    @property
    def samples(self) -> bool:
        return self.position >= len(self.trace.probe.token_ids) - 1


class Comparison:
    def __init__(
        self, weights: Weights, traces: Sequence[Trace], stage_starts: Sequence[int]
    ) -> None:
        self._weights, self._model = weights, weights.stored.model
        self._traces, self._stage_starts = traces, stage_starts
        self._tokens = [_Token(t, position) for t in traces for position in range(len(t.residuals))]
        self._labels = [token.label for token in self._tokens]
        self._deep_stack = np.zeros((0, 3, 0, 0), np.float32)  # [layers, lanes, tokens, hidden]
        self.decoder = Decoder(weights, [*map(_text_of, traces)])

    def verdicts(self) -> Iterator[Verdict]:
        """Yield a verdict on each part, in order. Those after a departure would mean nothing."""
        free = yield from self._inputs()
        for index in range(self._model.num_layers):
            given, observed = self._stream(index), self._stream(index + 1)
            added = self._deep_stack[index] if index < len(self._deep_stack) else np.zeros(1, "f4")
            lanes = self.decoder.layer(index, np.stack([given, given, free]), observed - added[0])
            lanes = self._weights.round(lanes + added) if added.any() else lanes
            part = Part("layer", index, bisect_right(self._stage_starts, index) - 1)
            yield judge(part, of_stream(given, observed, lanes, self._weights.bits), self._labels)
            free = lanes[2]
        outputs = self._outputs if self._model.pooler is None else self._pooled
        yield from outputs(np.stack([observed, observed, free]))

    def _stream(self, layer: int) -> np.ndarray:
        """Return the deployment's input to a layer: [tokens, hidden]."""
        rows = [trace.residuals[position][layer] for trace, position in self._tokens]
        return np.stack(rows) * self._model.residual_scale

    def _inputs(self) -> Generator[Verdict, None, np.ndarray]:
        """Returns the rounded lane."""
        observed, vision = self._stream(0), self._model.vision
        lanes = self._weights.round(np.stack([self.decoder.embed()] * 2))
        is_feature = np.zeros(len(observed), bool)
        depth = vision.deep_stack if vision else 0
        self._deep_stack = np.zeros((depth, 3, *observed.shape), np.float32)

        def verdict(part: Part, chosen: np.ndarray) -> Verdict:
            ours = observed[chosen]
            bits = self._weights.bits - 1  # the embedding's scale is rounded too, as in training
            distances = of_stream(np.zeros_like(ours), ours, lanes[:, chosen], bits)
            return judge(part, distances, [*compress(self._labels, chosen)])

        for trace, rows in zip(self._traces, self.decoder.rows, strict=True):
            for tile in trace.probe.tiles:
                own = [rows.start + at for at, _ in tile.features_in(0, len(trace.kinds))]
                features, *deep = (each[:, : len(own)] for each in encode(self._weights, tile))
                lanes[:, own], is_feature[own] = features, True
                for added, each in zip(self._deep_stack, deep, strict=True):
                    added[:, own] = each[[0, 1, 1]]
        yield verdict(Part("embedding", stage=0), ~is_feature)
        if is_feature.any():
            yield verdict(Part("tower", stage=0), is_feature)
        return lanes[1]

    def _pooled(self, x: np.ndarray) -> Iterator[Verdict]:
        exact, rounded, free = self.decoder.pooled(x)
        labels = [Label(trace.probe.name, ("the prompts",)) for trace in self._traces]

        def distances(answers: list[Answer], lane: np.ndarray) -> Distances:
            failed = np.full_like(exact[0], np.nan).tobytes()
            ours = np.stack([np.frombuffer(each.pooled or failed, np.float32) for each in answers])
            return of_vectors(ours, exact, lane, self._weights.bits)

        head = distances([trace.observed for trace in self._traces], rounded)
        yield judge(Part("head", stage=len(self._stage_starts) - 1), head, labels)
        first = distances([trace.served for trace in self._traces], free)
        again = distances([trace.plain for trace in self._traces], free)  # from any prefix cache
        worse = first._replace(error=np.maximum(first.error, again.error))
        yield judge(Part("serving"), worse, labels, singly=not self._model.moe)

    def _outputs(self, x: np.ndarray) -> Iterator[Verdict]:
        rows = np.concatenate([np.r_[rows][-SCORED_TOKENS:] for rows in self.decoder.rows])
        tokens = [self._tokens[row] for row in rows]
        labels = [token.label for token in tokens]
        exact, rounded, free = self.decoder.logprobs(x, rows)

        head = _distances(tokens, [token.trace.observed for token in tokens], exact, rounded)
        yield judge(Part("head", stage=len(self._stage_starts) - 1), head, labels)

        error, noise, _ = _distances(tokens, [token.trace.served for token in tokens], exact, free)
        for trace in self._traces:
            position, token_id = _last_comparable(trace)
            at = next(
                i for i, t in enumerate(tokens) if t.trace is trace and t.position == position
            )
            shortfall = np.inf if token_id is None else exact[at].max() - exact[at, token_id]
            error, noise = np.append(error, shortfall), np.append(noise, noise[at])
            labels.append(Label(f"{labels[at].token}, with no logprobs", ("plain sampling",)))
        # Nothing shows which way a router's tie went in that run, and one token may change much.
        yield judge(Part("serving"), Distances(error, noise), labels, singly=not self._model.moe)


def _text_of(trace: Trace) -> Text:
    probe = trace.probe
    adapter = probe.adapter.name if probe.adapter else ""
    return Text(trace.token_ids[: len(trace.residuals)], adapter, probe.tiles)


def _distances(
    tokens: list[_Token], answers: list[Answer], exact: np.ndarray, rounded: np.ndarray
) -> Distances:
    """Return how far the answers' logprobs are from the reference's [tokens, vocabulary]."""
    error, noise = np.full(len(tokens), np.inf), np.ones(len(tokens))
    for row, (token, answer) in enumerate(zip(tokens, answers, strict=True)):
        if token.position >= len(answer.logprobs):  # the request ended on a NaN
            continue
        entry = answer.logprobs[token.position]
        top = entry.top_logprobs
        observed = np.array([entry.logprob, top[0], *top, *top])
        expected = (_entries(lane[row], entry, token.samples) for lane in (exact, rounded))
        error[row], noise[row], _ = of_logprobs(observed, *expected)
    return Distances(error, noise)


def _entries(logprobs: np.ndarray, entry: TokenLogprobs, sampled: bool) -> np.ndarray:
    """Return the logprobs of the entry's tokens, then the highest, in case it has left one out.

    A greedy token comes twice, since it must have both its own logprob and the highest.
    """
    top = entry.top_token_ids
    named = [entry.token_id, entry.token_id if sampled else top[0], *top]
    return np.concatenate([logprobs[named], np.sort(logprobs)[::-1][: len(top)]])


def _last_comparable(trace: Trace) -> tuple[int, int | None]:
    """Return a position, and the plain run's next token: its first that differs, or its last."""
    pairs = list(zip_longest(trace.served.token_ids, trace.plain.token_ids)) or [(None, None)]
    index = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs) - 1)
    return min(len(trace.probe.token_ids) + index, len(trace.residuals)) - 1, pairs[index][1]
