from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from exporters.collectors import ENDPOINT, Collector


@pytest.fixture
async def collector(request, aiohttp_server, monkeypatch):
    """Over HTTP, or over the protocol given as its parameter. Name it before `site`, so that it outlives the proxy."""
    sink, protocol = Collector(), getattr(request, "param", "http/protobuf")
    if protocol == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(sink, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(sink, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
    else:
        application = web.Application(client_max_size=2**24)
        application.router.add_post("/v1/traces", sink.post)
        application.router.add_post("/v1/metrics", sink.post_metrics)
        port = (await aiohttp_server(application)).port
    monkeypatch.setenv(ENDPOINT, f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    yield sink
    if protocol == "grpc":
        server.stop(0).wait()
