"""Polls an engine for its statistics, and stops it if it is stuck."""

import asyncio
from contextlib import suppress

from jaxllm.launch import Client
from jaxllm.server.monitoring.metrics import EngineMetrics
from jaxllm.types.errors import EngineError

FRESH_STATS_SECONDS = 0.25  # after which a scrape makes do with the previous statistics


class EngineWatchdog:
    """Takes the statistics that an engine returns between steps as its heartbeat.

    Each replica has its own watchdog, so the others neither hide a hang nor look like one.
    """

    def __init__(
        self, client: Client, replica: int, metrics: EngineMetrics, timeout_seconds: float
    ) -> None:
        self._client = client
        self._replica = replica
        self._metrics = metrics
        self._timeout_seconds = timeout_seconds
        self._poll: asyncio.Task[None] | None = None
        self._silent_seconds = 0.0

    def tick(self, seconds: float) -> None:
        """Poll the engine, and give up on it if it has been silent for too long.

        Silence is summed from ticks, so a machine that was suspended loses no engine.
        """
        self._start_poll()
        compiling = self._client.phase(self._replica) is not None
        self._silent_seconds = 0.0 if compiling else self._silent_seconds + seconds
        if self._silent_seconds > self._timeout_seconds + seconds:
            self._client.give_up(
                self._replica,
                f"The engine is stuck: it has finished no step in {self._timeout_seconds:g} s. "
                "If a step can take that long here, raise --step-timeout.",
            )

    async def refresh(self) -> None:
        await asyncio.wait([self._start_poll()], timeout=FRESH_STATS_SECONDS)

    def _start_poll(self) -> asyncio.Task[None]:
        if self._poll is None or self._poll.done():
            self._poll = asyncio.create_task(self._read_stats())
        return self._poll

    async def _read_stats(self) -> None:
        with suppress(EngineError):  # health reports it
            stats = await self._client.astats(self._replica)
            if not stats.num_running or stats.num_steps != self._metrics.stats.num_steps:
                self._silent_seconds = 0.0
            self._metrics.stats = stats
