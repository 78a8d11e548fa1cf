"""Pushes the GenAI conventions' client metrics, by the SDK's OTLP exporters.

Calls are counted here, since the SDK's own instruments would cost each call far more CPU.
"""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import NamedTuple

from opentelemetry.sdk.metrics import export as sdk

from lanemeter.calls import Call
from lanemeter_exporters.otel_settings import MetricSettings
from lanemeter_exporters.otel_source import (
    Attributes,
    Delivery,
    Source,
    error_type,
    without_unknowns,
)

MAX_SERIES = 200  # then the models of further ones are reported as _OTHER
COUNTED_AT_ONCE = 64  # which costs each call less CPU than counting it alone

_INFERENCE = ("chat", "text_completion", "generate_content")
_USAGE = "gen_ai.client.inference.usage"
# The conventions' bounds. Their times end at 82 seconds, too soon for a reasoning model.
_SECONDS = tuple(0.01 * 2**power for power in range(18))
_TOKENS = tuple(4**power for power in range(14))


class _Series(NamedTuple):
    """The attributes of some calls."""

    lane: str
    operation: str
    provider: str
    request_model: str | None
    response_model: str | None
    error: str | None


@dataclass
class _Histogram:
    unit: str
    bounds: tuple[float, ...]
    counts: Counter[int] = field(default_factory=Counter)  # by bucket
    total: float = 0
    least: float = float("inf")
    most: float = 0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
        self.least = min(self.least, value)
        self.most = max(self.most, value)


@dataclass
class _Figures:
    """What is measured of one series, by the metric's name."""

    histograms: dict[str, _Histogram] = field(default_factory=dict)
    tokens: Counter[tuple[str, str]] = field(default_factory=Counter)  # by modality too

    def observe(self, name: str, unit: str, value: float | None) -> None:
        if value is None:
            return
        if name not in self.histograms:
            self.histograms[name] = _Histogram(unit, _SECONDS if unit == "s" else _TOKENS)
        self.histograms[name].add(value)

    def count(self, name: str, tokens: int | None, media: dict[str, int] | None = None) -> None:
        if not tokens:
            return
        for modality, share in (media or {}).items():
            self.tokens[name, modality] += share
            tokens -= share
        if tokens > 0:  # many replies count an image's tokens with the text's
            self.tokens[name, "unknown"] += tokens


