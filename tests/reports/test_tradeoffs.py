from lanemeter.cases import CaseReport
from lanemeter.ledger.selection import CallRow
from lanemeter.reports.cases import Cases
from lanemeter.reports.scores import scores_of
from lanemeter.reports.tally import Figure
from lanemeter.reports.tradeoffs import beats, best_tradeoffs, candidate_of, rank_of
from reports.calls import on_plan, refused, row, unmeasured

DOLLAR = 10**9


def candidate(name, score, *calls, lane="agent", is_complete=True):
    cases = Cases()
    cases.add([CallRow.of(call) for call in calls])
    cases.close([CaseReport(None, "a", 2**60, score=score)])
    return candidate_of(name, cases, lane, scores_of({} if score is None else {(score,): 1}, is_complete=is_complete))


def test_the_cost_is_one_lanes_mean_over_the_cases_that_were_uninterrupted():
    calls = [row(usd="1", case="a"), row("judge", "9", case="a"), row(usd="3", case="b"), row("judge", "9", case="b")]
    calls += [row(usd="0.01", case="cut"), refused(case="cut"), row(usd="3")]
    agent = candidate("r", 1, *calls)
    assert (agent.cost_per_case, agent.cases, agent.left_out) == (Figure(3 * DOLLAR, True), 2, 1)
    assert (candidate("r", 1, *calls, lane=None)).cost_per_case.known == 12 * DOLLAR


def test_the_best_are_those_that_none_beats_on_both():
    places = {"dear": ("9", 0.9), "beaten": ("5", 0.6), "cheap": ("1", 0.5), "twin": ("1", 0.5), "fair": ("4", 0.6)}
    everyone = [candidate(name, score, row(usd=usd, case="a")) for name, (usd, score) in places.items()]
    assert [each.name for each in best_tradeoffs(everyone)] == ["cheap", "twin", "fair", "dear"]


def test_a_cost_that_is_not_known_never_wins():
    others = [
        candidate("lower bound", 1, row(usd="0.01", case="a"), unmeasured(case="a")),
        candidate("unknown", 1, unmeasured(case="a")),
        candidate("plan", 1, on_plan(case="a")),
        candidate("bypassed", 1, row("judge", case="a")),
        candidate("unscored", None, row(usd="0.01", case="a")),
    ]
    honest = candidate("honest", 0.1, row(usd="50", case="a"))
    assert [each.name for each in others if each.is_plotted] == ["lower bound"]
    assert best_tradeoffs([*others, honest]) == [honest]


def test_a_partial_score_never_beats_or_outranks_a_whole_one():
    partial = candidate("partial", 1, row(usd="1", case="a"), is_complete=False)
    whole = candidate("whole", 0.1, row(usd="9", case="a"))
    assert not beats(partial, whole) and best_tradeoffs([partial, whole]) == [whole]
    assert rank_of(whole.scores, 9) < rank_of(partial.scores, 1)
