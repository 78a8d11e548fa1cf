import asyncio
import re
import shlex

import pytest
from msgspec.structs import replace
from yarl import URL

from lanemeter.calls import Usage
from lanemeter.cases import CaseReport
from lanemeter.web.routes import VIEWS
from reports.calls import failed, on_plan, refused, row, unmeasured
from rig import PRICE, answer, budget, eventually, prompt
from web.markup import BROWSER, NAMES, address, record, visit


def scored(run, **scores):
    return [CaseReport(run, case, 2**60, "finished", score) for case, score in scores.items()]


async def test_an_empty_ledger_shows_base_urls_that_work(site):
    await site.serve()
    urls = re.findall(r"http://\S+", (await visit(site, "/lanemeter/")).text)
    assert urls == [f"{site.url}/lane/{lane}/v1" for lane in ("agent", "judge", "synthetic_user")]
    assert (await site.call(path="/chat/completions", url=urls[1], lane=None)).status == 200
    page = await visit(site, "/lanemeter/")
    assert "$0.10 in calls that name no run" in page.text and "No calls yet" not in page.text


async def test_runs_are_newest_first_with_state_score_lanes_and_cost(site):
    await site.serve()
    old = [row(usd="1", run="old", case="a"), row("judge", "0.5", run="old", case="b"), unmeasured(run="old")]
    await record(site, *old, refused(run="cut", at="2026-03-16T09:00", budget="cap"), reports=scored("old", a=1, b=0))
    await site.call(run="new")
    rows = (await visit(site, "/lanemeter/")).parts["runs"]
    assert re.search(
        r"new .* running .* \$0.10 - \$0.10 cut 2026-03-16 09:00 cut short 2026-03-16 09:00 - - refused - refused "
        r"old 2026-03-15 12:00 ended 2026-03-15 12:00 0.5 ≥ \$1.50 ≥ \$1.00 \$0.50 ≥ \$1.50 agent judge$",
        rows,
    )
    assert "new" not in (await visit(site, address(find="OL"))).parts["runs"]


async def test_a_healthy_sweep_draws_no_warning(site, stand_in):
    await site.serve(budget(per="run", usd=5))
    stand_in.answers({}, status=500)
    await site.call(run="r", case="a")
    assert not (await visit(site, address(run="r"))).needs_attention
    stand_in.answers(answer())
    await site.call(run="r", case="a")
    stand_in.released.clear()
    in_flight = asyncio.create_task(site.call(run="r", case="b"))
    await stand_in.has_seen(3)
    page = await visit(site, address(run="r"))
    stand_in.released.set()
    await in_flight
    assert not page.needs_attention
    assert "Total ≥ $0.10 3 calls · 1 in flight" in page.text and "$0.10 of $5.00 + $0.10 held" in page.text
    assert page.text.index("Budgets") < page.text.index("Where the money went")


async def test_a_spent_budget_is_named_with_its_cases_and_a_command_that_lets_them_go_on(site):
    await site.serve(budget("judge cap", per="run", lane="judge", usd=0.1))
    for case in "abc":
        await site.call(run="r", case=case)
        await site.call(lane="judge", run="r", case=case)
    page = await visit(site, address(run="r"))
    assert "2 judge calls refused by budget judge cap: it had too little left. Stopped: b , c To go on" in page.text
    command = re.search(r"lanemeter (budget add .*?) Budgets", page.text)[1]
    assert (await site.cli(*shlex.split(command)))[0] == 0
    for case in "bc":
        assert (await site.call(lane="judge", run="r", case=case)).status == 200
    page = await visit(site, address(run="r"))
    assert not page.needs_attention and "$0.30 of $0.50" in page.parts["budgets"]


async def test_a_run_with_no_case_ids_needs_no_attention_once_it_has_gone_on(site):
    await site.serve(budget(per="run", usd=1))
    await record(site, row(usd="1", run="r"), refused(run="r", budget="cap"))
    assert "r cut short" in (page := await visit(site, address(run="r"))).text and page.needs_attention
    await record(site, row(run="r"))
    assert "r ended" in (page := await visit(site, address(run="r"))).text and not page.needs_attention
    assert "1 agent call refused by budget cap" in page.text


