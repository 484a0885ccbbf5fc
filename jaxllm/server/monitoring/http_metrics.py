"""Metrics of HTTP requests, under the names, labels and buckets that vLLM's have."""

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary, generate_latest

_FEW_SECONDS = (0.1, 0.5, 1)
# fmt: off
_MANY_SECONDS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30,
    60,
)
# fmt: on


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "http_requests", "Requests.", ["method", "status", "handler"], registry=registry
        )
        self._bytes_in = Summary(
            "http_request_size_bytes", "Requests' Content-Length.", ["handler"], registry=registry
        )
        self._bytes_out = Summary(
            "http_response_size_bytes", "Responses' Content-Length.", ["handler"], registry=registry
        )
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From the headers to the last byte, by route.",
            ["method", "handler"],
            buckets=_FEW_SECONDS,
            registry=registry,
        )
        self._fine_seconds = Histogram(
            "http_request_duration_highr_seconds",
            "The same for all routes, in more buckets.",
            buckets=_MANY_SECONDS,
            registry=registry,
        )

    def record(
        self, method: str, route: str, status: int, seconds: float, sizes: tuple[int, int]
    ) -> None:
        """`route` is a pattern and never a client's path, so that the labels stay few."""
        self._requests.labels(method, f"{status // 100}xx", route).inc()
        self._bytes_in.labels(route).observe(sizes[0])
        self._bytes_out.labels(route).observe(sizes[1])
        self._seconds.labels(method, route).observe(seconds)
        self._fine_seconds.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
