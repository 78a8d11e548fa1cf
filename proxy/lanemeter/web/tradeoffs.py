"""The views that set runs or arms against each other: all on one plot, and any two side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanemeter.calls import Call
from lanemeter.errors import UserError
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import now_us
from lanemeter.ledger.selection import Selection
from lanemeter.reports import compare
from lanemeter.reports.compare import Comparison, Pair
from lanemeter.reports.context import Context, UnknownRun, select
from lanemeter.reports.intervals import IntervalRecord, excludes_zero
from lanemeter.reports.overview import read_overview
from lanemeter.reports.runs import newest_runs
from lanemeter.reports.scores import Scores, by_sample, score_label, scores_of
from lanemeter.reports.sides import Side, read_tag_values
from lanemeter.reports.tradeoffs import Candidate, best_tradeoffs, candidate_of
from lanemeter.text import plural
from lanemeter.web.plots import LaneColours, score_plot
from lanemeter.web.rendering import PageRequest, address, render

_ALL_LANES = "all"
_RECENT_RUNS = 200  # are searched for scores, and offered for comparing
_MAX_RUNS = 20  # on one plot, since all their calls are read
_MAX_ARMS = 50
_MAX_TAGS = 50


class _Candidates(NamedTuple):
    """Some scored runs, or the arms in them."""

    candidates: list[Candidate]
    tags: list[str]  # the names of the tags on those runs' calls
    arms_share_cases: bool = False  # if so, a case's one score cannot tell its arms apart


class _ComparisonRow(NamedTuple):
    kind: str  # lane, factor or sum
    label: str
    cells: Sequence[str]  # A, B, the change, and its interval
    tone: str = ""  # a class of the stylesheet


def draw_scores(context: Context, request: PageRequest) -> str:
    as_of_us = now_us()
    tag = request.get("tag").strip()
    typed_lane = request.get("lane") or "agent"
    lane = None if typed_lane == _ALL_LANES else select(context, lane=typed_lane).lane
    runs = _scored_runs(context, request)
    candidates, tags, arms_share_cases = _read_candidates(context, runs, tag, lane)

    ranked = sorted(candidates, key=_best_score_first)[:_MAX_ARMS]
    best = () if arms_share_cases else best_tradeoffs(ranked)
    scope = f"the latest {plural(len(runs), 'scored run')}"
    if len(ranked) < len(candidates):
        scope += f"; the {_MAX_ARMS} best of {len(candidates):,} arms"
    lanes = [*context.config.lane_names, lane or _ALL_LANES]
    return render(
        "scores.html",
        request,
        as_of_us=as_of_us,
        lane=lane or _ALL_LANES,
        lane_choices={name: name for name in lanes} | {_ALL_LANES: "all lanes"},
        tag=tag,
        tag_choices={"": "run"} | {name: f"value of {name}" for name in (*tags, tag) if name},
        scope=scope,
        arms_share_cases=arms_share_cases,
        ranked=ranked,
        best={each.name for each in best},
        plot=score_plot(ranked, best, lambda name: None if tag else address(run=name)),
    )


def _scored_runs(context: Context, request: PageRequest) -> dict[str, Scores]:
    """Return the scores of the latest scored runs whose names contain the `find` parameter."""
    recent = newest_runs(context.ledger, _RECENT_RUNS, search=request.get("find").strip())
    scored = [(run.name, run.scores) for run in recent if run.name and run.scores.scored]
    return dict(scored[:_MAX_RUNS])


def _read_candidates(
    context: Context, runs: dict[str, Scores], tag: str, lane: str | None
) -> _Candidates:
    """Return a candidate for each run or, given a tag, for each of its values in those runs."""
    tags: set[str] = set()

    def note_tags(call: Call) -> None:
        if len(tags) < _MAX_TAGS:
            tags.update(call.tags)

    if tag and runs:
        arms = read_tag_values(context, tag, Selection(runs=tuple(runs)), observers=[note_tags])
        candidates = [
            candidate_of(value, arm.cases, lane, _scores_of(arm), arm.bypassed)
            for value, arm in arms.items()
        ]
        ids = [case_id for arm in arms.values() for case_id in arm.cases.by_key]
        return _Candidates(candidates, sorted(tags), arms_share_cases=len(set(ids)) < len(ids))

    candidates = []
    for run, scores in runs.items():
        overview = read_overview(context, Selection(run=run), observers=[note_tags])
        bypassed = overview.totals.total.bypassed
        candidates.append(candidate_of(run, overview.cases, lane, scores, bypassed))
    return _Candidates(candidates, sorted(tags))


def _scores_of(side: Side) -> Scores:
    samples = by_sample((case.sample, case.score) for case in side.trials)
    return scores_of(Counter(samples.values()), is_complete=side.score_is_complete)


def _best_score_first(candidate: Candidate) -> tuple[bool, float, int]:
    cost, score = candidate.cost_and_score
    return candidate.scores.mean is None, -score, cost


def draw_comparison(context: Context, request: PageRequest) -> str:
    as_of_us = now_us()
    a = request.get("a").strip()
    b = request.get("b").strip()
    tag = request.get("tag").strip()
    runs = _scored_runs(context, request) if tag else {}
    if tag:
        arms = _read_candidates(context, runs, tag, lane=None).candidates
        names = [arm.name for arm in arms[:_RECENT_RUNS]]
    else:
        names = [run.name for run in newest_runs(context.ledger, _RECENT_RUNS) if run.name]

    comparison = None
    problem = ""
    if a and b:
        try:
            comparison = compare.compare(context, a, b, tag=tag or None, runs=tuple(runs) or None)
        except (UnknownRun, LedgerError):
            raise
        except UserError as error:  # such as no case in common: the form stays, to choose again
            problem = str(error)
    return render(
        "compare.html",
        request,
        as_of_us=as_of_us if comparison else None,  # an empty form is not refreshed
        colours=LaneColours(context.config.lane_names),
        tag=tag,
        names=[name for name in (*names, a, b) if name],
        a=a or next((name for name in names if name != b), ""),
        b=b,
        problem=problem,
        comparison=comparison,
        rows=list(_rows(comparison)) if comparison else [],
        conclusion=compare.conclusion(comparison.record) if comparison else [],
    )


def _rows(comparison: Comparison) -> Iterator[_ComparisonRow]:
    total = comparison.total
    yield _cost_row("sum", "Total", total)
    score = comparison.record["score"]
    if score:
        tone = _tone(score["change_interval"], rise="good", fall="bad")
        label = score_label(is_complete=comparison.record["total"]["score_is_complete"])
        yield _ComparisonRow("sum", label, compare.score_cells(score), tone)
    for lane, pair in comparison.lanes.items():
        yield _cost_row("lane", lane, pair)
        for label, *cells in compare.factor_rows(pair):
            yield _ComparisonRow("factor", label, cells)


def _cost_row(kind: str, label: str, pair: Pair) -> _ComparisonRow:
    tone = _tone(pair.interval, rise="bad", fall="good")
    return _ComparisonRow(kind, label, compare.cost_cells(pair), tone)


def _tone(interval: IntervalRecord | None, *, rise: str, fall: str) -> str:
    if interval is None or not excludes_zero(interval):
        return ""
    return rise if interval["low"] > 0 else fall