async def test_a_budget_of_lanemeter_run_is_still_shown_after_it_has_exited(site):
    script = (
        "import os, urllib.request as u\n"
        "for case in 'ab':\n"
        "    url = f\"{os.environ['LANEMETER_URL']}/lane/judge/case/{case}/v1/chat/completions\"\n"
        """    u.urlopen(url, b'{"model": "m", "max_tokens": 100, "messages": []}')"""
    )
    await site.cli("run", "--name", "r", "--budget", "judge=0.1", "--no-adapters", "--", "python3", "-c", script)
    await site.serve()
    page = await visit(site, address(run="r"))
    assert "$0.10 of $0.10" in page.parts["budgets"] and "Stopped: b To go on" in page.text


async def test_a_day_budget_shows_the_runs_own_day(site):
    await site.serve(budget("daily", per="day", usd=2))
    await record(site, row(usd="2", run="r", case="a"), refused(run="r", case="b", budget="daily"))
    page = await visit(site, address(run="r"))
    assert "daily day 2026-03-15, all runs $2.00 of $2.00" in page.parts["budgets"]
    assert "That day is over" in page.text and "budget add" not in page.text
    assert "$0.00 of $2.00" in (await visit(site, "/lanemeter/")).parts["budgets"]


async def test_a_pause_is_shown_with_the_command_that_resumes_it(site):
    await site.serve(budget(per="run", usd=0.1, on_empty="pause"))
    await site.call(run="r", case="a")
    paused = asyncio.create_task(site.call(run="r", case="b"))
    await eventually(site.proxy.ledger.reader.pauses)
    assert " paused " in (await visit(site, "/lanemeter/")).parts["runs"]
    page = await visit(site, address(run="r"))
    assert "The budget has run out: $0.10 spent of $0.10." in page.text
    command = re.search(r"Paused by budget cap in run r, .* lanemeter (budget add .*?) Budgets", page.text)[1]
    assert (await site.cli(*shlex.split(command)))[0] == 0
    assert (await paused).status == 200


async def test_a_run_has_a_view_before_its_first_call_and_says_when_it_was_killed_in_a_pause(site):
    await site.serve(budget(per="run", usd=0, on_empty="pause"), run="r")
    assert "r running" in (await visit(site, address(run="r"))).text
    paused = asyncio.create_task(site.call())
    [pause] = await eventually(site.proxy.ledger.reader.pauses)
    assert "r paused" in (page := await visit(site, address(run="r"))).text and "Top up" in page.text
    paused.cancel()

    ledger = site.proxy.ledger
    await ledger.join("run-gone", "old", [])
    await ledger.announce_pauses("run-gone", [replace(pause, run="old")])
    await ledger._database.write("UPDATE processes SET seen_us = 0 WHERE id = 'run-gone'")
    page = await visit(site, address(run="old"))
    assert "old killed" in page.text and "Killed while paused by budget cap" in page.text
    assert pause.command in page.text and "Top up" not in page.text


async def test_a_refusal_for_want_of_a_price_gives_the_entry_to_add(site):
    await site.serve(budget(usd=5))
    assert (await site.call(prompt(model="homemade"), run="r", case="a")).status == 403
    for page in (await visit(site, address(run="r")), await visit(site, address(run="r", case="a"))):
        assert "Total refused" in page.text and "homemade at openai has no price" in page.text
        assert '[[prices]] model = "homemade" provider = "openai" input =' in page.text
    await site.serve(budget(usd=5), prices=PRICE.replace('"m"', '"homemade"'))
    page = await visit(site, address(run="r"))
    assert "The configuration prices it now" in page.text and "[[prices]]" not in page.text


async def test_adding_a_price_as_the_hint_says_shows_the_cost(site):
    await site.serve(prices="")
    await site.call(run="r", case="a")
    assert "restart the proxy: [[prices]]" in (await visit(site, address(run="r"))).text
    await site.serve(prices=PRICE)
    page = await visit(site, address(run="r"))
    assert "1 call booked with no price cost $0.10 at today's prices" in page.text and "[[prices]]" not in page.text
    repriced = await visit(site, page.links["Show everything at today's prices"])
    assert "Re-priced at today's prices" in repriced.text and "Total $0.10" in repriced.parts["tiles"]
    assert "Total $0.10" in (await visit(site, repriced.links["a"])).parts["tiles"]


