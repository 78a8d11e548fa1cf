"""What a `serve` shows of the runs on its ledger."""

import asyncio

from exporters.scrapes import scrape
from lanemeter.budgets.limits import Budget
from lanemeter.cases import CaseReport
from lanemeter.ledger.database import LEASE_US
from lanemeter.ledger.ledger import now_us
from rig import CENT, answer, budget, eventually, prompt, table


async def test_a_live_run_shows_its_budgets_spend_cases_and_pause_until_it_is_killed(
    site, stand_in, ledger_url, monkeypatch
):
    monkeypatch.setattr("lanemeter.server.lease.HEARTBEAT_SECONDS", 0.02)
    shared = (
        f'ledger = "{ledger_url}"',
        budget("team", lane="agent", per="day", usd=9),
        budget("each", lane="agent", per="run", calls=50),
    )
    serve = await site.serve(*shared)
    own = budget("own", lane="agent", per="run", usd=0.2, on_empty="pause")
    pace = table("[[budgets]]", name="pace", lane="agent", per="minute", calls=6000)
    run = await site.serve(*shared, own, pace, run="r")
    ledger = site.proxy.ledger
    await ledger.record_run("r", expected_cases=5, bypassed={"api.example": 2})
    await ledger.record_run("ended", bypassed={"api.example": 1})
    await site.call(case="1", headers={"X-Eval-Arm": "a"})
    await site.call(case="1", lane="judge")
    await site.call(case="2")
    await ledger.record_cases([CaseReport("r", "1", now_us(), "finished"), CaseReport("r", "2", now_us(), "error")])
    stand_in.answers(answer(model="mystery"))
    await site.call(prompt(model="mystery"), lane="synthetic_user")
    paused = asyncio.create_task(site.call(case="3"))

    async def scrape_once_paused():
        value = await scrape(site, serve)
        return value("run_calls_paused", run="r", budget="own") == 1 and value

    value = await eventually(scrape_once_paused)

    def by(label, name):
        return {each.labels[label]: each.value for each in value.samples if each.name == f"lanemeter_run_{name}"}

    assert (value("runs_live"), value("calls_paused")) == (1, 0)
    assert [value(f"run_cases_{name}", run="r") for name in ("expected", "started", "finished")] == [5, 2, 1]
    assert by("budget", "budget_limit") == {"each": 50, "own": 0.2}
    assert by("budget", "budget_spent") == {"each": 2, "own": 0.2}
    assert value("run_budget_info", budget="each", owner="serve", on_empty="refuse") == 1
    assert value("run_budget_info", budget="own", owner="run", on_empty="pause") == 1
    assert by("lane", "cost_usd") == {"agent": 0.2, "judge": 0.1}
    assert by("lane", "unknown_cost_calls") == {"agent": 0, "judge": 0, "synthetic_user": 1}
    assert (by("run", "bypassed_requests"), value("bypassed_requests_total")) == ({"r": 2}, 3)
    assert by("lane", "uncapped_cost_usd") == {"judge": 0.1}
    assert (await scrape(site, run))("runs_live") is None

    # A killed process leaves its notes behind, and its lease runs out.
    async def no_heartbeat(*_):
        await asyncio.Event().wait()

    async def scrape_after_the_lease():
        await ledger._database.write(f"UPDATE processes SET seen_us = seen_us - {LEASE_US} WHERE id LIKE 'run-%'")
        value = await scrape(site, serve)
        return value("runs_live") == 0 and value

    monkeypatch.setattr(ledger, "heartbeat", no_heartbeat)
    value = await eventually(scrape_after_the_lease)
    assert [each for each in value.samples if "run" in each.labels] == []
    paused.cancel()


async def test_a_scrape_takes_as_many_queries_for_200_live_runs_as_for_one(site, monkeypatch):
    await site.serve(budget(per="run", usd=1))
    ledger = site.proxy.ledger
    reader, queries = ledger._database.reader, []
    fetch = reader.fetch
    monkeypatch.setattr(reader, "fetch", lambda *query: queries.append(query) or fetch(*query))

    async def start(run):
        rules = [Budget(per, {"usd": CENT}, per=per, run=run) for per in ("run", "day", "case")]
        await ledger.join(
            f"run-{run}", run, [*rules, Budget("median", {"usd": 1}, per="case", times_median=3, run=run)]
        )

    async def queries_with(runs):
        await ledger._database.write("UPDATE processes SET seen_us = $1", now_us() + 10 * LEASE_US)
        queries.clear()
        value = await scrape(site)
        assert (value("runs_live"), value("run_budget_info")) == (runs, 5 * runs)
        return len(queries)

    await start("first")
    for_one = await queries_with(1)
    for number in range(199):
        await start(str(number))
    assert await queries_with(200) == for_one


async def test_processes_that_share_a_name_are_one_run_and_a_run_needs_no_budget(site):
    serve = await site.serve()
    name = 'a"} 1\\n é'
    for _ in range(2):
        await site.add_proxy(run=name)
        await site.call()
    await site.call(url=serve)
    value = await scrape(site, serve)
    assert (value("runs_live"), value("run_calls", run=name), value("run_cases_expected")) == (1, 2, None)
    assert (value("run_uncapped_cost_usd"), value("uncapped_cost_usd_total")) == (0.2, 0.1)
