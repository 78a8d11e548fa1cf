import asyncio
from collections import Counter

import pytest

from lanemeter.budgets.balances import TOTAL, Balance
from lanemeter.budgets.limits import Budget, BudgetStatus
from lanemeter.calls import SECOND_US
from lanemeter.reports import terminal
from lanemeter.reports.tally import lane_tallies
from lanemeter.reports.watch import Sample, frame
from rig import CENT, budget, eventually


def squeezed(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def status(cents, unknown=0):
    balance = Balance(cost_nanousd=cents * CENT, calls=max(1, unknown), unknown=unknown)
    return BudgetStatus(Budget("cap", {"usd": 1000 * CENT}), TOTAL, "usd", 1000 * CENT, balance, blocks=True)


def sample(seconds, bar):
    return Sample(
        at_us=seconds * SECOND_US,
        lanes=lane_tallies({"agent": bar.balance}),
        waiting=Counter(),
        pauses=[],
        fullest=[bar],
        spent={bar.key: bar.spent},
    )


@pytest.mark.slow
async def test_watch_shows_another_process_at_work_in_80_columns(site, stand_in):
    await site.serve(budget("judge-per-run", lane="judge", per="run", usd=0.2))
    await site.call(lane="judge", run="r")
    stand_in.released.clear()
    calls = asyncio.create_task(site.statuses(3, lane="judge", run="r"))

    async def recorded():
        return (site.proxy.ledger.reader.waiting())["judge"] == 2

    await eventually(recorded)
    site.env["COLUMNS"] = "80"
    _, output, _ = await site.cli("watch", "--run", "r")
    stand_in.released.set()
    await calls
    assert "judge 1 1 2 0 ≥ $0.10 -" in squeezed(output)
    assert "agent 0 0 0 0 no calls seen -" in squeezed(output)
    assert "judge-per-run ██████▒▒▒▒▒▒ 50% $0.10 $0.20 -" in squeezed(output)


def test_the_burn_rate_says_how_long_a_budget_lasts(capsys):
    terminal.show(frame([sample(0, status(100)), sample(30, status(200))], None, "l.db"))
    lines = squeezed(capsys.readouterr().out)
    assert "agent 1 0 0 0 $2.00 $2.00" in lines
    assert "cap ███········· 20% $2.00 $10.00 4 min" in lines


def test_calls_of_unknown_cost_do_not_burn_at_zero(capsys):
    terminal.show(frame([sample(0, status(0, unknown=1)), sample(30, status(0, unknown=2))], None, "l.db"))
    assert "agent 2 0 0 0 unknown unknown" in squeezed(capsys.readouterr().out)


def test_the_mark_on_an_estimated_spend_is_explained(capsys):
    terminal.show(frame([sample(0, status(100, unknown=1))], None, "l.db"))
    assert "~$1.00 $10.00 - ~ includes estimates" in " ".join(capsys.readouterr().out.split())
