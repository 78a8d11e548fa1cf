"""Score against cost, for runs or arms, and which of them no other beats on both."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lanemeter.reports.cases import Cases
from lanemeter.reports.formatting import show_arm
from lanemeter.reports.scores import Scores, by_sample, scores_of
from lanemeter.reports.sides import Side
from lanemeter.reports.tally import Figure, Tally


@dataclass(frozen=True)
class Candidate:
    """One run, arm or value of a tag, with its score and its cost per case."""

    name: str
    scores: Scores
    cases: int  # only the uninterrupted ones count, since a case that was cut short looks cheap
    left_out: int  # the other cases
    tally: Tally  # of the cases that count, and of the calls with no case id
    cost_per_case: Figure

    @property
    def is_plotted(self) -> bool:
        """Whether it has a cost and a score. A subscription's $0 says nothing of its worth."""
        has_cost = self.cost_per_case.known is not None and not self.tally.plan
        return has_cost and self.scores.mean is not None

    @property
    def is_exact(self) -> bool:
        return self.cost_per_case.is_exact and self.scores.is_complete

    @property
    def cost_and_score(self) -> tuple[int, float]:
        """The cost per case and the mean score. Either is zero where it is unknown."""
        return self.cost_per_case.known or 0, self.scores.mean or 0.0


def candidate_of(
    name: str, cases: Cases, lane: str | None, scores: Scores, bypassed: int = 0
) -> Candidate:
    """Return a candidate whose cost is that of one lane or, with None, of all."""
    tally = Tally(bypassed=bypassed)  # such requests may have been in any lane
    uninterrupted = 0
    for case in cases:
        if case.is_uninterrupted:
            uninterrupted += 1
            _merge_lane(tally, case.last_attempt, lane)
    nanousd_per_case = tally.known_nanousd / max(uninterrupted, 1)

    without_case = Tally()
    _merge_lane(without_case, cases.without_case, lane)
    nanousd_per_case += without_case.known_nanousd / max(len(cases), 1)
    tally.merge(without_case)

    if uninterrupted and tally.calls:
        cost_per_case = Figure.of(round(nanousd_per_case), is_exact=tally.cost.is_exact)
    else:
        cost_per_case = Figure(None, is_exact=True)
    return Candidate(
        name=name,
        scores=scores,
        cases=uninterrupted,
        left_out=len(cases) - uninterrupted,
        tally=tally,
        cost_per_case=cost_per_case,
    )


def candidates_in(side: Side, lane: str | None) -> dict[str, Candidate]:
    """Return a side as one candidate, under "", or else each of its several arms by name."""
    parts = {"": side.cases}
    if side.has_several_arms:
        parts = {show_arm(arm): cases for arm, cases in side.cases.by_arm().items()}
    candidates = {}
    for arm, cases in parts.items():
        samples = by_sample((case.sample, case.score) for case in (*cases, *cases.uncalled))
        scores = scores_of(Counter(samples.values()), is_complete=side.score_is_complete)
        candidates[arm] = candidate_of(side.name, cases, lane, scores, side.bypassed)
    return candidates


def _merge_lane(total: Tally, lanes: Mapping[str, Tally], lane: str | None) -> None:
    for name, tally in lanes.items():
        if lane in (None, name):
            total.merge(tally)


def rank_of(scores: Scores, nanousd: int) -> tuple[float, ...]:
    """Return a key that sorts the best score first, and never a partial one above a whole one."""
    return scores.mean is None, not scores.is_complete, -(scores.mean or 0), nanousd


def best_tradeoffs(candidates: Iterable[Candidate]) -> Sequence[Candidate]:
    """Return those that no other beats, cheapest first. Only exact costs and scores take part."""
    exact = [each for each in candidates if each.is_plotted and each.is_exact]
    best = [each for each in exact if not any(beats(other, each) for other in exact)]
    return sorted(best, key=lambda each: each.cost_and_score)


def beats(one: Candidate, other: Candidate) -> bool:
    """Return whether one is better in cost or score, and no worse in the other, on exact costs.

    A partial score never beats a whole one.
    """
    if other.scores.is_complete and not one.scores.is_complete:
        return False
    if not all(each.is_plotted and each.cost_per_case.is_exact for each in (one, other)):
        return False
    cost, score = one.cost_and_score
    other_cost, other_score = other.cost_and_score
    return (
        cost <= other_cost and score >= other_score and one.cost_and_score != other.cost_and_score
    )
