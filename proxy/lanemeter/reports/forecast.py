"""`lanemeter forecast`: what a sweep will cost, from a pilot's whole cases, and budgets to set."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from typing import Annotated, NamedTuple, TypedDict

from rich.console import RenderableType

from lanemeter.budgets.whole_cases import CaseForecast, CaseUsage
from lanemeter.calls import BATCH_API, STANDARD_LANES
from lanemeter.errors import UserError
from lanemeter.ledger.reader import LedgerReader
from lanemeter.ledger.selection import Selection
from lanemeter.money import round_up
from lanemeter.reports import terminal
from lanemeter.reports.cases import Case, Cases
from lanemeter.reports.context import Context, known_run
from lanemeter.reports.formatting import NO_CALLS, dollars, show_cost, show_dollars
from lanemeter.reports.intervals import Estimate, estimate
from lanemeter.reports.options import Argument, Option, TableOrJson
from lanemeter.reports.overview import Overview, read_overview
from lanemeter.reports.tally import Figure, Tally, total_of
from lanemeter.text import plural

ENOUGH_CASES = 30
MAX_CASES = 10**9


class EstimateRecord(TypedDict):
    per_case_usd: Decimal | None
    expected_usd: Decimal | None
    low_usd: Decimal | None
    high_usd: Decimal | None
    budget_usd: Decimal | None
    cost_is_complete: bool


class LaneEstimateRecord(EstimateRecord):
    lane: str


class PilotRecord(TypedDict):
    run: str
    used: int
    cut_short: int
    unknown: int


class ForecastRecord(TypedDict):
    cases: int
    pilot: PilotRecord
    lanes: list[LaneEstimateRecord]
    total: EstimateRecord
    warnings: list[str]


class Forecast(NamedTuple):
    """The record, and the calls that it rests on, which tell the table why a cost is zero."""

    record: ForecastRecord
    lanes: dict[str, Tally]
    total: Tally


def forecast(context: Context, run: str, *, cases: int) -> Forecast:
    """Return what that many more cases will cost, going by the pilot `run`."""
    run = known_run(context.ledger, run)
    if not 1 <= cases <= MAX_CASES:
        raise UserError(f"cases: expected a number from 1 to {MAX_CASES:,}, got {cases}")
    overview = read_overview(context, Selection(run=run))
    pilot = overview.cases
    whole = [case for case in pilot if case.is_whole]
    pilot_record = _pilot_record(run, pilot, len(whole))
    at_once = _peak_concurrency(context.ledger, run)

    def estimate_record(basis: Tally, costs: Sequence[float], lanes: list[str]) -> EstimateRecord:
        # At some moment of a long sweep, every call in flight is in the same lane.
        holds = at_once * overview.largest_hold("usd", lanes)
        headroom = max(holds, reserve_for(costs, at_once=max(1, at_once)))
        return _estimate_record(estimate(costs, cases), basis.cost, headroom)

    lanes = list(overview.totals.lanes)
    costs = {lane: _costs(pilot, whole, lane) for lane in lanes}
    bases = {lane: _basis(pilot, whole, lane) for lane in lanes}
    total_costs = [sum(parts) for parts in zip(*costs.values(), strict=True)]
    total = total_of(bases.values())
    total.bypassed = overview.totals.total.bypassed
    record: ForecastRecord = {
        "cases": cases,
        "pilot": pilot_record,
        "lanes": [
            {"lane": lane, **estimate_record(bases[lane], costs[lane], [lane])} for lane in lanes
        ],
        "total": estimate_record(total, total_costs, lanes),
        "warnings": _warnings(pilot_record, overview),
    }
    return Forecast(record, bases, total)


def command(
    context: Context,
    run: Annotated[str, Argument("RUN", "The pilot.")],
    cases: Annotated[int, Option("N", "How many cases the sweep will run.")],
    form: TableOrJson = "table",
) -> None:
    """Predict a sweep's cost from a pilot, with a 90% interval and the budgets to set."""
    result = forecast(context, run, cases=cases)
    if form == "json":
        terminal.print_json(result.record)
    else:
        terminal.show(*_table(result))


def reserve_for(uses: Sequence[float], *, at_once: int) -> int:
    """Return what a budget must have left for its last cases to start, going by earlier cases."""
    finished = CaseUsage.of([round(each) for each in uses], calls=len(uses))
    return CaseForecast(finished, running=CaseUsage(cases=at_once - 1)).reserve(hold=0)


def _pilot_record(run: str, pilot: Cases, whole: int) -> PilotRecord:
    """Count the pilot's cases. Raise UserError if too few are whole."""
    if not pilot.by_key:
        raise UserError(
            "the pilot's calls have no case ids. Send X-Eval-Case, or put /case/ID in the base URL."
        )
    cut_short = sum(not case.is_uninterrupted and case.ending != "running" for case in pilot)
    unknown = len(pilot) - whole - cut_short
    if whole < 2:
        raise UserError(
            f"a forecast needs two whole cases, and the pilot has {whole}: "
            f"{cut_short:,} cut short, {unknown:,} of unknown cost. "
            "`lanemeter cases` shows how each ended."
        )
    return {"run": run, "used": whole, "cut_short": cut_short, "unknown": unknown}


