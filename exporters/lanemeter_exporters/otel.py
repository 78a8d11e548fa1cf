"""Sends a span for each call and each case, by the SDK's batch processor and OTLP exporters.

Each has ended, and has its ids and times, before its span exists. So no tracer is needed. Its
record waits in the processor's queue, and becomes a span in the processor's thread, off the call
path. `otel_spans` says what is in a span.
"""

import logging
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import cast

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, DEFAULT_ON, Decision

from lanemeter.calls import Call
from lanemeter_exporters.otel_settings import SpanSettings
from lanemeter_exporters.otel_source import Delivery, Source
from lanemeter_exporters.otel_spans import CaseSpan, SpanBuilder, span_context

log = logging.getLogger("lanemeter.otlp")

BATCH_SIZE = 512  # the SDK's default

_ANY_SAMPLED_CONTEXT = span_context("1", "1")


class Spans:
    """The span exporter. A slow or absent collector never delays a call; lost spans are counted."""

    name = "spans"

    def __init__(self, settings: SpanSettings, source: Source, ledger_id: str) -> None:
        self._sampler = TracerProvider(resource=source.resource, shutdown_on_exit=False).sampler
        self._resource = source.resource
        self._samples_all = self._sampler in (ALWAYS_ON, DEFAULT_ON)
        transport = import_module(
            f"opentelemetry.exporter.otlp.proto.{settings.transport}.trace_exporter"
        )
        self._sender = _Sender(
            transport.OTLPSpanExporter(),
            SpanBuilder(source, ledger_id, settings.cache_write_attribute),
            Delivery(source, "spans"),
        )
        self._processor = BatchSpanProcessor(
            self._sender,
            max_queue_size=settings.queue_size,
            schedule_delay_millis=settings.delay_ms,
            max_export_batch_size=min(BATCH_SIZE, settings.queue_size),
        )
        self._queue_size = settings.queue_size
        self._queued = 0
        self._never_queued = 0
        self._last_queued: Call | CaseSpan | None = None

    @property
    def exported(self) -> int:
        return self._sender.exported

    @property
    def dropped(self) -> int:
        return self._never_queued + self._sender.failed

    def export(self, call: Call) -> None:
        if self.samples(call.trace_id or call.id):
            self.queue(call)

    def export_late(self, call: Call) -> None:
        """A span cannot be changed once it is sent, and a second would count the call twice."""

    def samples(self, trace_id: str) -> bool:
        """Return whether a trace is sent. Only its id decides, so it is never sent in part."""
        if self._samples_all:
            return True
        return (
            self._sampler.should_sample(None, int(trace_id, 16), "").decision is not Decision.DROP
        )

    def queue(self, record: Call | CaseSpan) -> None:
        # Given a full queue, the processor would drop a span without counting it.
        if self._queued - self._sender.taken >= self._queue_size:
            self.count_dropped(1)
            return
        self._processor.on_end(_Queued(record, self._resource))
        self._queued += 1
        self._last_queued = record

    def count_dropped(self, spans: int) -> None:
        self._never_queued += spans

    def is_traced(self, call: Call) -> bool:
        """Return whether the call that is being published has had a span queued."""
        return call is self._last_queued

    def close(self, wait_seconds: float) -> None:
        """Send the queued spans, and log how many were lost."""
        # In a thread that can be abandoned, as the SDK waits 30 seconds for a silent collector.
        flushing = threading.Thread(target=self._processor.shutdown, name="last spans", daemon=True)
        flushing.start()
        flushing.join(wait_seconds)
        lost = self._never_queued + self._queued - self.exported
        if lost:
            log.warning(
                "spans that did not reach the collector: %d. The ledger has their calls.", lost
            )


class _Queued(ReadableSpan):
    """An empty span that carries a record to the export thread, where its real span is built."""

    def __init__(self, record: Call | CaseSpan, resource: Resource) -> None:
        super().__init__("", _ANY_SAMPLED_CONTEXT, resource=resource)
        self.record = record


class _Sender(SpanExporter):
    """Sends queued records as spans, and counts the results, which the SDK does not report.

    Only the processor's thread changes the counts.
    """

    def __init__(self, transport: SpanExporter, builder: SpanBuilder, delivery: Delivery) -> None:
        self.taken = 0  # from the processor's queue
        self.exported = 0
        self.failed = 0
        self._transport = transport
        self._builder = builder
        self._delivery = delivery

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        built = (self._builder.span(each.record) for each in cast(Sequence[_Queued], spans))
        if self._delivery.attempt(lambda: self._transport.export(list(built))):
            self.exported += len(spans)
            return SpanExportResult.SUCCESS
        self.failed += len(spans)
        return SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._transport.shutdown()
