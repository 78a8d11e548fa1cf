"""The view of two runs, arms or values of a tag, side by side, with the samples that moved."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanemeter.cases import show_case
from lanemeter.errors import UserError
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import now_us
from lanemeter.ledger.selection import Selection
from lanemeter.reports import compare
from lanemeter.reports.cases import Case
from lanemeter.reports.compare import Comparison, MovedRecord
from lanemeter.reports.context import Context, UnknownRun
from lanemeter.reports.formatting import show_arm
from lanemeter.reports.intervals import IntervalRecord, excludes_zero
from lanemeter.reports.runs import newest_runs
from lanemeter.reports.sides import Match, Pair, SampleKey
from lanemeter.text import natural_order
from lanemeter.web.plots import LaneColours
from lanemeter.web.rendering import (
    MAX_ARMS,
    Page,
    PageRequest,
    page_of,
    parse_side,
    render,
    side_parameter,
)
from lanemeter.web.tradeoffs import MAX_RUNS, RECENT_RUNS, chosen_lane, lane_choices, scored_runs

_MAX_SCORE_NAMES = 50


class _Row(NamedTuple):
    kind: str  # sum, lane or factor
    label: str
    cells: Sequence[str]  # A, B, the change, and its interval
    tone: str = ""  # a class of the stylesheet


class _MovedRow(NamedTuple):
    """A sample that moved, and the cases that were compared on each side."""

    moved: MovedRecord
    cells: Sequence[str]  # A, B and the change
    a: list[Case]
    b: list[Case]


def draw_comparison(context: Context, request: PageRequest) -> str:
    as_of_us = now_us()
    page_number = request.page_number()
    tag = request.get("tag").strip()
    score = request.get("score").strip()
    lane = chosen_lane(context, request)
    typed = [request.get("a"), request.get("b")]
    sides = [(text.strip(), None) if tag else parse_side(text) for text in typed]
    (a, arm_a), (b, arm_b) = sides
    runs = (tuple(scored_runs(context, request)) or None) if tag else None

    comparison = None
    problem = ""
    if a and b:
        try:
            comparison = compare.compare(
                context,
                a,
                b,
                tag=tag or None,
                runs=runs,
                arms=() if tag else (arm_a, arm_b),
                lane=lane,
                score=score or None,
            )
        except (UnknownRun, LedgerError):
            raise
        except UserError as error:  # such as no case in common: the form stays, to choose again
            problem = str(error)

    offered = _tag_values(context, tag, runs) if tag else _runs_and_arms(context, {a, b} - {""})
    choices = {side_parameter(*side): _show_side(*side) for side in (*offered, *sides) if side[0]}
    chosen_a, chosen_b = (side_parameter(*side) for side in sides)
    score_names = [*(_score_names(comparison.match) if comparison else ()), score]
    return render(
        "compare.html",
        request,
        as_of_us=as_of_us if comparison else None,  # an empty form is not refreshed
        colours=LaneColours(context.config.lane_names),
        tag=tag,
        sides=sides,
        choices=choices,
        a=chosen_a or next((each for each in choices if parse_side(each)[0] != b), ""),
        b=chosen_b,
        score=score,
        score_choices={"": "headline"} | {name: name for name in score_names if name},
        lane=lane,
        lane_choices=lane_choices(context, lane),
        problem=problem,
        comparison=comparison,
        rows=list(_rows(comparison)) if comparison else [],
        moved=_moved_page(comparison, page_number) if comparison else None,
        conclusion=compare.conclusion(comparison.record) if comparison else [],
        moved_summary=compare.moved_summary,
    )


# What the form offers


def _runs_and_arms(context: Context, chosen: set[str]) -> Iterator[tuple[str, str | None]]:
    """Yield the recent runs, each followed by its arms if it has several."""
    recent = newest_runs(context.ledger, RECENT_RUNS)
    with_arms = [run.name for run in recent if run.name and run.scores.arms > 1][:MAX_RUNS]
    arms = context.ledger.arms({*chosen, *with_arms})
    for run in dict.fromkeys([*(run.name for run in recent if run.name), *sorted(chosen)]):
        yield run, None
        if len(arms.get(run, ())) > 1:
            yield from ((run, arm) for arm in arms[run][:MAX_ARMS] if arm)


def _tag_values(
    context: Context, tag: str, runs: tuple[str, ...] | None
) -> Iterator[tuple[str, str | None]]:
    sums = context.ledger.sums(Selection(runs=runs or ()), by=(f"tag:{tag}",))
    values = {str(calls.key[0]) for calls in sums if calls.key[0]}
    return ((value, None) for value in sorted(values, key=natural_order)[:RECENT_RUNS])


def _show_side(name: str, arm: str | None) -> str:
    return name if arm is None else show_case(name, show_arm(arm))


def _score_names(match: Match) -> list[str]:
    names = {name for half in match.halves for case in half.side.trials for name in case.scores}
    return sorted(names)[:_MAX_SCORE_NAMES]


# The tables


def _rows(comparison: Comparison) -> Iterator[_Row]:
    record = comparison.record
    yield _cost_row("sum", "Total", comparison.total)
    yield from _factor_rows(compare.per_solved_rows(record))
    for label, score in compare.labelled_scores(record)[:MAX_ARMS]:
        tone = _tone(score["change_interval"], rise="good", fall="bad")
        yield _Row("sum", label, compare.score_cells(score), tone)
        yield from _factor_rows(compare.pass_k_rows(score))
    for lane, pair in comparison.lanes.items():
        yield _cost_row("lane", lane, pair)
        yield from _factor_rows(compare.factor_rows(pair))


def _cost_row(kind: str, label: str, pair: Pair) -> _Row:
    tone = _tone(pair.interval, rise="bad", fall="good")
    return _Row(kind, label, compare.cost_cells(pair), tone)


def _factor_rows(rows: Iterator[list[str]]) -> Iterator[_Row]:
    return (_Row("factor", label.strip(), cells) for label, *cells in rows)


def _tone(interval: IntervalRecord | None, *, rise: str, fall: str) -> str:
    if interval is None or not excludes_zero(interval):
        return ""
    return rise if interval["low"] > 0 else fall


def _moved_page(comparison: Comparison, number: int) -> Page[_MovedRow]:
    def row(moved: MovedRecord) -> _MovedRow:
        key = SampleKey(moved["sample"], moved["arm"] or "")
        a, b = (
            sorted(half.compared([key]), key=lambda case: case.trial)
            for half in comparison.match.halves
        )
        return _MovedRow(moved, compare.change_cells(moved["a"], moved["b"]), a, b)

    page = page_of(comparison.record["moved"], number)
    return Page(list(map(row, page.rows)), page.number, page.has_more, page.total)
