"""`lanemeter compare`: two runs, two arms, or two values of a tag, in cost and score.

A is the baseline. `sides` matches their cases by sample, and each interval takes a sample's trials
as one observation. `thresholds` says whether B passes, or `early_verdict` if it was stopped early.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import cycle, groupby
from typing import Annotated, Generic, NamedTuple, TypedDict, TypeVar

from rich.console import RenderableType

from lanemeter.calls import lane_order
from lanemeter.cases import TrialScores, show_case
from lanemeter.errors import UserError
from lanemeter.money import show_usd
from lanemeter.reports import terminal
from lanemeter.reports.cases import cost_of_earlier_attempts
from lanemeter.reports.context import Context, known_run, select
from lanemeter.reports.early_verdict import EarlyVerdict, early_verdict
from lanemeter.reports.formatting import (
    MAX_LISTED,
    CostRecord,
    UsageRecord,
    cost_record,
    dollars,
    show_arm,
    show_cost,
    show_count,
    show_dollars,
    show_figure,
    show_score,
    show_share,
    usage_record,
)
from lanemeter.reports.intervals import (
    CONFIDENCE,
    IntervalRecord,
    cost_interval,
    excludes_zero,
    score_interval,
)
from lanemeter.reports.options import (
    SOLVED_AT,
    Argument,
    LaneFilter,
    Option,
    SolvedAtOption,
    TableJsonOrMarkdown,
    check_solved_at,
    parse_name,
)
from lanemeter.reports.scores import (
    change_in_score,
    count_solved,
    mean_of,
    pass_k,
    score_label,
    show_coverage,
)
from lanemeter.reports.sides import Half, Match, Pair, SampleKey, read_run, read_tag_sides
from lanemeter.reports.tally import Tally, total_of
from lanemeter.reports.thresholds import (
    FailAboveOption,
    FailScoreBelowOption,
    Thresholds,
    find_failures,
    parse_thresholds,
    verdict_lines,
)
from lanemeter.text import natural_order, plural, some_of

T = TypeVar("T")


class CostChangeRecord(TypedDict):
    cost_change: float | None
    cost_change_interval: IntervalRecord | None


class ChangeRecord(CostChangeRecord, Generic[T]):
    a: T
    b: T


class LaneChangeRecord(ChangeRecord[UsageRecord]):
    lane: str


class SideTotalRecord(CostRecord):
    cost_usd_per_solved: Decimal | None
    redone_usd: Decimal | None  # paid twice, and in no other figure


class TotalChangeRecord(ChangeRecord[SideTotalRecord]):
    score_is_complete: bool


class BothRecord(TypedDict):
    a: float
    b: float


class ScoreChangeRecord(BothRecord):
    name: str | None  # None: the headline
    samples: int
    cases: int
    change: float
    change_interval: IntervalRecord | None
    pass_k: dict[str, BothRecord]


class ArmChangeRecord(TypedDict):
    arm: str | None
    score: ScoreChangeRecord


class MovedRecord(BothRecord):
    sample: str
    arm: str | None  # only where cases are matched by arm
    change: float


class ComparisonRecord(TypedDict):
    a: str
    b: str
    samples: int
    cases: int
    samples_left_out: int
    lanes: list[LaneChangeRecord]
    total: TotalChangeRecord
    score: ScoreChangeRecord | None
    arms: list[ArmChangeRecord]  # in place of `score`, where the sides have several
    moved: list[MovedRecord]
    notes: list[str]
    failures: list[str] | None


class Comparison(NamedTuple):
    """The record, and the tallies and cases from which the table and the page explain it."""

    record: ComparisonRecord
    match: Match
    lanes: dict[str, Pair]
    total: Pair
    early: EarlyVerdict | None  # if B was stopped early, and its cases settle these thresholds


class _Question(NamedTuple):
    score: str | None  # a named one, or the headline
    solved_at: float


class _Scored(NamedTuple):
    """One sample's scores on both sides."""

    key: SampleKey
    a: TrialScores
    b: TrialScores
    trials: int  # that are matched