async def test_cases_are_sorted_and_filtered(site):
    await site.serve()
    calls = [row(usd=usd, run="r", case=case) for case, usd in zip("abc", "132", strict=True)]
    await record(site, *calls, refused(run="r", case="c"), reports=scored("r", a=1, b=0))
    orders = {
        "": "bca",
        "sort=cost": "acb",
        "sort=name": "abc",
        "sort=score": "bac",
        "sort=-score": "abc",
        "sort=-ending": "cab",
        "ending=cut_short": "c",
        "find=+B": "b",
        "find=z": "",
    }
    for query, order in orders.items():
        listed = (await visit(site, f"/lanemeter/?run=r&{query}")).parts["cases"]
        assert "".join(re.findall(r"\b([abc]) (?:finished|cut short)", listed)) == order, query


@pytest.mark.parametrize(("label", "start"), [("run", {}), ("case", {"run": "r"}), (None, {"run": "r", "case": "c"})])
async def test_long_lists_are_paged_and_lose_nothing(site, label, start):
    await site.serve()
    labels = [{"run": "r", "case": "c"} | ({label: f"name-{number}"} if label else {}) for number in range(45)]
    await record(site, *(row(usd=f"{100 + number}", **each) for number, each in enumerate(labels)))
    part = f"{label or 'call'}s"
    pages = [await visit(site, address(**start))]
    while "Next" in pages[-1].links:
        pages.append(await visit(site, pages[-1].links["Next"].partition("#")[0]))
    costs = [set(re.findall(r"\$\d+", page.parts[part])) for page in pages]
    assert (list(map(len, costs)), len(set().union(*costs))) == ([20, 20, 5], 45)
    await visit(site, address(**start, page=999))


async def test_lists_sort_numbers_by_size_find_in_any_case_and_hide_no_run(site):
    await site.serve()
    await record(site, *(row(run="ÉTÉ", case=case) for case in ("case-10", "case-2#10", "case-2#2", "Éclair")))
    await record(site, failed(run="all-failed"), refused(run="all-refused"))
    await record(site, *(row(usd=usd, run="ÉTÉ", case="case-1") for usd in ("2", None, "3", "0")))
    listed = (await visit(site, address(run="ÉTÉ", sort="name"))).parts["cases"]
    assert re.findall(r"case-\S+", listed) == ["case-1", "case-2#2", "case-2#10", "case-10"]
    assert "case-" not in (found := await visit(site, address(run="ÉTÉ", find="éCL"))).parts["cases"]
    assert "Éclair" in found.parts["cases"] and "ÉTÉ" in (await visit(site, address(find="été"))).links
    assert {"all-failed", "all-refused"} < (await visit(site, address())).links.keys()

    case = await visit(site, address(run="ÉTÉ", case="case-1"))
    by_cost = await visit(site, case.links["Cost"].partition("#")[0])
    assert re.findall(r"\$\S+|unknown", by_cost.parts["calls"]) == ["$3.00", "$2.00", "unknown", "$0.00"]


async def test_totals_are_grouped_as_the_report_groups_them(site):
    await site.serve()
    await record(site, row(usd="1", key_name="ann", tags={"team": "t10"}), row("judge", "2", key_name="ann", model="j"))
    await record(site, row(usd=None, key_name="bo", tags={"team": "t2"}), row(usd="4", tags={"team": "t2"}))
    assert {"key", "model", "tag:team"} < set((await visit(site, address("totals"))).values_of("option", "value"))
    tables = {
        "key": r"ann 2 several lanes \$3.00 bo 1 1,000 .* unknown \(none\) .* \$4.00",
        "tag:team": r"t2 2 2,000 .* ≥ \$4.00 t10 .* \$1.00 \(none\) .* \$2.00",
        "model": r"j 1 .* \$2.00 m 3 .* ≥ \$5.00",
        "key, lane": r"ann agent .* \$1.00 ann judge .* \$2.00 bo agent .*",
    }
    for by, rows in tables.items():
        assert re.search(f"Cost {rows}$", (await visit(site, address("totals", by=by))).parts["group-table"]), by
    narrowed = await visit(site, address("totals", by="key", lane="judge"))
    assert re.search(r"Cost ann 1 [^$]* \$2.00$", narrowed.parts["group-table"])


