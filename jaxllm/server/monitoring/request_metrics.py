"""Records a request's latencies and token counts, as the engine's output arrives."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.frontend import Generation
from jaxllm.server.monitoring.metrics import EngineMetrics, Metrics
from jaxllm.types.outputs import Delta
from jaxllm.types.requests import EngineOutput, EngineRequest


class Latency(NamedTuple):
    """Where an answer's time went, in seconds."""

    first_token: float
    queue: float
    prefill: float
    decode: float


class EndedAnswer(NamedTuple):
    request: EngineRequest
    n: int
    reason: str
    num_tokens: int
    seconds: float  # since its request arrived
    latency: Latency | None  # None if it was cut short


type OnEnd = Callable[[EndedAnswer], None]


@dataclass(slots=True)
class _Progress:
    metrics: EngineMetrics  # of the first replica, until its first token says which it is on
    tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    prefill_seconds: float = 0.0


class RequestMetrics:
    """Tracks the sequences of one prompt. As in vLLM, each of the `n` counts as a request."""

    def __init__(
        self,
        metrics: Metrics,
        generation: Generation,
        arrived_at: float,
        submitted_at: float,
        on_end: OnEnd | None,
    ) -> None:
        self._on_end = on_end
        self._engines = metrics.engines
        self._requests = generation.requests
        self._arrived_at, self._submitted_at = arrived_at, submitted_at
        self._open = {index: _Progress(self._engines[0]) for index in range(len(self._requests))}
        self._longest = 0

    def record_prefill(self, index: int, first: EngineOutput) -> None:
        metrics = self._engines[first.replica]
        self._open[index] = _Progress(metrics, prefill_seconds=first.prefill_seconds)
        metrics.prompt_tokens += len(self._requests[index].prompt_token_ids)
        metrics.cached_tokens += first.num_cached_tokens
        metrics.loaded_tokens += first.num_loaded_tokens

    def add(self, delta: Delta, now: float) -> None:
        progress = self._open[delta.index]
        metrics = progress.metrics
        if progress.tokens:
            metrics.between_tokens.observe(now - progress.last_at)
        else:
            progress.first_at = now
            metrics.first_token.observe(now - self._arrived_at)
        progress.last_at = now
        progress.tokens += len(delta.token_ids)
        metrics.generation_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self._finish(delta.index, delta.finish_reason)

    def record_unfinished(self, reason: str) -> None:
        """Count the sequences that were cut short, but leave them out of the histograms."""
        for index, progress in self._open.items():
            progress.metrics.finished[reason].inc()
            self._tell(index, reason, progress.tokens, time.monotonic(), None)
        self._open.clear()

    def _finish(self, index: int, reason: str) -> None:
        progress, request = self._open.pop(index), self._requests[index]
        metrics = progress.metrics
        prefill, decode = progress.prefill_seconds, progress.last_at - progress.first_at
        queue = max(0.0, progress.first_at - self._submitted_at - prefill)
        latency = Latency(progress.first_at - self._arrived_at, queue, prefill, decode)
        self._tell(index, reason, progress.tokens, progress.last_at, latency)
        metrics.finished[reason].inc()
        metrics.total_time.observe(progress.last_at - self._arrived_at)
        metrics.queue_time.observe(queue)
        metrics.prefill_time.observe(prefill)
        metrics.decode_time.observe(decode)
        metrics.inference_time.observe(prefill + decode)
        metrics.mean_between_tokens.observe(decode / max(1, progress.tokens - 1))
        metrics.prompt_length.observe(len(request.prompt_token_ids))
        metrics.answer_length.observe(progress.tokens)
        metrics.max_tokens.observe(request.max_tokens)
        self._longest = max(self._longest, progress.tokens)
        if not self._open:
            metrics.longest_answer.observe(self._longest)
            metrics.n.observe(len(self._requests))

    def _tell(
        self, index: int, reason: str, tokens: int, at: float, latency: Latency | None
    ) -> None:
        if self._on_end is not None:
            request, n = self._requests[index], len(self._requests)
            self._on_end(EndedAnswer(request, n, reason, tokens, at - self._arrived_at, latency))