def compare(
    context: Context,
    a: str,
    b: str,
    *,
    tag: str | None = None,
    run: str | None = None,
    runs: tuple[str, ...] | None = None,
    arms: Sequence[str | None] = (),
    lane: str | None = None,
    score: str | None = None,
    solved_at: float = SOLVED_AT,
    fail_above: str | None = None,
    fail_score_below: str | None = None,
) -> Comparison:
    """Compare two runs, or two values of `tag`: in the whole ledger, one `run` or some `runs`.

    `arms` narrows two runs: to one arm in both, or to an arm in each.
    """
    check_solved_at(solved_at)
    score = None if score is None else parse_name("score", score)
    thresholds = parse_thresholds(fail_above, fail_score_below, score)
    if tag is None and run is not None:
        raise UserError("--run goes with --tag; without it, A and B are the runs")
    if len(arms) > 2 or (arms and tag is not None):
        raise UserError("--arm goes with two runs: once for both, or once for each")
    if tag is None:
        sides = [
            read_run(context, select(context, run=known_run(context.ledger, name), lane=lane), arm)
            for name, arm in zip((a, b), cycle(arms or [None]))
        ]
    else:
        if run is not None:
            known_run(context.ledger, run)
        selection = replace(select(context, run=run, lane=lane), runs=runs)
        sides = read_tag_sides(context, tag, selection, a, b)
    for side in sides:
        if not side.cases.by_key and not side.cases.without_case:
            by = "run" if tag is None else f"tag:{tag}"
            hint = f"`lanemeter report --by {by},lane` lists what there is."
            raise UserError(f"no calls match {side.name!r}. {hint}")
    return compare_match(Match(*sides), thresholds, solved_at)


def command(
    context: Context,
    a: Annotated[str, Argument("A", "The baseline: a run, or with --tag a value of that tag.")],
    b: Annotated[str, Argument("B", "What is compared with it.")],
    tag: Annotated[
        str | None, Option("NAME", "Compare two values of this tag, such as arm.")
    ] = None,
    run: Annotated[str | None, Option("RUN", "With --tag: only this run.")] = None,
    arm: Annotated[
        list[str] | None, Option("ARM", "Only this arm of both runs. Given twice: A's, then B's.")
    ] = None,
    lane: LaneFilter = None,
    score: Annotated[
        str | None, Option("NAME", "Compare this named score, in place of the headline.")
    ] = None,
    solved_at: SolvedAtOption = SOLVED_AT,
    fail_above: FailAboveOption = None,
    fail_score_below: FailScoreBelowOption = None,
    form: TableJsonOrMarkdown = "table",
) -> int:
    """Compare two runs, arms or values of a tag, in cost and score, on the samples of both."""
    comparison = compare(
        context,
        a,
        b,
        tag=tag,
        run=run,
        arms=arm or (),
        lane=lane,
        score=score,
        solved_at=solved_at,
        fail_above=fail_above,
        fail_score_below=fail_score_below,
    )
    verdict = verdict_lines(comparison.record["failures"])
    if form == "json":
        terminal.print_json(comparison.record)
    elif form == "markdown":
        terminal.print_markdown(*verdict, *_parts(comparison, with_factors=False))
    else:
        terminal.show(*terminal.paragraphs(_parts(comparison, with_factors=True), verdict))
    return 1 if comparison.record["failures"] else 0


# The record


