"""Sends a worker's spans to an OTLP collector. Importing this module needs the otel extra."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from temporalio.client import Interceptor
from temporalio.contrib.opentelemetry import TracingInterceptor

from dawam.activities.spans import wants_content


@contextmanager
def tracing() -> Iterator[Interceptor]:
    """Set the process's tracer provider, which the worker and its tools use, and yield Temporal's interceptor."""
    provider = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "dawam")}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter() if wants_content() else _RedactingExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield TracingInterceptor(provider.get_tracer("dawam"), always_create_workflow_spans=True)
    finally:
        provider.shutdown()


class _RedactingExporter(OTLPSpanExporter):
    """Drops the text of errors, which may quote a prompt. The spans of Temporal and the MCP SDK always include it."""

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_without_error_text(span) for span in spans])


def _without_error_text(span: ReadableSpan) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        span.attributes,
        [_with_type_only(event) if event.name == "exception" else event for event in span.events],
        span.links,
        span.kind,
        status=trace.Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _with_type_only(event: Event) -> Event:
    kept = {name: value for name, value in (event.attributes or {}).items() if name == "exception.type"}
    return Event(event.name, kept, event.timestamp)
