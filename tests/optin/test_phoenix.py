"""What a real trace store makes of a sweep."""

import sys
from collections import defaultdict

import pytest

from optin.servers import phoenix_server
from rig import eventually

pytestmark = [pytest.mark.optin, pytest.mark.isolated]
ENVIRONMENT = "phoenix"

SWEEP = """
import json, os, urllib.request
from lanemeter_client import case, lane, score

body = json.dumps({"model": "m", "max_tokens": 100, "messages": []}).encode()
for number in range(10):
    for arm in ("small", "large"):
        with case(f"refund-{number}", arm=arm):
            for name in ("synthetic_user", "agent", "judge"):
                with lane(name):
                    urllib.request.urlopen(os.environ["LANEMETER_URL"] + "/v1/chat/completions", body).read()
            score(arm == "large")
            score(0.25, name="brevity")
"""


async def test_two_runs_of_sixty_calls_are_a_trace_and_a_session_for_each_case(programs, site):
    async with phoenix_server(site) as phoenix:
        site.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = phoenix
        for run in ("monday", "tuesday"):
            status, _, errors = await site.cli("run", "--name", run, "--", sys.executable, "-c", SWEEP)
            assert status == 0, errors
            assert "spans" not in errors
            assert errors.count("dropping metrics") <= 1

        async def stored():
            spans = (await site.get("/v1/projects/default/spans?limit=1000", url=phoenix)).json["data"]
            return len(spans) >= 160 and spans

        spans = await eventually(stored, 120)

    traces = defaultdict(list)
    for span in spans:
        traces[span["context"]["trace_id"]].append(span)
    assert traces.keys() == {row.trace_id for row in await site.rows()}
    assert len(traces) == len({span["attributes"]["session.id"] for span in spans}) == 40
    for trace in traces.values():
        case, *calls = sorted(trace, key=lambda span: (span["parent_id"] is not None, span["start_time"]))
        shown = case["attributes"]
        score = int(shown["lanemeter.arm"] == "large")
        assert (case["name"], case["span_kind"], shown["lanemeter.cost.usd"]) == ("case", "CHAIN", 0.3)
        assert shown["output.value"].splitlines() == [
            f"$0.30, score {score}, finished",
            "agent $0.10, judge $0.10, synthetic_user $0.10",
            "brevity 0.25",
        ]
        assert {(call["parent_id"], call["span_kind"]) for call in calls} == {(case["context"]["span_id"], "LLM")}
        assert [call["attributes"]["metadata.lane"] for call in calls] == ["synthetic_user", "agent", "judge"]
        results = [event["attributes"] for event in case["events"] if event["name"] == "gen_ai.evaluation.result"]
        assert {each["gen_ai.evaluation.name"]: each["gen_ai.evaluation.score.value"] for each in results} == {
            "score": score,
            "brevity": 0.25,
        }
