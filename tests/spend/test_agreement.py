"""One question, one answer: random ledgers, read by the command, the route, the page and the Python API."""

import asyncio
import itertools
import json
import random
from collections import Counter
from decimal import Decimal
from functools import partial
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from lanemeter import Spend, UserError
from lanemeter.calls import Usage, call_id
from lanemeter.money import show_usd, to_nanousd
from lanemeter.reports.formatting import show_score
from lanemeter.reports.terminal import encode
from reports.calls import failed, on_plan, pending, refused, row, said, unmeasured
from reports.commands import write
from rig import budget
from web.markup import record, visit

RUNS = ("one", "two")
LATER = "2026-03-17T00:00"
GROUPINGS = ("lane", "model", "provider", "run", "case", "key", "day", "tag:phase")


def random_call(dice, **fields):
    """Mostly a good call, else each other way that one can end."""
    usage = Usage(dice.randint(1, 9000), dice.choice([None, 0, 1]), None, dice.randint(0, 900))
    timing = {"duration_ms": dice.randint(1, 40) / 2, "first_byte_ms": dice.choice([None, 0.5, 1.5])}
    good = {"usd": Decimal(dice.randint(1, 10**9)) / 10**9, "usage": usage, **timing}
    others = [
        (row, good | {"delivered": False}),
        (row, good | {"usd": None}),
        (on_plan, {}),
        (failed, {}),
        (pending, {}),
        (unmeasured, {"outcome": dice.choice(["ok", "failed", "interrupted"])}),
        (refused, {"budget": "cap", "reason": dice.choice(["budget_exceeded", "model_unpriced"])}),
    ]
    make, own = dice.choice(others) if dice.random() < 0.15 else (row, good)
    at = f"2026-03-{dice.randint(14, 16)}T{dice.randint(10, 23)}:00"
    tags = dice.choice([{}, {"phase": "x"}, {"phase": "y"}])
    return make(at=at, model=dice.choice("mn"), tags=tags, key_name=dice.choice([None, "ci"]), **own, **fields)


def random_ledger(dice, process):
    lanes = ["agent", "agent", "synthetic_user", "judge"][: dice.randint(1, 4)]
    cases = [f"case-{number}" for number in range(dice.randint(3, 9))]
    calls = [
        random_call(dice, lane=lane, run=run, case=case, process=process)
        for run in (*RUNS, None)
        for case in (*cases, None)
        for lane in lanes
        if lane == "agent" or dice.random() < 0.9
    ]
    reported = dice.choice([0, 0.9])
    reports = [
        said(run, case, dice.choice(["finished"] * 6 + ["error", None]), dice.choice([0, 0.3, 1, None]), LATER)
        for run in RUNS
        for case in cases
        if dice.random() < reported
    ]
    return calls, reports


def shown(figures):
    """A record's cost in the words of the docs' table."""
    if not figures["calls"]:
        return "refused"
    if figures["cost_usd"] is None:
        return "unknown"
    if not figures["cost_usd"]:
        return ""  # free, on a plan or not billed, which a record does not tell apart
    return ("" if figures["cost_is_complete"] else "≥ ") + show_usd(to_nanousd(figures["cost_usd"]))


class Readers:
    def __init__(self, site, cli):
        self.site = site
        self.spend = Spend(config=site.config)
        self._cli = cli

    async def command(self, *words, **options):
        flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
        return await asyncio.to_thread(self._cli, *words, *flags)

    async def agreed(self, question, *arguments, **options):
        """The API's answer, once the command has given the same, or the same error."""
        words = ["budget", "list"] if question == "budgets" else [question]
        printed = await self.command(*words, *arguments, format="json", **options)
        ask = partial(getattr(self.spend, question), *arguments, **options)
        if printed.code == 2:
            with pytest.raises(UserError) as raised:
                await asyncio.to_thread(ask)
            assert printed.err == f"lanemeter: {raised.value}\n"
            return None
        answer = await asyncio.to_thread(ask)
        assert printed.json == json.loads(encode(answer))
        return answer

    async def page(self, view="", **query):
        return await visit(self.site, f"/lanemeter/{view}?{urlencode(query)}")


async def check_reports(readers, dice):
    filters = {"run": dice.choice(RUNS), "lane": "agent", "since": "2026-03-15", "case": "case-1"}
    filters = dict(dice.sample(sorted(filters.items()), dice.randint(0, 2)))
    options = filters | {"by": ",".join(dice.sample(GROUPINGS, 2))} | dice.choice([{}, {"top": 2}])
    report = await readers.agreed("report", **options)
    assert (await readers.site.get("/lanemeter/report", params=options)).json == json.loads(encode(report))
    assert shown(report["total"]) in (await readers.page("totals", **filters)).parts["tiles"]

    rows = await asyncio.to_thread(lambda: list(readers.spend.calls(**filters)))
    listed = (await readers.command("calls", format="jsonl", **filters)).out.splitlines()
    assert list(map(json.loads, listed)) == json.loads(encode(rows))
    assert (report["total"]["cost_usd"] or 0) == sum(call["cost_usd"] or 0 for call in rows)
    assert report["total"]["cost_is_complete"] == all(call["cost_usd"] is not None for call in rows)


