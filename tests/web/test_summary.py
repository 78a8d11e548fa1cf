"""The saved report."""

import re

import pytest

from lanemeter.config.loading import load_config
from lanemeter.ledger.selection import Selection
from lanemeter.reports.context import open_context
from lanemeter.web import summary
from reports.calls import refused, row, unmeasured
from rig import budget
from web.markup import Shown, record, visit


async def saved(site, *flags):
    status, output, errors = await site.cli("report", "--format", "html", *flags)
    assert status == 0, errors
    return Shown(output)


async def test_a_saved_report_is_the_served_view_with_nothing_to_run_follow_or_fetch(site):
    await site.serve(budget("sweep", per="run", usd=8))
    await record(site, *(row(usd=usd, run="r", case=case) for case, usd in zip("abcd", "1232", strict=True)))
    await record(site, refused("judge", run="r", case="c", budget="sweep"), unmeasured(run="r", case="d"))
    for flags, address in ((["--run", "r"], "/lanemeter/?run=r"), ([], "/lanemeter/totals")):
        report, served = await saved(site, *flags), await visit(site, address)
        assert report.tags.isdisjoint({"script", "a", "form", "img", "iframe"})
        for part in ("tiles", "budgets", "per-case", "group-table"):
            assert report.parts[part] == served.parts[part]
        for words in (
            "Total ≥ $8.00",
            "synthetic_user no calls seen",
            "1 judge call refused by budget sweep: it had too little left. Stopped: c",
            "1 call of unknown cost: no final usage arrived.",
            "~$8.50 of $8.00",
            "max ≥ $3.00",
        ):
            assert words in report.text


async def test_a_saved_report_lists_every_stopped_case_however_cheap(site):
    await site.serve()
    await record(site, *(row(usd="1", run="r", case=f"whole-{number}") for number in range(25)))
    for number in range(12):
        await record(site, row(run="r", case=f"cut-{number}"), refused(run="r", case=f"cut-{number}"))
    await record(site, refused(run="r", case="last"))
    with open_context(load_config(site.config)) as context:
        listed = Shown(summary.saved_report(context, Selection(run="r"), None)).parts["cases"]
    assert (listed.count("whole-"), listed.count("cut-")) == (20, 12)
    assert "last never started" in listed and "33 of 38 cases" in listed


async def test_a_saved_report_says_when_it_is_repriced_or_empty(site):
    await site.serve()
    await record(site, row(run="r"))
    assert "Re-priced at today's prices" in (await saved(site, "--reprice")).text
    assert "No calls seen" in (await saved(site, "--run", "other")).text


@pytest.mark.parametrize("last", ["2026-03-15T12:00:20", "2026-03-15T19:07", "2026-04-30T01:00", "2031-01-01T00:00"])
async def test_the_bars_add_up_to_the_total_over_any_span(site, last):
    await site.serve()
    await record(site, row(usd="1"), row(usd="2", at="2026-03-15T12:00:07"), row("judge", "4", at=last))
    page = await visit(site, "/lanemeter/totals")
    assert sum(map(float, re.findall(r"\$([\d.]+)", " ".join(page.tooltips)))) == 7
    assert all(0 <= float(attrs["x"][:-1]) < 100 for tag, attrs in page.elements if tag == "rect" and "x" in attrs)


async def test_a_huge_ledger_keeps_its_total_and_says_which_cases_it_shows(site, monkeypatch):
    monkeypatch.setattr(summary, "MAX_CASES", 3)
    await site.serve()
    await record(site, *(row(usd="1", case=case) for case in "abcde"))
    with open_context(load_config(site.config)) as context:
        page = summary.saved_report(context, Selection(), None)
    assert "$5.00" in page and "3 finished; the latest only" in " ".join(page.split())