class PushedMetrics:
    """The exporter of metrics over OTLP. Its own thread sends them, at intervals and on closing."""

    name = "pushed metrics"

    def __init__(self, settings: MetricSettings, source: Source) -> None:
        transport = import_module(
            f"opentelemetry.exporter.otlp.proto.{settings.transport}.metric_exporter"
        )
        self._transport: sdk.MetricExporter = transport.OTLPMetricExporter()
        self._delivery = Delivery(source, "metrics", " (OTEL_METRICS_EXPORTER=none turns them off)")
        self._settings = settings
        self._source = source
        self._figures: dict[_Series, _Figures] = {}
        self._uncounted: deque[Call] = deque()
        self._since_ns = time.time_ns()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_pushing, name=self.name, daemon=True)
        self._thread.start()

    def export(self, call: Call) -> None:
        self._uncounted.append(call)
        if len(self._uncounted) >= COUNTED_AT_ONCE:
            with self._lock:
                self._count_calls()

    def export_late(self, call: Call) -> None:
        operation = self._source.operation_of(call.api)
        if call.measured and operation in _INFERENCE:
            with self._lock:
                _add_usage(self._figures_of(call, operation), call)

    def stop(self) -> None:
        """Begin the last push."""
        self._stopping.set()

    def join(self, wait_seconds: float) -> None:
        self._thread.join(wait_seconds)

    def _count_calls(self) -> None:
        while self._uncounted:
            self._count(self._uncounted.popleft())

    def _count(self, call: Call) -> None:
        if call.duration_ms is None:  # it was refused, or its proxy died
            return
        operation = self._source.operation_of(call.api)
        seconds = call.duration_ms / 1000
        figures = self._figures_of(call, operation)
        if operation not in _INFERENCE:
            figures.observe("gen_ai.client.operation.duration", "s", seconds)
            return
        figures.observe("gen_ai.client.inference.duration", "s", seconds)
        if call.streamed and call.first_byte_ms is not None and call.outcome == "ok":
            first_chunk = call.first_byte_ms / 1000
            figures.observe("gen_ai.client.inference.time_to_first_chunk", "s", first_chunk)
        if call.measured:
            _add_usage(figures, call)

    def _figures_of(self, call: Call, operation: str) -> _Figures:
        error = error_type(call)
        served = None if error else call.model
        series = _Series(call.lane, operation, call.provider, call.request_model, served, error)
        if len(self._figures) >= MAX_SERIES and series not in self._figures:
            series = series._replace(request_model="_OTHER", response_model=None)
        if series not in self._figures:
            self._figures[series] = _Figures()
        return self._figures[series]

    def _keep_pushing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopping.wait(self._settings.interval_ms / 1000)
            if metrics := self._collect():
                scope = sdk.ScopeMetrics(self._source.scope, metrics, schema_url="")
                resource = sdk.ResourceMetrics(self._source.resource, [scope], schema_url="")
                self._delivery.attempt(partial(self._transport.export, sdk.MetricsData([resource])))
        self._transport.shutdown()

    def _collect(self) -> list[sdk.Metric]:
        histograms: dict[tuple[str, str], list[sdk.HistogramDataPoint]] = defaultdict(list)
        counters: dict[str, list[sdk.NumberDataPoint]] = defaultdict(list)
        with self._lock:
            self._count_calls()
            times = (self._since_ns, time.time_ns())
            for series, figures in self._figures.items():
                attributes = self._attributes(series)
                for name, histogram in figures.histograms.items():
                    histograms[name, histogram.unit].append(_point(histogram, attributes, *times))
                for (name, modality), tokens in figures.tokens.items():
                    labels = without_unknowns(attributes | {"gen_ai.token.modality": modality})
                    counters[name].append(sdk.NumberDataPoint(labels, *times, tokens))
            if self._settings.is_delta:
                self._figures = {series: _Figures() for series in self._figures}
                self._since_ns = times[1]
        temporality = sdk.AggregationTemporality.CUMULATIVE
        if self._settings.is_delta:
            temporality = sdk.AggregationTemporality.DELTA
        metrics = [
            sdk.Metric(name, "", unit, sdk.Histogram(points, temporality))
            for (name, unit), points in histograms.items()
        ]
        for name, counts in counters.items():
            total = sdk.Sum(counts, temporality, is_monotonic=True)
            metrics.append(sdk.Metric(f"{_USAGE}.{name}", "", "{token}", total))
        return metrics

    def _attributes(self, series: _Series) -> Attributes:
        return {
            "gen_ai.operation.name": series.operation,
            **self._source.provider(series.provider),
            "gen_ai.request.model": series.request_model,
            "gen_ai.response.model": series.response_model,
            "error.type": series.error,
            "lanemeter.lane": series.lane,
        }


def _add_usage(figures: _Figures, call: Call) -> None:
    usage = call.usage
    figures.observe("gen_ai.client.inference.operation.input_tokens", "{token}", usage.input_tokens)
    figures.observe(
        "gen_ai.client.inference.operation.output_tokens", "{token}", usage.output_tokens
    )
    figures.count("input_tokens", usage.input_tokens, usage.details.input_media)
    figures.count("cache_read.input_tokens", usage.cache_read_tokens, usage.details.cached_media)
    figures.count("cache_write.input_tokens", usage.cache_write_tokens)
    figures.count("output_tokens", usage.output_tokens, usage.details.output_media)
    figures.count("reasoning.output_tokens", usage.reasoning_tokens)


def _point(
    histogram: _Histogram, attributes: Attributes, since_ns: int, now_ns: int
) -> sdk.HistogramDataPoint:
    return sdk.HistogramDataPoint(
        attributes=without_unknowns(attributes),
        start_time_unix_nano=since_ns,
        time_unix_nano=now_ns,
        count=histogram.counts.total(),
        sum=histogram.total,
        bucket_counts=[histogram.counts[bucket] for bucket in range(len(histogram.bounds) + 1)],
        explicit_bounds=histogram.bounds,
        min=histogram.least,
        max=histogram.most,
    )