async def test_a_bad_filter_keeps_the_form_with_what_was_typed(site):
    await site.serve()
    for view, query, status in (
        ("totals", {"since": "soon", "lane": "judge", "by": "key"}, 400),
        ("totals", {"run": "absent", "until": "1h"}, 404),
        ("", {"run": "r", "by": "colour"}, 400),
        ("scores", {"lane": "nobody", "find": "x"}, 400),
    ):
        page = await visit(site, address(view, **query), status)
        assert {attrs["name"]: attrs["value"] for _, attrs in page.elements if attrs.get("value")} == query


async def test_a_case_shows_its_calls_its_growing_input_and_why_it_was_expensive(site):
    await site.serve()
    turns = [row(run="r", case="costly", usage=Usage(1000 * turn, 0, None, 100), duration_ms=900) for turn in (1, 2, 3)]
    await record(site, *(row(run="r", case=case) for case in "abc"), *turns, refused("judge", run="r", case="costly"))
    await record(site, *(row("judge", run="r", case=case) for case in "abc"))
    page = await visit(site, address(run="r", case="costly"))
    assert "1.5× the median: agent had more turns (3 against 1), longer context" in page.parts["median"]
    assert [tip for tip in page.tooltips if "turn" in tip] == [f"agent, turn {n}: {n},000 tokens" for n in (1, 2, 3)]
    assert "12:00:00 budget exceeded, -" in page.tooltips


async def test_a_case_with_no_run_has_a_view_too(site):
    await site.serve()
    await record(site, row(case="lone"))
    assert "Calls in time" in (await visit(site, (await visit(site, "/lanemeter/totals")).links["lone"])).text


async def test_runs_are_plotted_by_one_lanes_cost_or_all_and_any_two_compared(site):
    await site.serve()
    for run, agent, judge, score in (("cheap", "1", "9", 0.5), ("good", "3", "1", 1), ("beaten", "4", "1", 0.5)):
        calls = [row(lane, usd, run=run, case=c) for lane, usd in (("agent", agent), ("judge", judge)) for c in "ab"]
        await record(site, *calls, reports=scored(run, a=score, b=score))
    await record(site, on_plan(run="plan", case="a"), row(run="unscored", case="a"), reports=scored("plan", a=1))
    page = await visit(site, address("scores", lane="agent"))
    assert "Costs count only agent" in page.text
    assert page.tooltips == ["good: 1 at $3.00 a case", "cheap: 0.5 at $1.00 a case", "beaten: 0.5 at $4.00 a case"]
    assert re.findall(r"(\w+) best", page.parts["ranking"]) == ["good", "cheap"]
    assert re.findall(r"(\w+) best", (await visit(site, address("scores"))).parts["ranking"]) == ["good"]
    compared = (await visit(site, address("compare", a="cheap", b="good"))).parts["comparison"]
    assert "Total $20.00 $8.00 -60.0%" in compared and "Score 0.5 1 +0.500" in compared
    assert "Total $2.00 $6.00" in (await visit(site, address("compare", a="cheap", b="good", lane="agent"))).text
    assert "Choose a baseline" in (await visit(site, address("compare", b="good"))).text


