"""Which scores count and which are partial, as every reader tells it."""

import json
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from lanemeter.budgets.balances import Bucket
from lanemeter.budgets.limits import Budget, Pause
from lanemeter.calls import Call
from lanemeter.ledger.ledger import connect, open_ledger
from reports.calls import refused, row, said
from reports.commands import write
from web.markup import visit

C = {"run": "r", "case": "c"}
LATER = "2026-03-15T12:30"
AFTER_THE_REPORT = "2026-03-15T14:00"
ZERO = said("r", "c", "finished", 0)


def failed(status, lane="agent", **fields):
    return row(lane, "0", outcome="failed", status=status, cost_basis="unbilled", **C | fields)


# What befell a third case, whether its 0 counts, and whether the run's score is complete.
STORIES = {
    "finished": ([row(**C), ZERO], True, True),
    "turned away": ([refused(**C), ZERO], False, False),
    "turned away, unreported": ([refused(**C)], False, False),
    "refused in one lane": ([refused("judge", **C), row(at=LATER, **C), ZERO], False, False),
    "refused with a 400": ([row(**C), refused(status=400, **C), ZERO], False, False),
    "throttled": ([row(**C), failed(429), said("r", "c", score=0)], False, False),
    "unreachable": ([failed(None), ZERO], False, False),
    "interrupted": ([row(outcome="interrupted", **C), ZERO], False, False),
    "throttled, then served": ([failed(429), row(at=LATER, **C), ZERO], True, True),
    "throttled and scored, then served": ([failed(429), ZERO, row(at=AFTER_THE_REPORT, **C)], False, False),
    "too long": ([row(**C), failed(400), failed(413, "judge"), failed(422, "synthetic_user"), ZERO], True, True),
    "too long, unscored": ([failed(400), said("r", "c", "finished")], False, False),
    "too long, and an outage": ([failed(400), failed(503, "judge"), ZERO], False, False),
    "crashed": ([row(**C), said("r", "c", "error")], False, False),
    "crashed, then scored": (
        [said("r", "c", "error"), row(at=AFTER_THE_REPORT, **C), said("r", "c", score=0, at="2026-03-15T15:00")],
        True,
        True,
    ),
    "never ended": ([row(**C)], False, False),
    "never reached": ([], False, False),
}


def solved(run, cases):
    return [entry for case in cases for entry in (row(run=run, case=case), said(run, case, "finished", 1))]


@pytest.mark.slow
async def test_the_list_the_receipt_the_cases_and_the_page_agree(site, ledger_url, cli):
    """Each story has a run of its own in one ledger, since a proxy takes a second to start."""
    runs = {story: f"story-{number:02}" for number, story in enumerate(STORIES)}
    entries = solved("whole", "abc")
    for story, run in runs.items():
        entries += [*solved(run, "ab"), *(replace(entry, run=run) for entry in STORIES[story][0])]
    # The stories share some rows, which need ids of their own.
    unique = (replace(each, id=each.id + each.run) if isinstance(each, Call) else each for each in entries)
    await write(ledger_url, list(unique))
    async with open_ledger(ledger_url) as ledger:
        for run in runs.values():
            await ledger.record_run(run, expected_cases=3)
    await site.serve(f"ledger = {json.dumps(ledger_url)}")
    for story, run in runs.items():
        await check_every_reader(site, lambda *words: cli(*words, "--ledger", ledger_url), run, story)


async def check_every_reader(site, cli, run, story):
    _, counts, is_complete = STORIES[story]
    score = {"mean": pytest.approx(2 / 3 if counts else 1), "scored": 2 + counts, "solved": 2}
    listed = {each["run"]: each for each in cli("runs", "--format=json").json["runs"]}
    for total in (listed[run], cli("receipt", run, "--format=json").json["total"]):
        assert (total["score"], total["score_is_complete"]) == (score, is_complete), story
    assert listed["whole"]["score_is_complete"]
    scores = {case["case"]: case["score"] for case in cli("cases", "--run", run, "--format=json").json}
    assert scores.get("c") == (0 if counts else None), story
    compared = cli("compare", "whole", run, "--format=json").json
    assert (compared["score"]["cases"], compared["total"]["score_is_complete"]) == (2 + counts, is_complete), story

    [line] = [" ".join(line.split()) for line in cli("runs").out.splitlines() if run in line]
    marks = {
        "1 partial 2/2": line,
        "Score (partial): 1 over 2 cases": cli("receipt", run).words,
        "The score is partial: it covers 2 cases": cli("compare", "whole", run).words,
        "1 (partial, 2 cases)": (await visit(site, f"/lanemeter/?find={run}")).parts["runs"],
        f"{run} partial, 2 cases": (await visit(site, f"/lanemeter/scores?find={run}")).parts["ranking"],
        "Score (partial) 1 2 of 2 solved": (await visit(site, f"/lanemeter/?run={run}")).parts["tiles"],
        "Score (partial) 1 1": (await visit(site, f"/lanemeter/compare?a=whole&b={run}")).text,
    }
    for mark, text in marks.items():
        beyond_the_legend = text.lower().replace("a partial score", "")
        assert "partial" not in beyond_the_legend if is_complete else mark in text, (story, mark, text)


async def test_a_score_posted_or_imported_counts_only_if_its_case_had_been_served(site):
    await site.serve()
    await site.call(run="r", case="a")
    served = site.stand_in.handler
    site.stand_in.answers({"error": "slow down"}, status=429)
    for case in "bc":
        await site.call(run="r", case=case)
    await site.send("POST", "/lanemeter/cases", json={"run": "r", "case": "b", "score": 0})
    (site.folder / "scores.csv").write_text("case,score\na,1\nc,0.5\n")
    _, output, _ = await site.cli("scores", "import", "scores.csv", "--run", "r")
    assert "No score counts for 1 case whose last call got no answer: c." in output
    assert "Score (partial): 1 over 1 case" in (await site.cli("receipt", "r"))[1]

    site.stand_in.handler = served
    for case in "bc":
        await site.call(run="r", case=case)
    assert "Score (partial): 1 over 1 case" in (await site.cli("receipt", "r"))[1]
    (site.folder / "scores.csv").write_text("case,score\nb,0\nc,0.5\n")
    await site.cli("scores", "import", "scores.csv", "--run", "r")
    assert "Score: 0.5 over 3 cases" in (await site.cli("receipt", "r"))[1]


async def test_a_run_is_partial_while_paused_and_once_killed_until_it_is_resumed(ledger_url):
    await write(ledger_url, [row(run="r", case="a"), said("r", "a", "finished", 1)])
    figures = {"since_us": 0, "calls": 1, "spent": 1, "limit": 1, "command": "", "message": ""}
    pause = Pause(budget="cap", bucket=Bucket("run", "r"), unit="usd", run="r", **figures)
    budgets = [Budget("cap", {"usd": 1})]
    async with open_ledger(ledger_url) as ledger, aclosing(connect(ledger_url)) as database:
        await ledger.join("killed", "r", budgets)
        await ledger.announce_pauses("killed", [pause])
        assert ledger.reader.partial_runs(["r", "other"]) == {"r"}
        await database.write("UPDATE processes SET seen_us = seen_us - 60000000")
        assert ledger.reader.partial_runs(["r"]) == {"r"}
        await ledger.join("next", "r", budgets)
        assert ledger.reader.partial_runs(["r"]) == set()
