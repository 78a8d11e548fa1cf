"""A stand-in for an OpenTelemetry collector."""

import asyncio

from aiohttp import web
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metric_messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

from rig import eventually

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def plain(value):
    kind = value.WhichOneof("value")
    return [plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def attributes(holder):
    return {item.key: plain(item.value) for item in holder.attributes}


class Collector:
    def __init__(self):
        self.spans, self.resource, self.headers, self.status = [], None, None, 200
        self.posts = 0
        self.pushes, self.metrics_status = [], 200  # each push has its metrics by name
        self.listening = asyncio.Event()
        self.listening.set()

    def take(self, export, headers):
        [batch] = export.resource_spans
        self.resource, self.headers = attributes(batch.resource), headers
        self.spans += batch.scope_spans[0].spans
        return messages.ExportTraceServiceResponse()

    def take_metrics(self, export):
        self.pushes.append({each.name: each for each in export.resource_metrics[0].scope_metrics[0].metrics})
        return metric_messages.ExportMetricsServiceResponse()

    def Export(self, request, context):  # noqa: N802 - gRPC's name
        if isinstance(request, metric_messages.ExportMetricsServiceRequest):
            return self.take_metrics(request)
        return self.take(request, dict(context.invocation_metadata()))

    async def post(self, request):
        self.posts += 1
        await self.listening.wait()
        if self.status == 200:
            self.take(messages.ExportTraceServiceRequest.FromString(await request.read()), request.headers)
        return web.Response(status=self.status)

    async def post_metrics(self, request):
        self.take_metrics(metric_messages.ExportMetricsServiceRequest.FromString(await request.read()))
        return web.Response(status=self.metrics_status)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    async def got(self, count):
        await eventually(lambda: len(self.spans) >= count)
        return self.spans
