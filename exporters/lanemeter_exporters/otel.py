"""One OpenTelemetry span per call, sent by the SDK's batch processor and OTLP exporters.

A call has ended, and has its ids and times, before its span exists. So no tracer is needed. The
call itself waits in the processor's queue, and becomes a span in the processor's thread, off the
call path. Attributes follow the GenAI semantic conventions where those apply.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from types import MappingProxyType
from typing import cast
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, DEFAULT_ON, Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from lanemeter.calls import Call
from lanemeter.config.providers import Provider
from lanemeter.money import NANO
from lanemeter_client.names import sample_and_trial
from lanemeter_exporters.otel_settings import SpanSettings

log = logging.getLogger("lanemeter.spans")

BATCH_SIZE = 512  # the SDK's default

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_ANY_SAMPLED_CONTEXT = SpanContext(1, 1, is_remote=False, trace_flags=_SAMPLED)
_SUCCEEDED = Status(StatusCode.UNSET)
_FAILED = Status(StatusCode.ERROR)
# The conventions' names for providers, where they differ from ours.
_PROVIDER_NAMES = MappingProxyType(
    {
        "aws": "aws.bedrock",
        "azure": "azure.ai.openai",
        "bedrock": "aws.bedrock",
        "google": "gcp.gemini",
        "mistral": "mistral_ai",
        "vertex": "gcp.vertex_ai",
        "xai": "x_ai",
    }
)

Value = str | bool | int | float | tuple[str, ...]
Attributes = dict[str, Value | None]  # one that is None is left out of the span


@dataclass(frozen=True)
class _Shared:
    """What all the spans of one proxy have in common."""

    resource: Resource
    scope: InstrumentationScope
    providers: Mapping[str, Attributes]
    operation_of: Callable[[str], str]  # gives the conventions' name for an API
    cache_write_attribute: str


class Spans:
    """The span exporter. A slow or absent collector never delays a call; lost spans are counted."""

    name = "spans"

    def __init__(
        self,
        settings: SpanSettings,
        providers: Mapping[str, Provider],
        operation_of: Callable[[str], str],
    ) -> None:
        shared = _shared(settings, providers, operation_of)
        self._sampler = TracerProvider(resource=shared.resource, shutdown_on_exit=False).sampler
        self._resource = shared.resource
        self._samples_all = self._sampler in (ALWAYS_ON, DEFAULT_ON)
        transport = import_module(
            f"opentelemetry.exporter.otlp.proto.{settings.transport}.trace_exporter"
        )
        self._sender = _CallExporter(transport.OTLPSpanExporter(), shared)
        self._processor = BatchSpanProcessor(
            self._sender,
            max_queue_size=settings.queue_size,
            schedule_delay_millis=settings.delay_ms,
            max_export_batch_size=min(BATCH_SIZE, settings.queue_size),
        )
        self._queue_size = settings.queue_size
        self._queued = 0
        self._overflowed = 0
        self._last_queued: Call | None = None

    @property
    def exported(self) -> int:
        return self._sender.exported

    @property
    def dropped(self) -> int:
        return self._overflowed + self._sender.failed

    def export(self, call: Call) -> None:
        if not (self._samples_all or self._is_sampled(call)):
            return
        # Given a full queue, the processor would drop a span without counting it.
        if self._queued - self._sender.taken >= self._queue_size:
            self._overflowed += 1
            return
        self._processor.on_end(_QueuedCall(call, self._resource))
        self._queued += 1
        self._last_queued = call

    def export_late(self, call: Call) -> None:
        """A span cannot be changed once it is sent, and a second would count the call twice."""

    def is_traced(self, call: Call) -> bool:
        """Return whether the call that is being published has had a span queued."""
        return call is self._last_queued

    def close(self, wait_seconds: float) -> None:
        """Send the queued spans, and log how many were lost."""
        # In a thread that can be abandoned, as the SDK waits 30 seconds for a silent collector.
        flushing = threading.Thread(target=self._processor.shutdown, name="last spans", daemon=True)
        flushing.start()
        flushing.join(wait_seconds)
        lost = self._overflowed + self._queued - self.exported
        if lost:
            log.warning(
                "spans that did not reach the collector: %d. The ledger has their calls.", lost
            )

    def _is_sampled(self, call: Call) -> bool:
        return self._sampler.should_sample(None, _trace_id(call), "").decision is not Decision.DROP


class _QueuedCall(ReadableSpan):
    """An empty span that carries a call to the export thread, where its real span is built."""

    def __init__(self, call: Call, resource: Resource) -> None:
        super().__init__("", _ANY_SAMPLED_CONTEXT, resource=resource)
        self.call = call


class _CallExporter(SpanExporter):
    """Sends queued calls as spans, and counts the results, which the SDK does not report.

    Only the processor's thread changes the counts.
    """

    def __init__(self, transport: SpanExporter, shared: _Shared) -> None:
        self.taken = 0  # from the processor's queue
        self.exported = 0
        self.failed = 0
        self._transport = transport
        self._shared = shared
        self._healthy = True
        self._last_error = _LastError()
        sdk_log = logging.getLogger("opentelemetry.exporter")
        sdk_log.handlers = [self._last_error]
        sdk_log.propagate = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        self._last_error.text = ""
        queued = cast(Sequence[_QueuedCall], spans)
        try:
            result = self._transport.export([_span(each.call, self._shared) for each in queued])
        except Exception as error:  # noqa: BLE001 - the transport's boundary; its spans are counted as failed
            result = SpanExportResult.FAILURE
            self._last_error.text = type(error).__name__
        sent = result is SpanExportResult.SUCCESS
        if sent:
            self.exported += len(spans)
        else:
            self.failed += len(spans)
        self._log_change(healthy=sent)
        return result

    def shutdown(self) -> None:
        self._transport.shutdown()

    def _log_change(self, *, healthy: bool) -> None:
        if self._healthy and not healthy:
            log.warning("dropping spans until the collector takes them: %s", self._last_error.text)
        elif healthy and not self._healthy:
            log.info("the collector takes spans again")
        self._healthy = healthy


class _LastError(logging.Handler):
    """Keeps the SDK's latest error message out of the log, so that an outage is logged once."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        gives_no_cause = "max retries" in message
        if not (gives_no_cause and self.text):
            self.text = message