async def test_values_of_a_tag_are_plotted_and_compared(site):
    await site.serve()
    for value, usd, score in (("terse", "1", 0), ("careful", "2", 1)):
        await record(
            site,
            row(usd=usd, run=f"r-{value}", case="a", tags={"prompt": value}),
            reports=scored(f"r-{value}", a=score),
        )
    assert "value of prompt" in (await visit(site, "/lanemeter/scores")).text
    page = await visit(site, address("scores", tag="prompt"))
    assert page.tooltips == ["careful: 1 at $2.00 a case", "terse: 0 at $1.00 a case"]
    assert (
        "Total $1.00 $2.00 +100.0%"
        in (await visit(site, address("compare", tag="prompt", a="terse", b="careful"))).text
    )
    assert "No call of these runs has the tag" in (await visit(site, address("scores", tag="other"))).text
    await record(site, row(run="r-terse", case="a", tags={"prompt": "careful"}))
    page = await visit(site, address("scores", tag="prompt"))
    assert "none is marked as best" in page.text and "best" not in page.parts["ranking"]


@pytest.mark.parametrize("scores", [(0, 0), (-3, 1e308), (-1e308, 1e-300), (0.5, 87)])
async def test_any_scores_and_costs_can_be_plotted(site, scores):
    await site.serve()
    for run, usd, score in zip("xy", ("0.000000001", "90000") if scores[0] else "00", scores, strict=True):
        await record(site, row(usd=usd, run=run, case="a"), reports=scored(run, a=score))
    dots = [attrs for tag, attrs in (await visit(site, "/lanemeter/scores")).elements if tag == "circle"]
    assert len(dots) == 2 and all(0 <= float(dot[axis][:-1]) <= 100 for dot in dots for axis in ("cx", "cy"))


@pytest.mark.parametrize("name", NAMES)
async def test_names_stay_text_and_their_links_lead_to_them(site, name):
    await site.serve(budget(name, per="case", usd=1))
    labels = {"run": name, "case": name, "model": name, "tags": {name: name}}
    await record(site, row(**labels), refused("judge", budget=name, **labels), reports=scored(name, **{name: 1}))
    await record(site, row(run="other", case=name), reports=scored("other", **{name: 0}))
    runs = await visit(site, "/lanemeter/")
    run = await visit(site, runs.links[name])
    case = await visit(site, run.links[name])
    assert f"{name} / {name} cut short" in case.text
    others = [address("scores"), address("scores", tag=name), address("compare", a=name, b="other"), address(find=name)]
    for page in (runs, run, case, *[await visit(site, each) for each in others]):
        assert "img" not in page.tags
        assert all(target.startswith(("/lanemeter/", "#")) for target in page.links.values())
    assert "img" not in (await visit(site, address(run=name + "?"), 404)).tags


async def test_a_mistyped_run_or_case_suggests_real_ones(site):
    await site.serve()
    await record(site, row(run="nightly-7", case="retail-024"))
    for mistyped in (
        address(run="nightly7"),
        address(run="nigtly-7", case="x"),
        address("compare", a="nightly", b="x"),
    ):
        assert (await visit(site, mistyped, 404)).links["nightly-7"] == address(run="nightly-7")
    page = await visit(site, address(run="nightly-7", case="retail-24"), 404)
    assert "Calls in time" in (await visit(site, page.links["retail-024"])).text


async def test_a_bad_filter_gets_a_readable_error_and_other_clients_get_json(site):
    await site.serve()
    problems = {
        "?since=yesterday": "since: expected a date",
        "?lane=jugde": "unknown lane 'jugde'",
        "?runn=r": "unknown parameter 'runn'",
        "?run=a&run=b": "given more than once",
        "?run=": "run: expected",
        "?find=%00": "find: expected",
        "?page=0": "page: expected a number",
        "?reprice=maybe": "expected true or false",
        "totals?sort=price": "sort: expected one of cost",
        "totals?ending=done": "ending: expected one of finished",
        "scores?lane=nobody": "unknown lane",
    }
    for query, problem in problems.items():
        assert problem in (await visit(site, f"/lanemeter/{query}", 400)).text
        assert problem in (await site.get(f"/lanemeter/{query}")).error["message"]
    assert "no such view" in (await visit(site, "/lanemeter/a/b", 404)).text


