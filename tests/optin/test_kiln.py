import json

import pytest

from optin.provider import WEAK_MODEL, order_in
from optin.sweeps import EVALS, alone, sweep
from rig import table

pytestmark = [pytest.mark.optin, pytest.mark.isolated]
ENVIRONMENT = "kiln"

LANES = {"agent-model": "agent", "judge-model": "judge", "user-model": "synthetic_user"}


@pytest.fixture
def command(sealed, programs):
    sealed.env["HOUSE_URL"] = "https://api.openai.com/v1"
    return (programs / "python", EVALS / "kiln_eval.py", "agent-model")


def saved(swept):
    return json.loads(swept.output.splitlines()[-1])


def results(swept):
    return {f"quality/{each['item']}": each for each in saved(swept)}


def passes(scores):
    return scores["helpful"] == 1 and scores["tone"] >= 4


async def test_lanes_cases_and_scores_are_kilns_own_and_nothing_else_changes(sealed, command):
    plain = await alone(sealed, *command)
    adapted = await sweep(sealed, "adapted", "--budget", "judge=500calls", "--", *command)

    adapted.assert_whole()
    theirs = results(adapted)
    cases = {order_in(each["said"]): case for case, each in theirs.items()}
    for row in adapted.rows:
        assert (row.lane, row.case) == (LANES[row.model], cases[order_in(adapted.request(row))])
    assert adapted.scores == {case: passes(each["scores"]) for case, each in theirs.items()}
    assert (adapted.expected_cases, sum(adapted.scores.values())) == (12, 7)
    assert list(adapted.arms) == ["With agent-model"]
    adapted.assert_sent_as(plain)
    assert theirs == results(plain)


async def test_run_configurations_are_arms_by_name_and_four_stars_pass(sealed, command):
    swept = await sweep(sealed, "r", "--", *command, WEAK_MODEL)
    swept.assert_whole()
    assert {case: (report.score, report.scores) for case, report in swept.reports.items()} == {
        (f"quality/{each['item']}", each["run_config"]): (passes(each["scores"]), each["scores"])
        for each in saved(swept)
    }
    assert all(row.arm == f"With {row.model}".replace(".", "") for row in swept.rows if row.lane == "agent")
    assert swept.expected_cases == 24
    assert {name: arm["score"]["mean"] for name, arm in swept.arms.items()} == pytest.approx(
        {"With agent-model": 7 / 12, "With gpt-41-mini": 3 / 12}
    )


async def test_kiln_records_the_same_usage_and_cost_as_the_export(sealed, command):
    prices = "".join(table("[[prices]]", model=model, input=2, output=8) for model in LANES)
    sealed.configure("litellm_cost_header = true", prices=prices)
    theirs = results(await sweep(sealed, "r", "--", *command))
    _, exported, _ = await sealed.cli("export", "--format", "kiln")
    ours = {line["case"]: line["usage"] for line in map(json.loads, exported.splitlines()) if line["lane"] == "judge"}
    assert len(ours) == 12
    for case, usage in ours.items():
        del usage["total_llm_latency_ms"]
        assert usage == pytest.approx(theirs[case]["judge"])
