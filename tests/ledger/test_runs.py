from itertools import permutations

from lanemeter.budgets.balances import Bucket
from lanemeter.budgets.limits import Budget
from lanemeter.cases import CaseReport, RunCounts
from ledger.records import NOON, paid, pending


async def test_the_latest_ending_and_the_latest_score_stand_in_whatever_order_they_come(ledger):
    said = [(1, "error", 1.0), (2, None, 0.0), (3, "finished", None)]
    for number, order in enumerate(permutations(said)):
        await ledger.record_cases(CaseReport("together", str(number), *each) for each in order)
        for each in order:
            await ledger.record_cases([CaseReport("apart", str(number), *each)])
    for run in ("together", "apart"):
        assert ledger.reader.case_reports(run) == [CaseReport(run, str(n), 3, "finished", 0.0) for n in range(6)]
    assert len(ledger.reader.case_reports("apart", "together")) == 12


async def test_what_is_known_of_a_runs_cases(ledger):
    await ledger.record_cases(CaseReport("r", str(n), 1, score=score) for n, score in enumerate((1, 1, 0.25)))
    await ledger.record_cases([CaseReport("r", "crashed", 1, "error"), CaseReport("s", "c", 1, "finished")])
    await ledger.record([pending(0, run="r", case="0"), pending(1, run="r", lane="judge")])
    assert ledger.reader.sample_scores(["r", "s"], {}) == {("r", ""): {(1,): 2, (0.25,): 1}}
    assert [report.score for report in ledger.reader.case_reports("r", ids=["2"])] == [0.25]
    assert [ledger.reader.has_finished_case(run) for run in "rs"] == [False, True]
    assert [ledger.reader.has_case_in_lane("r", lane) for lane in ("agent", "judge")] == [True, False]


async def test_a_runs_counts_add_up_across_processes(ledger, other):
    await ledger.record_run("r", expected_cases=5, bypassed={"a:1": 2})
    await ledger.record_run("r", bypassed={"a:1": 1, "b": 1})
    await other.record_run("r", expected_cases=7, bypassed={"a:1": 4}, rejected={"bad_host": 1})
    await ledger.record_run("r", expected_cases=3)  # a retry of a part
    assert ledger.reader.run_counts("r") == RunCounts(7, {"a:1": 7, "b": 1}, {"bad_host": 1})
    assert ledger.reader.run_counts("s") == RunCounts()


async def test_runs_are_listed_by_their_last_call(ledger):
    labels = [("É_1", "a"), ("É21", "a"), ("É_1", "b"), ("É_1", None), ("É_1", "b"), (None, "a")]
    calls = [paid(pending(n, run=run, case=case, lane="xy"[n // 4])) for n, (run, case) in enumerate(labels)]
    await ledger.record(calls)

    def names(*arguments, **options):
        return [bucket.run for bucket in ledger.reader.newest_runs(*arguments, **options)]

    assert names(9) == ["É_1", "É21"]
    [lanes] = ledger.reader.newest_runs(1).values()
    assert {lane: part.calls for lane, part in lanes.items()} == {"x": 3, "y": 1}
    assert names(1, 1) == ["É21"]
    assert names(9, search="É_") == ["É_1"]


async def test_a_runs_cases_do_not_mix_with_those_of_a_run_with_a_longer_name(ledger):
    await ledger.record([pending(0, run="r", case="a"), pending(1, run="r 2", case="b"), pending(2, case="c")])
    assert list(ledger.reader.balances.cases("r")) == [Bucket("case", "r", "a")]
    assert list(ledger.reader.balances.cases(None)) == [Bucket("case", None, "c")]
    assert set(ledger.reader.balances.runs()) == {Bucket("run", "r"), Bucket("run", "r 2"), Bucket("run")}
    assert set(ledger.reader.balances.runs(since_us=NOON + 2)) == {Bucket("run")}


async def test_standings_list_each_active_bucket_or_else_an_empty_one(ledger):
    labels = [("old", "a"), ("r", "old"), ("r", "a"), ("s", "a")]
    await ledger.record(paid(pending(n, run=run, case=case)) for n, (run, case) in enumerate(labels))

    async def listed(run=None, **keys):
        budget = Budget("cap", {"usd": 9}, run=keys.pop("of_run", None), **keys)
        statuses = ledger.reader.balances.statuses([budget], NOON, since_us=NOON + 2, run=run)
        return sorted((each.bucket.run, each.bucket.case, each.spent) for each in statuses)

    assert await listed(per="day") == [(None, None, 28)]
    assert await listed(per="run") == [("r", None, 14), ("s", None, 7)]
    assert await listed(per="case") == [("r", "a", 7), ("s", "a", 7)]
    assert await listed(per="case", of_run="s") == await listed("s", per="case") == [("s", "a", 7)]
    assert await listed("old", per="run") == [("old", None, 7)]
    assert await listed("r", per="case", lanes=("judge",)) == [("r", None, 0)]