def _peak_concurrency(ledger: LedgerReader, run: str) -> int:
    """Return the most calls of a run that were in flight at once."""
    peak = 0
    ends_us: list[int] = []  # a heap, of the calls in flight
    for row in chain.from_iterable(ledger.call_rows(Selection(run=run))):
        if row.kind.outcome == "refused" or row.kind.api == BATCH_API:
            continue
        while ends_us and ends_us[0] <= row.started_us:
            heapq.heappop(ends_us)
        heapq.heappush(ends_us, row.ended_us)
        peak = max(peak, len(ends_us))
    return peak


def _costs(pilot: Cases, whole: Sequence[Case], lane: str) -> list[float]:
    """Return each whole case's cost in a lane, with a share of the calls that have no case id."""
    without_case = pilot.without_case.get(lane, Tally()).known_nanousd
    spent = sum(case.known_nanousd for case in pilot)
    costs = []
    for case in whole:
        share = case.last_nanousd() / spent if spent else 1 / len(pilot)
        costs.append(case.last_nanousd(lane) + without_case * share)
    return costs


def _basis(pilot: Cases, whole: Sequence[Case], lane: str) -> Tally:
    """Return the calls that a lane's forecast rests on."""
    tally = total_of(case.last_attempt.get(lane, Tally()) for case in whole)
    tally.merge(pilot.without_case.get(lane, Tally()))
    if tally.calls == tally.failed:  # it served no whole case, which does not make it free
        tally.unmeasured += 1
    return tally


def _estimate_record(nanousd: Estimate, pilot_cost: Figure, headroom: int) -> EstimateRecord:
    """Return a lane's record. `headroom` is what its budget needs at the end, and never spends."""
    is_known = pilot_cost.known is not None
    budget = round_up(nanousd.high + headroom) if pilot_cost.is_exact else 0
    return {
        "per_case_usd": dollars(nanousd.per_case if is_known else None),
        "expected_usd": dollars(nanousd.expected if is_known else None),
        "low_usd": dollars(nanousd.low if is_known else None),
        "high_usd": dollars(nanousd.high if pilot_cost.is_exact else None),
        "budget_usd": dollars(budget or None),
        "cost_is_complete": pilot_cost.is_exact,
    }


def _warnings(pilot: PilotRecord, overview: Overview) -> list[str]:
    warnings = []
    without_case = total_of(overview.cases.without_case.values())
    if pilot["used"] < ENOUGH_CASES:
        size = f"it has {pilot['used']} whole cases, under {ENOUGH_CASES}"
        warnings.append(f"The pilot is too small to trust the interval: {size}.")
    if pilot["cut_short"] or pilot["unknown"]:
        warnings.append(
            "Cases that are left out are often the most expensive, so the forecast may be low."
        )
    if overview.totals.total.bypassed:
        warnings.append("Some of the pilot's calls bypassed the proxy, so the forecast is low.")
    if without_case.calls:
        calls = plural(without_case.calls, "call")
        warnings.append(f"The cost of {calls} with no case id was shared out over the cases.")
    if without_case.refused or without_case.unknown:
        warnings.append(
            "Some calls with no case id were refused or have unknown cost, so the forecast is low."
        )
    return warnings


def _table(result: Forecast) -> list[RenderableType]:
    record = result.record
    pilot = record["pilot"]
    cells = {lane: ["", NO_CALLS, ""] for lane in STANDARD_LANES}
    cells |= {lane["lane"]: _cells(lane, result.lanes[lane["lane"]]) for lane in record["lanes"]}
    table = terminal.table(
        names=["Lane"],
        figures=["Per case", "Expected", "90% interval"],
        rows=[[lane, *own] for lane, own in cells.items()],
        total=["Total", *_cells(record["total"], result.total)],
    )
    source = f"{plural(pilot['used'], 'whole case')} of run {pilot['run']}"
    left_out = f"Left out: {pilot['cut_short']:,} cut short, {pilot['unknown']:,} of unknown cost."
    return terminal.paragraphs(
        [f"{plural(record['cases'], 'case')}, from {source}"],
        [table],
        [left_out, *(terminal.text(warning, "yellow") for warning in record["warnings"])],
        _budget_flags(record["lanes"]),
    )


def _cells(lane: EstimateRecord, basis: Tally) -> list[str]:
    if not basis.known_nanousd:
        return ["", "unknown" if basis.unknown else show_cost(basis), ""]
    is_complete = lane["cost_is_complete"]
    interval = f"{show_dollars(lane['low_usd'])} to {show_dollars(lane['high_usd'])}"
    return [
        show_dollars(lane["per_case_usd"], is_complete=is_complete),
        show_dollars(lane["expected_usd"], is_complete=is_complete),
        interval if is_complete else "unknown",
    ]


def _budget_flags(lanes: Iterable[LaneEstimateRecord]) -> Iterator[RenderableType]:
    flags = [
        f"--budget {lane['lane']}={lane['budget_usd']:f}/run"
        for lane in lanes
        if lane["budget_usd"]
    ]
    if flags:
        yield "Budgets to set: the top of each interval, with room for holds and the last cases:"
        yield terminal.to_paste(" ".join(flags))
