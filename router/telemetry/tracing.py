"""Exports timelines as OpenTelemetry spans. They are made after a request has ended, so tracing slows no stream."""

import os
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.protocol.stats import Timeline


class Tracing:
    def __init__(self, endpoint: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "baton")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("baton")

    def export(self, timeline: Timeline, headers: dict[str, str]) -> None:
        def nanoseconds(seconds: float) -> int:
            return int(timeline.arrival * 1e9) + int(seconds * 1e9)

        attributes: dict[str, str | int | float] = {
            "gen_ai.request.model": timeline.model,
            "gen_ai.response.id": timeline.response_id,
            "gen_ai.usage.input_tokens": timeline.prompt_tokens,
            "gen_ai.usage.output_tokens": timeline.completion_tokens,
            "http.response.status_code": timeline.status,
            "baton.request_id": timeline.request_id,
            "baton.cached_tokens": timeline.cached_tokens,
            "baton.longest_gap": timeline.longest_gap,
        }
        if timeline.first_token is not None:
            attributes["baton.time_to_first_token"] = timeline.first_token
        caller = TraceContextTextMapPropagator().extract(headers)
        request = self._tracer.start_span("request", caller, SpanKind.SERVER, attributes, start_time=nanoseconds(0))
        if timeline.status >= 500:
            request.set_status(StatusCode.ERROR, timeline.error)
        within = set_span_in_context(request)
        for span in timeline.spans if request.is_recording() else ():
            place = {"baton.worker": span.worker} if span.worker else None
            part = self._tracer.start_span(span.name, within, attributes=place, start_time=nanoseconds(span.start))
            part.end(nanoseconds(span.end))
        request.end(nanoseconds(timeline.seconds))

    def close(self) -> None:
        """Flushes the spans that have not been exported yet."""
        self._provider.shutdown()
