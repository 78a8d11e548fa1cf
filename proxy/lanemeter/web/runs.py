"""The list of runs, newest first. Its figures come from balances and scores."""

from lanemeter.calls import lane_order
from lanemeter.ledger.ledger import now_us
from lanemeter.reports.budgets import read_top_ups, shared_statuses
from lanemeter.reports.context import Context
from lanemeter.reports.runs import newest_runs, states_of, unnamed_run
from lanemeter.web.notices import pause_notices
from lanemeter.web.plots import LaneColours
from lanemeter.web.rendering import PAGE_SIZE, Page, PageRequest, offset_of, render


def draw_runs(context: Context, request: PageRequest) -> str:
    page_number = request.page_number()
    as_of_us = now_us()
    find = request.get("find").strip()
    found = newest_runs(context.ledger, PAGE_SIZE + 1, offset_of(page_number), find)
    runs = found[:PAGE_SIZE]
    pauses = context.ledger.pauses()
    budgets = [
        each for each in context.ledger.budgets(context.config.budget_rules()) if not each.run
    ]
    statuses = shared_statuses(context.ledger, budgets, as_of_us)
    return render(
        "runs.html",
        request,
        as_of_us=as_of_us,
        colours=LaneColours(context.config.lane_names),
        configured_lanes=context.config.lane_names,
        notices=pause_notices(context.ledger, pauses),
        budgets=statuses,
        top_ups=read_top_ups(context.ledger, statuses),
        runs=Page(runs, page_number, has_more=len(found) > PAGE_SIZE),
        unnamed=None if find else unnamed_run(context.ledger),
        states=states_of(context.ledger, runs),
        lanes=sorted({lane for run in runs for lane in run.lanes}, key=lane_order),
        max_nanousd=max((run.total.known_nanousd for run in runs), default=0),
    )
