import json

from cli.records import cut_stream, record, refusal, store, unpriced
from lanemeter.cases import CaseReport
from lanemeter.ledger.ledger import now_us, open_ledger
from lanemeter_exporters.atif import trajectory
from lanemeter_exporters.kiln import usage_record


def test_atif_has_a_step_for_each_call_that_reached_a_model():
    document = trajectory([record("a"), refusal("a"), record("a", cents=20, inputs=200)], {})
    assert [(step["step_id"], step["metrics"]["prompt_tokens"]) for step in document["steps"]] == [(1, 100), (2, 200)]
    totals = document["final_metrics"]
    assert (totals["total_cached_tokens"], totals["total_cost_usd"], totals["total_steps"]) == (75, 0.3, 2)
    assert (totals["extra"]["refused"], totals["extra"]["at_least"]) == (1, {})


def test_atif_leaves_a_total_with_an_unknown_part_null():
    totals = trajectory([record("a"), cut_stream("a")], {})["final_metrics"]
    assert (totals["total_prompt_tokens"], totals["total_cost_usd"]) == (None, None)
    at_least = totals["extra"]["at_least"]
    assert (at_least["total_prompt_tokens"], at_least["total_cost_usd"]) == (140, 0.1)


def test_kiln_keeps_known_tokens_beside_an_unknown_cost():
    document = usage_record([record("a"), unpriced("a")], {})
    tokens = {"input_tokens": 200, "output_tokens": 14, "total_tokens": 214, "cached_tokens": 50}
    assert document["usage"] == tokens | {"cost": None, "total_llm_latency_ms": 40}
    assert document["at_least"] == {"cost": 0.1}


async def test_export_writes_a_line_per_case_or_per_lane_of_a_case(site):
    await store(site, record("a"), record("a", "judge"), refusal("b"), record("a", run="other"))
    _, output, errors = await site.cli("export", "--format", "atif", "--run", "r")
    assert json.loads(output)["session_id"] == "a"
    assert "Left out 1 case" in errors
    _, output, _ = await site.cli("export", "--format", "kiln", "--run", "r")
    lines = {(line["case"], line["lane"]): line["usage"] for line in map(json.loads, output.splitlines())}
    inputs = {key: usage["input_tokens"] for key, usage in lines.items()}
    assert inputs == {("a", "agent"): 100, ("a", "judge"): 100, ("b", "agent"): None}
    status, output, errors = await site.cli("export", "--format", "kiln", "--run", "typo")
    assert (status, output, "no calls seen in run typo" in errors) == (2, "", True)


async def test_each_arm_is_exported_apart_with_its_trial_and_scores(site):
    await store(site, record("a#2", arm="x"), record("a#2", arm="y"), refusal("a#2", arm="y"))
    async with open_ledger(str(site.folder / "lanemeter.db")) as ledger:
        await ledger.record_cases(
            CaseReport("r", "a#2", now_us(), score=1, arm=arm, scores={"f1": 0.5}) for arm in "xy"
        )
    _, output, _ = await site.cli("export", "--format", "atif")
    case = {"run": "r", "case": "a#2", "sample": "a", "trial": 2}
    assert [json.loads(line)["extra"] for line in output.splitlines()] == [
        case | {"arm": "x", "score": 1, "scores": {"f1": 0.5}},
        case | {"arm": "y", "score": None, "scores": {}},  # its last call was refused
    ]
