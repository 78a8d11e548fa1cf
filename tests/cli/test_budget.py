import asyncio
import json
import shlex
from pathlib import Path

import pytest

from lanemeter.config.loading import flag_budgets
from lanemeter.ledger.ledger import open_ledger
from reports.calls import row
from rig import budget, eventually


@pytest.mark.parametrize("per", ["case", *(pytest.param(per, marks=pytest.mark.slow) for per in ("run", "day"))])
@pytest.mark.slow
async def test_a_pause_is_shown_and_the_command_shown_resumes_it(site, per):
    await site.serve(budget("it's", per=per, usd=0.1, on_empty="pause"))
    ids = {"run": "my run", "case": "-a $b"}
    await site.call(**ids)
    paused = asyncio.create_task(site.call(**ids))
    [pause] = await eventually(site.proxy.ledger.reader.pauses)
    site.env["COLUMNS"] = "60"
    for words in [["budget", "list"], ["receipt", "my run"]] + [["watch"]] * (per == "run"):
        _, output, _ = await site.cli(*words)
        assert "Paused by budget it's in run my run, with 1 call waiting." in " ".join(output.split())
        assert f"  {pause.command}" in output.splitlines()
    _, output, _ = await site.cli("budget", "list", "--format", "json")
    [listed] = json.loads(output)["pauses"]
    status, output, errors = await site.cli(*shlex.split(listed["command"])[1:])
    assert status == 0 and "Paused calls go on" in " ".join(output.split()), errors
    assert (await paused).status == 200
    await site.proxy.drain(0)  # as `run` does before its receipt
    assert site.proxy.ledger.reader.pauses() == []


def test_the_table_keeps_to_the_last_day_of_calls_and_json_has_every_bucket(cli, fill):
    Path("lanemeter.toml").write_text(budget(per="run", usd=1))
    fill(row(run="old", at="2026-03-01T00:00"), row(run="new"))
    assert "cap old" not in cli("budget", "list").words
    assert "cap new $1.00 $0.10 $0.00 $0.90" in cli("budget", "list").words
    assert "cap old" in cli("budget", "list", "--since", "2026-01-01").words
    assert {each["run"] for each in cli("budget", "list", "--format", "json").json["budgets"]} == {"old", "new"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["typo", "1"], "no budget 'typo' (known: cap)"),
        (["cap", "1"], "say which with --run"),
        (["cap", "1", "--run", "r", "--case", "c"], "no bucket for one case"),
        (["cap", "0", "--run", "r"], "cannot be zero"),
        (["cap", "-0.5", "--run", "r"], "only a top-up can be taken back"),
        (["cap", "1e9", "--run", "r"], "a limit cannot pass"),
        (["cap", "5calls", "--run", "r"], "limits usd, not calls"),
    ],
)
def test_a_top_up_that_would_miss_its_bucket_is_an_error(cli, fill, words, message):
    Path("lanemeter.toml").write_text(budget(per="run", usd=1))
    fill(row(run="r"))
    result = cli("budget", "add", *words)
    assert result.code == 2 and message in result.err
    assert cli("budget", "list", "--format", "json").json["budgets"][0]["limit"] == "1"


@pytest.mark.parametrize("per", ["run", "day", "total"])
def test_a_top_up_reaches_one_runs_flag_and_can_be_taken_back(cli, per):
    async def start_runs():
        async with open_ledger("lanemeter.db", create=True) as ledger:
            for run in "ab":
                await ledger.join(run, run, [entry.rule(60, run) for entry in flag_budgets([f"all=1/{per}"], "run")])

    def limits():
        listed = (cli("budget", "list", "--run", run, "--format", "json").json["budgets"] for run in "ab")
        return [each["limit"] for [each] in listed]

    asyncio.run(start_runs())
    name = "cli:all-total" if per == "total" else f"cli:all-per-{per}"
    assert "name one with --run" in cli("budget", "add", name, "5").err
    for amount, code, limit in [("5", 0, "6"), ("-$2", 0, "4"), ("-4", 2, "4"), ("-3", 0, "1")]:
        assert (cli("budget", "add", name, amount, "--run", "a").code, limits()) == (code, [limit, "1"])


def test_a_top_up_with_no_run_reaches_a_serves_flag_though_a_run_has_the_same(cli):
    async def start():
        async with open_ledger("lanemeter.db", create=True) as ledger:
            for run in (None, "a"):
                await ledger.join(f"{run}", run, [entry.rule(60, run) for entry in flag_budgets(["all=1/day"], "run")])

    asyncio.run(start())
    assert cli("budget", "add", "cli:all-per-day", "5").code == 0
    listed = cli("budget", "list", "--format", "json").json["budgets"]
    assert {each["run"]: each["limit"] for each in listed} == {None: "6", "a": "1"}