def compare_match(match: Match, thresholds: Thresholds, solved_at: float) -> Comparison:
    question = _Question(thresholds.score, solved_at)
    a, b = match.halves
    if not match.trials and (a.side.cases.by_key or b.side.cases.by_key):
        raise UserError(f"{a.name} and {b.name} have no case to compare: {_why_none(match)}.")
    total, lanes = _cost_pairs(match)
    scored = _scored_samples(match, question.score)
    arms: list[ArmChangeRecord] = [
        {"arm": arm or None, "score": _score_change(list(own), question)}
        for arm, own in groupby(sorted(scored, key=_arm_of), _arm_of)
    ]
    early = None
    if b.side.stopped_early and not match.shares_cases:
        early = early_verdict(match, thresholds)
    failures = None
    if early:
        failures = early.failures
    elif thresholds.are_given:
        means = {arm["arm"] or "": (arm["score"]["a"], arm["score"]["b"]) for arm in arms}
        failures = find_failures(match, lanes, means, thresholds)

    has_several_arms = len({key.arm for key in match.trials}) > 1

    def total_record(half: Half, tally: Tally) -> SideTotalRecord:
        solved = 0 if has_several_arms else _count_solved(match, half, question)
        return {
            **cost_record(tally),
            "cost_usd_per_solved": dollars(tally.cost_per(solved).known),
            "redone_usd": dollars(cost_of_earlier_attempts(half.compared(match.trials)).known),
        }

    record: ComparisonRecord = {
        "a": a.name,
        "b": b.name,
        "samples": match.samples,
        "cases": match.cases,
        "samples_left_out": match.left_out,
        "lanes": [
            {"lane": lane, "a": usage_record(pair.a), "b": usage_record(pair.b), **_change(pair)}
            for lane, pair in lanes.items()
        ],
        "total": {
            "a": total_record(a, total.a),
            "b": total_record(b, total.b),
            **_change(total),
            "score_is_complete": a.side.score_is_complete and b.side.score_is_complete,
        },
        "score": arms[0]["score"] if arms and not has_several_arms else None,
        "arms": arms if has_several_arms else [],
        "moved": _moved(scored),
        "notes": [*_cost_notes(match, total, lanes), *_score_notes(match, arms)],
        "failures": failures,
    }
    if early:
        record["notes"].append(early.note(b.name))
    return Comparison(record, match, lanes, total, early)


def _why_none(match: Match) -> str:
    a, b = match.halves
    for half in match.halves:
        if not half.all:
            return f"the calls of {half.name} have no case ids"
    if match.by_arm and a.side.arms.isdisjoint(b.side.arms):
        arms = some_of([show_arm(arm) for arm in sorted(a.side.arms | b.side.arms)])
        return f"they share no arm. Choose one of each with --arm, given twice: {arms}"
    if a.all.keys().isdisjoint(b.all):
        return "every case is in only one of them"
    return "every case was cut short in one of them, as `lanemeter cases` shows"


def _cost_pairs(match: Match) -> tuple[Pair, dict[str, Pair]]:
    """Return the total, and each lane."""
    a, b = match.halves

    def pair(before: Tally, after: Tally, lane: str | None) -> Pair:
        is_exact = before.cost.is_exact and after.cost.is_exact
        if not is_exact or any(half.side.has_cost_without_case(lane) for half in match.halves):
            return Pair(before, after)
        return Pair(before, after, cost_interval(match.costs(a, lane), match.costs(b, lane)))

    lanes_a = match.lanes(a)
    lanes_b = match.lanes(b)
    total_a = total_of([*lanes_a.values(), Tally(bypassed=a.side.bypassed)])
    total_b = total_of([*lanes_b.values(), Tally(bypassed=b.side.bypassed)])
    lanes = sorted({*lanes_a, *lanes_b}, key=lane_order)
    by_lane = {lane: pair(lanes_a[lane], lanes_b[lane], lane) for lane in lanes}
    return pair(total_a, total_b, None), by_lane


def _change(pair: Pair) -> CostChangeRecord:
    return {
        "cost_change": None if pair.change == math.inf else pair.change,  # JSON has no infinity
        "cost_change_interval": pair.interval,
    }


def _scored_samples(match: Match, name: str | None) -> list[_Scored]:
    """Return the compared samples that have this score on both sides."""
    known = {each for half in match.halves for case in half.side.trials for each in case.scores}
    if name is not None and name not in known:
        listed = some_of(sorted(known)) or "none"
        raise UserError(f"no case has a score named {name!r}. The named scores: {listed}.")
    if match.shares_cases:
        return []
    a, b = match.halves
    scored = [
        _Scored(key, a.scores(key, name), b.scores(key, name), trials)
        for key, trials in (match.trials | match.without_cost).items()
    ]
    return [each for each in scored if each.a and each.b]


def _arm_of(scored: _Scored) -> str:
    return scored.key.arm