async def check_run(readers, run, summary):
    """The receipt reads rows, the report has the database add them, and the list of runs reads balances."""
    receipt = await readers.agreed("receipt", run)
    report = await readers.agreed("report", run=run, by="lane,model")
    total = receipt["total"]
    assert receipt["groups"] == report["groups"] and report["total"].items() <= total.items()
    assert all(total[name] == summary[name] for name in summary.keys() - {"run", "last_call_at", "state"})

    cases = await readers.agreed("cases", run=run)
    endings = {name: ending for ending, names in receipt["cases"].items() for name in names}
    assert {case["case"]: case["ending"] for case in cases} == endings
    assert Counter(case["solved"] for case in cases)[True] == total["score"]["solved"]
    page = await readers.page(run=run)
    assert shown(total) in page.parts["tiles"] and shown(total) in (await readers.page()).parts["runs"]
    assert not total["score"]["scored"] or show_score(total["score"]["mean"]) in page.parts["tiles"]
    lines = {line[0]: line for line in page.parts["cases"].split("case-")[1:]}
    for case in cases:
        line = lines[case["case"][-1]]
        assert case["ending"].replace("_", " ") in line and line.strip().endswith(shown(case))
    assert cases[0]["ending"].replace("_", " ") in (await readers.page(run=run, case=cases[0]["case"])).text

    whole = sum(case["is_whole"] for case in cases)
    forecast = await readers.agreed("forecast", run, cases=100)
    assert forecast["pilot"]["used"] == whole if forecast else whole < 2
    return {case["case"] for case in cases if case["is_whole"]}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
async def test_every_reader_gives_the_same_answer(site, cli, ledger_url, seed):
    dice = random.Random(f"{seed} {'://' in ledger_url}")
    await site.serve(f"ledger = {json.dumps(ledger_url)}", budget(per="run", usd=5))
    calls, reports = random_ledger(dice, site.proxy.process)
    await record(site, *calls, reports=reports)
    readers = Readers(site, cli)

    for _ in range(3):
        await check_reports(readers, dice)
    summaries = {summary["run"]: summary for summary in (await readers.agreed("runs"))["runs"]}
    first, second = [await check_run(readers, run, summaries[run]) for run in RUNS]
    comparison = await readers.agreed("compare", *RUNS, fail_above="10%", fail_score_below="0")
    assert (comparison["cases"] if comparison else 0) >= len(first & second)
    if comparison:
        assert shown(comparison["total"]["b"]) in (await readers.page("compare", a="one", b="two")).parts["comparison"]
    await readers.agreed("budgets")


# For each kind of run, its arms, and the lanes whose calls name them.
ARMS = {
    "two": (["x", "y"], {"agent", "judge"}),
    "baseline": (["", "y"], {"agent", "judge"}),
    "agent tagged": (["x"], {"agent"}),
}


def random_sweep(dice, run, arms, tagged_lanes):
    for arm, sample, trial in itertools.product(arms, "abc", ("", "#2")):
        case = {"run": run, "case": sample + trial}
        for attempt, lane in itertools.product(range(1, dice.choice([2, 2, 3])), ("agent", "judge")):
            call = random_call(dice, lane=lane, arm=arm * (lane in tagged_lanes), attempt=attempt, **case)
            yield replace(call, id=call_id(attempt, call.id), started_us=attempt)
        if dice.random() < 0.9:
            ended = dice.choice(["finished"] * 9 + ["error"])
            yield said(run, sample + trial, ended, dice.choice([0, 0.3, 1]), LATER, arm=arm)


@pytest.mark.slow
async def test_the_database_and_the_cases_agree_on_each_arms_score(ledger_url):
    """`runs` has the database find the scores that count, and a receipt's arms come from the calls."""
    dice = random.Random(1)
    runs = {f"{kind} {number}": kind for kind in ARMS for number in range(10)}
    await write(ledger_url, [each for run, kind in runs.items() for each in random_sweep(dice, run, *ARMS[kind])])
    spend = Spend(ledger_url)
    for summary in spend.runs()["runs"]:
        run = summary["run"]
        arms = spend.receipt(run)["arms"]
        assert [arm["arm"] or "" for arm in arms] == ARMS[runs[run]][0], run
        for count in ("scored", "solved"):
            assert sum(arm["score"][count] for arm in arms) == summary["score"][count], run
        assert summary["score"]["mean"] == (arms[0]["score"]["mean"] if len(arms) == 1 else None), run
        assert sum(arm["cost_usd"] for arm in arms) == summary["cost_usd"], run