class _SharedResource(Resource):
    """Hashes by identity. The encoder hashes it for each span, and Resource's own hash is slow."""

    __hash__ = object.__hash__


def _shared(
    settings: SpanSettings, providers: Mapping[str, Provider], operation_of: Callable[[str], str]
) -> _Shared:
    version = metadata.version("lanemeter")
    defaults = Resource.create({"service.name": "lanemeter", "service.version": version})
    resource = defaults.merge(OTELResourceDetector().detect())  # the user's variables win
    return _Shared(
        resource=_SharedResource(resource.attributes),
        scope=InstrumentationScope("lanemeter", version),
        providers={name: _provider_attributes(name, each) for name, each in providers.items()},
        operation_of=operation_of,
        cache_write_attribute=settings.cache_write_attribute,
    )


def _provider_attributes(name: str, provider: Provider) -> Attributes:
    known_as = provider.catalog or name
    attributes: Attributes = {"gen_ai.provider.name": _PROVIDER_NAMES.get(known_as, known_as)}
    if provider.base_url:  # without one, the host follows each call's region
        url = urlsplit(provider.base_url)
        default_port = 443 if url.scheme == "https" else 80
        attributes["server.address"] = url.hostname
        attributes["server.port"] = url.port or default_port
    return attributes


def _trace_id(call: Call) -> int:
    return int(call.trace_id or call.id, 16)


def _span(call: Call, shared: _Shared) -> ReadableSpan:
    trace_id = _trace_id(call)
    span_id = int(call.id[-16:], 16)
    parent = None
    if call.parent_span_id:
        parent = SpanContext(trace_id, int(call.parent_span_id, 16), is_remote=True)
    start_ns = call.started_us * 1000
    return ReadableSpan(
        name=f"{shared.operation_of(call.api)} {call.request_model or ''}".rstrip(),
        context=SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED),
        parent=parent,
        resource=shared.resource,
        attributes=_attributes(call, shared),
        kind=SpanKind.CLIENT,
        status=_SUCCEEDED if call.outcome == "ok" else _FAILED,
        start_time=start_ns,
        end_time=start_ns + round((call.duration_ms or 0) * 1e6),
        instrumentation_scope=shared.scope,
    )


def _attributes(call: Call, shared: _Shared) -> dict[str, Value]:
    succeeded = call.outcome == "ok"
    attributes: Attributes = {
        "gen_ai.operation.name": shared.operation_of(call.api),
        "gen_ai.provider.name": call.provider,
        "gen_ai.conversation.id": call.case,
        "gen_ai.request.model": call.request_model,
        "gen_ai.request.max_tokens": call.output_cap,
        "gen_ai.response.id": call.response_id,
        "gen_ai.response.model": call.model if succeeded else None,
        "error.type": None if succeeded else _error_type(call),
        "lanemeter.call.id": call.id,
        "lanemeter.lane": call.lane,
        "lanemeter.run": call.run,
        "lanemeter.case": call.case,
        "lanemeter.arm": call.arm or None,
        "lanemeter.outcome": call.outcome,
        "lanemeter.budget": call.budget,
        "lanemeter.cost.basis": call.cost_basis,
    }
    attributes.update(shared.providers.get(call.provider, ()))
    if call.case:
        attributes["lanemeter.sample"], attributes["lanemeter.trial"] = sample_and_trial(call.case)
    if call.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = (call.finish_reason,)
    if call.streamed:
        attributes["gen_ai.request.stream"] = True
        if call.first_byte_ms is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = call.first_byte_ms / 1000
    if call.cost_nanousd is not None:
        attributes["gen_ai.usage.cost"] = call.cost_nanousd / NANO
    if call.measured:  # a backend would add up the counts of a cut stream as if they were final
        usage = call.usage
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens
        attributes[shared.cache_write_attribute] = usage.cache_write_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
    if call.delivered is False:
        attributes["lanemeter.delivered"] = False
    if call.queued_ms >= 1:
        attributes["lanemeter.queued_ms"] = call.queued_ms
    for name, value in call.tags.items():
        attributes[f"lanemeter.tag.{name}"] = value
    return {name: value for name, value in attributes.items() if value is not None}


def _error_type(call: Call) -> str:
    if call.outcome == "interrupted":
        return "interrupted"
    if call.reason:
        return call.reason
    if call.status and call.status >= 300:
        return str(call.status)
    return "_OTHER"