def _score_change(scored: Sequence[_Scored], question: _Question) -> ScoreChangeRecord:
    before = [mean_of(each.a) for each in scored]
    after = [mean_of(each.b) for each in scored]
    pass_a = pass_k([each.a for each in scored], question.solved_at)
    pass_b = pass_k([each.b for each in scored], question.solved_at)
    return {
        "name": question.score,
        "a": mean_of(before),
        "b": mean_of(after),
        "samples": len(scored),
        "cases": sum(min(len(each.a), len(each.b), each.trials) for each in scored),
        "change": change_in_score(mean_of(before), mean_of(after)),
        "change_interval": score_interval(before, after),
        "pass_k": {k: {"a": pass_a[k], "b": pass_b[k]} for k in pass_a if k in pass_b},
    }


def _count_solved(match: Match, half: Half, question: _Question) -> float:
    """Return how many of the matched cases one side solves, weighed as their costs are."""
    if match.shares_cases:
        return 0
    solved = 0.0
    for key, trials in match.trials.items():
        own = count_solved(half.scores(key, question.score), question.solved_at)
        solved += trials * own / len(half.uninterrupted[key])
    return solved


def _moved(scored: Iterable[_Scored]) -> list[MovedRecord]:
    """Return the samples whose score changed: the largest change first, a fall before a rise."""
    moved: list[MovedRecord] = []
    for key, trials_a, trials_b, _ in scored:
        a = mean_of(trials_a)
        b = mean_of(trials_b)
        if change := change_in_score(a, b):
            arm = key.arm or None
            moved.append({"sample": key.sample, "arm": arm, "a": a, "b": b, "change": change})
    moved.sort(key=lambda each: natural_order(each["sample"]))
    return sorted(moved, key=lambda each: (-abs(each["change"]), each["change"]))


# Notes


def _cost_notes(match: Match, total: Pair, lanes: Iterable[str]) -> Iterator[str]:
    a, b = match.halves
    if not match.trials:
        yield "Neither has case ids, so all their calls are compared."
    yield from _side_notes(match, a, b)
    yield from _side_notes(match, b, a)
    for half, tally in ((a, total.a), (b, total.b)):
        if tally.plan:
            yield f"In {half.name}, calls paid for by a subscription count as $0."
    arms = {key.arm for key in match.trials} if match.by_arm else None
    for lane in lanes:
        before = ", ".join(a.side.models(lane, arms))
        after = ", ".join(b.side.models(lane, arms))
        if before and after and before != after:
            yield f"The {lane} lane's models changed from {before} to {after}."


def _side_notes(match: Match, half: Half, other: Half) -> Iterator[str]:
    side = half.side
    if side.bypassed:
        yield f"In {side.name}, {plural(side.bypassed, 'request')} bypassed the proxy."
    arms_alone = side.arms - other.side.arms if match.by_arm else set()
    if arms_alone:
        arms = some_of([show_arm(arm) for arm in sorted(arms_alone)])
        yield f"Left out: {plural(len(arms_alone), 'arm')} only in {side.name}: {arms}."
    if uncalled := half.uncalled.keys() & other.uninterrupted.keys():
        samples = plural(len(uncalled), "sample")
        yield f"Compared in score, but not in cost: {samples} with no call in {side.name}."
    unmatched = half.all.keys() - other.all.keys() - match.without_cost.keys()
    if alone := [key for key in unmatched if key.arm not in arms_alone]:
        cases = sum(map(half.count_trials, alone))
        counted = show_coverage(len({key.sample for key in alone}), cases)
        yield f"Left out: {counted} only in {side.name}."
    if cut_short := [case for own in half.cut_short(other).values() for case in own]:
        example = cut_short[0]
        how = "" if example.ending == "cut_short" else f" ({example.ending.replace('_', ' ')})"
        counted = plural(len(cut_short), "case")
        yield f"Left out: {counted} cut short in {side.name}, such as {example.label}{how}."
    redone = cost_of_earlier_attempts(half.compared(match.trials))
    if redone.known != 0:
        yield f"Left out: {show_figure(redone)} that was paid twice in {side.name}."
    without_case = total_of(side.cases.without_case.values()).calls
    if without_case and match.trials:
        calls = plural(without_case, "call")
        yield f"In {side.name}, {calls} with no case id counted evenly over its cases."


