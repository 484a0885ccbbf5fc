"""OpenTelemetry traces: a span for each answer, with the name and attributes that vLLM's have."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jaxllm.server.monitoring.request_metrics import EndedAnswer
from jaxllm.types.errors import ConfigError

TRACE_HEADERS = ("traceparent", "tracestate")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Tracing:
    """Sends spans in batches from a thread, which drops them if the collector is away."""

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            exporter = _exporter(endpoint)
        except ImportError:
            raise ConfigError(
                "--otlp-traces-endpoint needs OpenTelemetry. Install it from the checkout, "
                '`pip install ".[otel]"`, or leave the flag out.'
            ) from None
        resource = Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME") or "jaxllm"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("jaxllm")

    def recorder(
        self, request_id: str | None, model: str, headers: Mapping[str, str]
    ) -> Callable[[EndedAnswer], None]:
        """Return what records a request's answers, under the span that its headers name."""
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(headers)
        return partial(self._record, request_id, model, parent)

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()

    def _record(self, request_id: str | None, model: str, parent: Any, answer: EndedAnswer) -> None:
        from opentelemetry.trace import SpanKind, StatusCode

        request = answer.request
        attributes: dict[str, Any] = {
            "request.id": request_id or str(request.id),
            "request.n": answer.n,
            "request.max_tokens": request.max_tokens,
            "request.temperature": request.sampler.temperature,
            "request.top_p": request.sampler.top_p,
            "response.model": request.adapter.name if request.adapter else model,
            "response.finish_reasons": [answer.reason],
            "usage.prompt_tokens": len(request.prompt_token_ids),
            "usage.completion_tokens": answer.num_tokens,
            "latency.e2e": answer.seconds,
        }
        if (latency := answer.latency) is not None:
            attributes |= {
                "latency.time_to_first_token": latency.first_token,
                "latency.time_in_queue": latency.queue,
                "latency.time_in_model_prefill": latency.prefill,
                "latency.time_in_model_decode": latency.decode,
                "latency.time_in_model_inference": latency.prefill + latency.decode,
            }
        span = self._tracer.start_span(
            "llm_request",
            context=parent,
            kind=SpanKind.SERVER,
            attributes={f"gen_ai.{name}": value for name, value in attributes.items()},
            start_time=time.time_ns() - int(answer.seconds * 1e9),
        )
        if answer.reason == "error":
            span.set_status(StatusCode.ERROR)
        span.end()


def _exporter(endpoint: str) -> Any:
    protocol = next(filter(None, map(os.getenv, _PROTOCOL_VARIABLES)), "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    raise ConfigError(f"{_PROTOCOL_VARIABLES[0]} must be grpc or http/protobuf, not {protocol!r}.")
