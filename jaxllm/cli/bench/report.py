"""The results of `bench serve`, under the names that vLLM's have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

LATENCIES = ("ttft", "tpot", "itl", "e2el")
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
}


@dataclass
class Timing:
    """What a client saw of one request."""

    chunk_seconds: list[float] = field(default_factory=list)  # since it was sent
    input_len: int = 0
    output_len: int = 0
    text: str = ""
    error: str = ""

    def seconds(self, latency: str) -> list[float]:
        """Return the request's values of one of `LATENCIES`, of which there may be none."""
        if not self.chunk_seconds:
            return []
        first, last = self.chunk_seconds[0], self.chunk_seconds[-1]
        if latency == "itl":
            return [later - earlier for earlier, later in pairwise(self.chunk_seconds)]
        if latency == "tpot":
            return [(last - first) / (self.output_len - 1)] if self.output_len > 1 else []
        return [first if latency == "ttft" else last]

    def meets(self, limits_ms: Mapping[str, float]) -> bool:
        return all(
            1000 * each <= limits_ms[name] for name in limits_ms for each in self.seconds(name)
        )


def summary(
    timings: Sequence[Timing],
    duration: float,
    latencies: Sequence[str],
    percentiles: Sequence[float],
    limits_ms: Mapping[str, float],
) -> dict[str, Any]:
    import numpy as np

    done = [each for each in timings if not each.error]
    tokens_in, tokens_out = sum(t.input_len for t in done), sum(t.output_len for t in done)
    good = sum(each.meets(limits_ms) for each in done)
    results: dict[str, Any] = {
        "duration": duration,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if limits_ms else None,
        "output_throughput": tokens_out / duration,
        "total_token_throughput": (tokens_in + tokens_out) / duration,
    }
    for name in latencies:
        if ms := [1000 * value for each in done for value in each.seconds(name)]:
            found = {"mean": np.mean(ms), "median": np.median(ms), "std": np.std(ms)}
            found |= {f"p{each:g}": np.percentile(ms, each) for each in percentiles}
            results |= {f"{kind}_{name}_ms": float(value) for kind, value in found.items()}
    return results


def details(timings: Sequence[Timing]) -> dict[str, Any]:
    return {
        "input_lens": [each.input_len for each in timings],
        "output_lens": [each.output_len for each in timings],
        "ttfts": [sum(each.seconds("ttft")) for each in timings],
        "itls": [each.seconds("itl") for each in timings],
        "generated_texts": [each.text for each in timings],
        "errors": [each.error for each in timings],
    }


def lines(results: Mapping[str, Any]) -> Iterator[str]:
    labels = dict(_TOTALS)
    for key in results:
        if key.endswith("_ms") and not key.startswith("std"):
            kind, name, _ = key.split("_")
            labels[key] = f"{kind.capitalize()} {name.upper()} (ms)"
    for key, label in labels.items():
        if (value := results[key]) is not None:
            yield f"{label + ':':<40} {value:{'d' if isinstance(value, int) else '.2f'}}"