async def test_the_released_filters_still_give_totals(site):
    await site.serve()
    await record(site, row(usd="1", run="r"), row("judge", "2", run="r"), row(usd="4", at="2026-04-01T00:00"))
    totals = {
        "lane=agent": "$5.00",
        "run=r&lane=judge": "$2.00",
        "since=2026-03-20": "$4.00",
        "until=2026-03-20": "$3.00",
    }
    for query, total in totals.items():
        assert (await visit(site, f"/lanemeter/?{query}")).parts["tiles"].startswith(f"Total {total} ")
    assert "Total $7.00" in (await visit(site, "/lanemeter/totals?since=&lane=")).text
    moved = await site.get("/run/r/lanemeter/", headers={"Accept": "text/html"})
    assert moved.headers["Location"] == address(run="r")


@pytest.mark.slow
async def test_every_view_draws_on_either_database_and_changes_nothing(site, ledger_url):
    await site.serve(f'ledger = "{ledger_url}"', budget(per="case", usd=1), budget("daily", per="day", usd=9))
    for run in "xy":
        report = CaseReport(run, "a", 2**60, "finished", 1, arm=run)
        await record(site, row(run=run, case="a", tags={"arm": run}), row(), reports=[report])
    ledger = site.proxy.ledger

    async def contents():
        return await site.rows(), ledger.reader.case_reports("x", "y"), ledger.reader.balances.runs()

    before = await contents()
    views = ("", "?find=X", "?run=x&reprice=1", "?run=x&case=a", "totals?since=2020-01-01", "scores?tag=arm")
    for view in (*views, "compare?a=x&b=y", "compare?a=x&b=y&tag=arm", "compare?a=x%09x&b=y%09y"):
        assert "$0.10" in (await visit(site, f"/lanemeter/{view}")).text
    assert await contents() == before


async def test_no_odd_value_of_any_parameter_breaks_a_view(site):
    await site.serve()
    await record(site, row(run="r", case="c", tags={"t": "v"}), reports=scored("r", c=1))
    for view, names in VIEWS.items():
        for name in names:
            for value in ("%00", "%ff%ed%a0%80", "%22'%25_%5C", "9" * 30):
                query = {"compare": {"a": "r", "b": "r"}, "": {"run": "r"}}.get(view, {}) | {name: value}
                target = f"{site.url}/lanemeter/{view}?" + "&".join(map("=".join, query.items()))
                async with site.http.get(URL(target, encoded=True), headers=BROWSER) as reply:
                    assert (reply.status < 500, reply.content_type) == (True, "text/html"), target


async def test_a_runs_score_is_the_same_on_the_plot_when_some_cases_made_no_call(site):
    await site.serve()
    await record(site, row(usd="1", run="r", case="a"), reports=scored("r", a=0, cached=1))
    assert "Score 0.5 1 of 2 solved" in (await visit(site, address(run="r"))).parts["tiles"]
    assert (await visit(site, "/lanemeter/scores")).tooltips == ["r: 0.5 at $1.00 a case"]


async def test_a_run_mistyped_in_the_totals_form_suggests_real_ones(site):
    await site.serve()
    await record(site, row(run="sonnet-nightly"))
    page = await visit(site, address("totals", since="7d", run="sonet"), 404)
    assert page.links["sonnet-nightly"] == address(run="sonnet-nightly")


async def test_each_case_that_its_own_budget_stopped_gets_a_command(site):
    await site.serve(budget(per="case", usd=0.1))
    for case in "aabb":
        await site.call(run="r", case=case)
    page = await visit(site, address(run="r"))
    assert re.findall(r"--case (\w+)", page.text) == ["a", "b"]


async def test_totals_give_no_advice_from_another_runs_balance(site):
    await site.serve(budget(per="run", usd=1))
    await record(site, row(usd="1", run="old", case="a"), refused(run="old", case="b", budget="cap"))
    await site.call(run="new")
    page = await visit(site, address("totals"))
    assert "Stopped: b" in page.text and "has enough now" not in page.text and "budget add" not in page.text


async def test_a_lane_of_unknown_cost_is_not_blank_in_where_the_money_went(site):
    await site.serve()
    await record(site, unmeasured(run="r"), row("judge", run="r"))
    assert "output unknown $0.10" in (await visit(site, address(run="r"))).parts["money"]
