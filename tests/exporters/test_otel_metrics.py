import pytest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AggregationTemporality

from exporters.collectors import ENDPOINT, attributes
from lanemeter_exporters import otel_metrics
from lanemeter_exporters.otel_settings import metric_settings
from rig import DONE, answer, budget, counts, delta, eventually, prompt

DURATION = "gen_ai.client.inference.duration"
OUTPUT = "gen_ai.client.inference.usage.output_tokens"


@pytest.fixture(autouse=True)
def _push_often(monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "10")


def points(metric):
    return getattr(metric, metric.WhichOneof("data")).data_points


async def push_with(collector, calls):
    def latest():
        push = collector.pushes[-1] if collector.pushes else {}
        return DURATION in push and sum(point.count for point in points(push[DURATION])) == calls and push

    return await eventually(latest)


async def test_forwarded_calls_are_timed_and_only_final_token_counts_are_added(collector, site, stand_in):
    await site.serve(budget(lane="synthetic_user", usd=0))
    await site.call(lane="synthetic_user")
    details = {"cached_tokens": 800, "audio_tokens": 50}
    stand_in.answers(
        answer(1000, 100, prompt_tokens_details=details, completion_tokens_details={"reasoning_tokens": 30})
    )
    await site.call(run="r", case="c")
    await site.call({"model": "m", "input": "Hello"}, path="/v1/embeddings")
    stand_in.streams(delta("Yes."), delta(usage=counts(10, 7)), DONE)
    await site.call(prompt(stream=True), lane="judge")
    stand_in.streams(delta("Yes."), DONE)
    await site.call(prompt(stream=True), lane="judge")
    stand_in.answers({"error": {}}, 429)
    await site.call()

    push = await push_with(collector, 4)

    def figure(point):
        return point.count if hasattr(point, "count") else point.as_int

    def label(point):
        found = attributes(point)
        return " ".join(filter(None, map(found.get, ("lanemeter.lane", "gen_ai.token.modality", "error.type"))))

    assert {
        name.removeprefix("gen_ai.client."): (metric.unit, {label(point): figure(point) for point in points(metric)})
        for name, metric in push.items()
    } == {
        "inference.duration": ("s", {"agent": 1, "judge": 2, "agent 429": 1}),
        "inference.time_to_first_chunk": ("s", {"judge": 2}),
        "inference.operation.input_tokens": ("{token}", {"agent": 1, "judge": 1}),
        "inference.operation.output_tokens": ("{token}", {"agent": 1, "judge": 1}),
        "inference.usage.input_tokens": ("{token}", {"agent audio": 50, "agent unknown": 950, "judge unknown": 10}),
        "inference.usage.cache_read.input_tokens": ("{token}", {"agent unknown": 800}),
        "inference.usage.output_tokens": ("{token}", {"agent unknown": 100, "judge unknown": 7}),
        "inference.usage.reasoning.output_tokens": ("{token}", {"agent unknown": 30}),
        "operation.duration": ("s", {"agent": 1}),
    }
    tokens = points(push["gen_ai.client.inference.operation.input_tokens"])[0]
    assert (tokens.sum, tokens.explicit_bounds[list(tokens.bucket_counts).index(1)]) == (1000, 1024)
    assert points(push[DURATION])[0].sum == pytest.approx((await site.rows())[1].duration_ms / 1000)
    assert attributes(tokens) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "server.address": "127.0.0.1",
        "server.port": int(stand_in.url.rpartition(":")[2]),
        "lanemeter.lane": "agent",
    }


async def test_further_models_share_a_series(collector, site, monkeypatch):
    monkeypatch.setattr(otel_metrics, "MAX_SERIES", 2)
    await site.serve()
    for model in "abcda":
        await site.call(prompt(model=model))
    durations = points((await push_with(collector, 5))[DURATION])
    assert {attributes(each)["gen_ai.request.model"]: each.count for each in durations} == {"a": 2, "b": 1, "_OTHER": 2}


async def test_deltas_count_each_call_once(collector, site, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta")
    await site.serve()
    for pushes in (1, 2):
        await site.call()
        await eventually(lambda pushes=pushes: len(collector.pushes) == pushes)
    first, second = (push[OUTPUT].sum for push in collector.pushes)
    assert first.aggregation_temporality == AggregationTemporality.AGGREGATION_TEMPORALITY_DELTA
    assert [each.data_points[0].as_int for each in (first, second)] == [100, 100]
    assert second.data_points[0].start_time_unix_nano >= first.data_points[0].time_unix_nano


async def test_a_backend_for_traces_alone_costs_one_line_of_log(collector, site, caplog):
    collector.metrics_status = 405
    await site.serve()
    await site.call()
    await eventually(lambda: len(collector.pushes) >= 3 and collector.spans)
    [line] = [record.getMessage() for record in caplog.records if not record.name.startswith("aiohttp")]
    assert "405" in line and "OTEL_METRICS_EXPORTER=none" in line


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({ENDPOINT: "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"}, True),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1/v1/metrics"}, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1/v1/traces"}, False),
        ({ENDPOINT: "http://127.0.0.1:1", "OTEL_METRICS_EXPORTER": "none"}, False),
        ({ENDPOINT: "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "true"}, False),
    ],
)
def test_metrics_have_their_own_switches(variables, is_on):
    assert bool(metric_settings(variables)) == is_on
