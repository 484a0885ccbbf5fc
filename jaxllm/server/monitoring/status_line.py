"""The periodic log line with an engine's throughput and load."""

import time

from jaxllm.progress import log
from jaxllm.server.monitoring.metrics import EngineMetrics

INTERVAL_SECONDS = 10.0


class StatusLine:
    """Logs one engine's status at intervals. An idle engine is logged only once."""

    def __init__(self, metrics: EngineMetrics, label: str) -> None:
        self._metrics = metrics
        self._label = label
        self._since = time.monotonic()
        self._counts = (0, 0, 0)
        self._was_idle = True

    def log_if_due(self) -> None:
        metrics, stats = self._metrics, self._metrics.stats
        seconds = time.monotonic() - self._since
        if seconds < INTERVAL_SECONDS:
            return
        counts = (metrics.prompt_tokens, metrics.cached_tokens, metrics.generation_tokens)
        prompt, cached, generated = (a - b for a, b in zip(counts, self._counts, strict=True))
        idle = not (prompt or generated or stats.num_running or stats.num_waiting)
        if not (idle and self._was_idle):
            log.info(
                "%sPrompts: %.1f tokens/s (%.0f%% cached), generation: %.1f tokens/s, running: %d, "
                "waiting: %d, KV cache: %.1f%%, preemptions so far: %d",
                self._label,
                prompt / seconds,
                100 * cached / max(1, prompt),
                generated / seconds,
                stats.num_running,
                stats.num_waiting,
                100 * metrics.cache_usage,
                stats.num_preemptions,
            )
        self._since, self._counts, self._was_idle = self._since + seconds, counts, idle
