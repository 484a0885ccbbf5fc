"""Sends a benchmark's requests to any server of OpenAI's API, and times their streams."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import aiohttp
import msgspec

from jaxllm.cli.bench.report import Timing


def arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Draw each request's time. The gaps are gamma-distributed, and scaled to the exact rate."""
    if math.isinf(rate):
        return [0.0] * count
    rng = random.Random(seed)
    gaps = [1 if math.isinf(burstiness) else rng.gammavariate(burstiness, 1) for _ in range(count)]
    scale = count / rate / (sum(gaps) or 1)
    return [scale * time for time in accumulate(gaps)]


async def send_all(
    session: aiohttp.ClientSession,
    url: str,
    bodies: Sequence[dict[str, Any]],
    times: Sequence[float],
    max_concurrency: int | None,
    advance: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """Send each body at its time, in seconds from now. A wait for a free place is not timed."""
    places, start = asyncio.Semaphore(max_concurrency or len(bodies)), time.perf_counter()

    async def send(body: dict[str, Any], at: float) -> Timing:
        await asyncio.sleep(start + at - time.perf_counter())
        async with places:
            timing = await _timed(session, url, body)
        advance()
        return timing

    return await asyncio.gather(*map(send, bodies, times))


async def _timed(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    timing, start = Timing(), time.perf_counter()
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                return Timing(error=f"{response.status}: {await response.text(errors='replace')}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _add(timing, msgspec.json.decode(data), time.perf_counter() - start)
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        return Timing(error=f"{type(error).__name__}: {error}")
    if not timing.error and not (timing.chunk_seconds and timing.output_len):
        timing.error = "The stream ended with no token, or with no usage."
    return timing


def _add(timing: Timing, chunk: dict[str, Any], seconds: float) -> None:
    if error := chunk.get("error"):
        timing.error = str(error)
    for choice in chunk.get("choices") or ():
        timing.chunk_seconds.append(seconds)
        timing.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
    if usage := chunk.get("usage"):
        timing.input_len, timing.output_len = usage["prompt_tokens"], usage["completion_tokens"]