def _score_notes(match: Match, arms: Sequence[ArmChangeRecord]) -> Iterator[str]:
    if arms:
        cases = sum(arm["score"]["cases"] for arm in arms)
        scored = plural(cases, "case")
        partial = " and ".join(
            half.name for half in match.halves if not half.side.score_is_complete
        )
        if partial:
            yield f"The score is partial: it covers {scored}, as {partial} left some unfinished."
        elif cases < match.cases:
            yield f"The score is over the {scored} with one on both sides."
    elif match.shares_cases and any(case.score is not None for case in match.a.side.cases):
        yield "Scores are not compared: a case has calls on both sides, and only one score."


# The table, whose cells the page uses too


def _parts(comparison: Comparison, *, with_factors: bool) -> list[RenderableType]:
    record = comparison.record
    heading = f"A is {record['a']}, B is {record['b']}"
    if record["cases"]:
        heading += f", on {show_coverage(record['samples'], record['cases'])}"
    return terminal.paragraphs(
        [heading],
        [comparison_table(comparison, with_factors=with_factors)],
        _moved_parts(record["moved"]),
        [*conclusion(record), *record["notes"]],
    )


def comparison_table(comparison: Comparison, *, with_factors: bool) -> RenderableType:
    rows = []
    for lane, pair in comparison.lanes.items():
        rows.append([lane, *cost_cells(pair)])
        rows += factor_rows(pair) if with_factors else []
    first_total = len(rows)
    rows.append(["Total", *cost_cells(comparison.total)])
    rows += per_solved_rows(comparison.record)
    for label, score in labelled_scores(comparison.record):
        rows.append([label, *score_cells(score)])
        rows += pass_k_rows(score)
    figures = ["A", "B", "Change", f"{CONFIDENCE:.0%} interval"]
    if not any(row[-1] for row in rows):
        figures.pop()
        rows = [row[:-1] for row in rows]
    table = terminal.table(["Lane"], figures, rows)
    for row, cells in list(zip(table.rows, rows, strict=True))[first_total:]:
        row.style = "" if cells[0].startswith(" ") else "bold"
    return table


def _moved_parts(moved: Sequence[MovedRecord]) -> Iterator[RenderableType]:
    if not moved:
        return
    yield moved_summary(moved, shown=MAX_LISTED)
    rows = [
        [show_case(each["sample"], each["arm"] or ""), *change_cells(each["a"], each["b"])]
        for each in moved[:MAX_LISTED]
    ]
    yield terminal.table(["Sample"], ["A", "B", "Change"], rows)


def moved_summary(moved: Sequence[MovedRecord], shown: int) -> str:
    rose = sum(each["change"] > 0 for each in moved)
    what = "score" if len({each["arm"] for each in moved}) > 1 else "sample"
    summary = f"{plural(len(moved), what)} moved: {len(moved) - rose:,} down, {rose:,} up."
    return summary if len(moved) <= shown else f"{summary} The {shown} that moved most:"


def labelled_scores(record: ComparisonRecord) -> list[tuple[str, ScoreChangeRecord]]:
    """Return the one score or each arm's, with its row's label."""
    arms = record["arms"]
    if record["score"]:
        arms = [{"arm": None, "score": record["score"]}]
    label = score_label(is_complete=record["total"]["score_is_complete"])
    return [
        (", ".join(filter(None, [label, arm["score"]["name"], arm["arm"]])), arm["score"])
        for arm in arms
    ]


def per_solved_rows(record: ComparisonRecord) -> Iterator[list[str]]:
    a = record["total"]["a"]
    b = record["total"]["b"]
    if not (a["cost_usd_per_solved"] or b["cost_usd_per_solved"]):
        return
    cells = [
        show_dollars(side["cost_usd_per_solved"], is_complete=side["cost_is_complete"])
        for side in (a, b)
    ]
    change = ""
    before, after = a["cost_usd_per_solved"], b["cost_usd_per_solved"]
    if before and after and a["cost_is_complete"] and b["cost_is_complete"]:
        change = _signed_share(float(after / before - 1))
    yield ["  per solved", *cells, change, ""]


def pass_k_rows(score: ScoreChangeRecord) -> Iterator[list[str]]:
    """Yield pass^k for the largest k, if there are trials and any was solved."""
    if len(score["pass_k"]) > 1 and any(score["pass_k"]["1"].values()):
        k, both = list(score["pass_k"].items())[-1]
        yield [f"  pass^{k}", *change_cells(both["a"], both["b"]), ""]


def cost_cells(pair: Pair) -> list[str]:
    interval = _show_interval(pair.interval, _signed_share)
    return [show_cost(pair.a), show_cost(pair.b), _cost_change(pair), interval]


def _cost_change(pair: Pair) -> str:
    if pair.change is None:
        return "unknown"
    change = "new" if pair.change == math.inf else _signed_share(pair.change)
    if not pair.b.cost.is_exact:
        return f"≥ {change}"
    if not pair.a.cost.is_exact:
        return f"≤ {change}"
    return change


def score_cells(score: ScoreChangeRecord) -> list[str]:
    interval = _show_interval(score["change_interval"], _signed_score)
    return [*change_cells(score["a"], score["b"]), interval]


def change_cells(a: float, b: float) -> list[str]:
    return [show_score(a), show_score(b), _signed_score(change_in_score(a, b))]


def factor_rows(pair: Pair) -> Iterator[list[str]]:
    """Yield what a cost is made of: calls, tokens a call, the cache share and the price."""
    factors: list[tuple[str, Callable[[Tally], float | None], Callable[[float], str]]] = [
        ("calls", lambda tally: tally.calls, show_count),
        ("input per call", lambda tally: _per_call(tally, tally.input_tokens), show_count),
        ("output per call", lambda tally: _per_call(tally, tally.output_tokens), show_count),
        ("cache share", lambda tally: tally.cache_share, show_share),
        ("price per Mtok", _nanousd_per_mtok, lambda nanousd: show_usd(round(nanousd))),
    ]
    for name, measure, show in factors:
        a = measure(pair.a)
        b = measure(pair.b)
        if a or b:
            sides = ["-" if figure is None else show(figure) for figure in (a, b)]
            yield [f"  {name}", *sides, _factor_change(a, b, in_points=show is show_share), ""]


def _per_call(tally: Tally, tokens: int | None) -> float | None:
    """Divide one of a tally's token counts by the number of calls that were counted."""
    counted = tally.calls - tally.uncounted
    return tokens / counted if tokens is not None and counted > 0 else None


def _nanousd_per_mtok(tally: Tally) -> float | None:
    tokens = (tally.input_tokens or 0) + (tally.output_tokens or 0)
    if not tokens or not tally.known_nanousd or tally.unpriced:
        return None
    return tally.known_nanousd * 10**6 / tokens


def _factor_change(a: float | None, b: float | None, *, in_points: bool) -> str:
    if a is None or b is None:
        return ""
    if in_points:
        return f"{round((b - a) * 100):+} pts"
    return _signed_share(b / a - 1) if a else ""


def _signed_share(share: float) -> str:
    return f"{share:+,.1%}"


def _signed_score(change: float) -> str:
    return f"{change:+,.3f}" if abs(change) < 100 else f"{change:+.4g}"


def _show_interval(interval: IntervalRecord | None, show: Callable[[float], str]) -> str:
    return f"{show(interval['low'])} to {show(interval['high'])}" if interval else ""


def conclusion(record: ComparisonRecord) -> list[str]:
    """Answer "is B cheaper at the same score?", as far as the intervals can."""
    cost = record["total"]["cost_change_interval"]
    score = record["score"]["change_interval"] if record["score"] else None
    if cost is None or score is None:
        return []
    of_cost = "B's cost is not clearly different"
    if excludes_zero(cost):
        of_cost = "B is cheaper" if cost["high"] < 0 else "B is more expensive"
    of_score = f"its score is not clearly different, and may be up to {-score['low']:.3g} lower"
    if excludes_zero(score):
        of_score = "it scores lower" if score["high"] < 0 else "it scores higher"
    return [f"{of_cost}; {of_score}."]
