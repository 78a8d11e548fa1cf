import pytest

from lanemeter.accounting.balances import Balance
from lanemeter.accounting.buckets import Bucket
from lanemeter.accounting.budgets import Budget
from lanemeter.accounting.case_report import CaseReport
from lanemeter.accounting.run_cases import RunCases

BUDGET = Budget("cap", {"usd": 1000}, lanes=("judge",), quiet_us=60)
CASE = Bucket("case", "r", "c")


def state(now_us, report=None, waiting=(), others_report=False, bucket=CASE, **agent):
    """How a case counts whose judge spent 7, and whose last call ended at 100."""
    lanes = {"judge": Balance(cost_nanousd=7, last_us=50), "agent": Balance(**{"calls": 1, "last_us": 100} | agent)}
    reports = {"other": CaseReport("r", "other", 0, "finished" if others_report else None, score=1)}
    if report:
        reports["c"] = CaseReport("r", "c", *report)
    outlook = RunCases({bucket: lanes}, reports, now_us).outlook(BUDGET, "usd", waiting)
    if outlook.rest(2) == 7:
        return "finished"
    return {(1, 0): "running", (0, 1): "ended", (0, 0): "ignored"}[outlook.running, outlook.ended]


@pytest.mark.parametrize(
    ("now_us", "facts", "expected"),
    [
        (159, {}, "running"),
        (160, {"cost_nanousd": 500}, "finished"),
        (999, {"calls": 0, "held_calls": 1}, "running"),
        (999, {"waiting": {CASE}}, "running"),
        (999, {"refused": 1}, "ignored"),
        (100, {"calls": 0, "refused": 1}, "ignored"),
        (100, {"bucket": Bucket("case", "r")}, "ignored"),
        (101, {"report": (100, "finished")}, "finished"),
        (101, {"report": (100, "finished"), "refused": 1}, "finished"),
        (101, {"report": (100, "error")}, "ended"),
        (101, {"report": (99, "error")}, "running"),
        (101, {"report": (101, "error", 1.0, 99)}, "running"),  # only the score came after the retry's call
        (101, {"report": (101, "error", 1.0, 100)}, "ended"),
        (339, {"others_report": True}, "running"),
        (340, {"others_report": True}, "ignored"),
    ],
)
def test_a_harnesss_report_beats_the_guess_from_silence(now_us, facts, expected):
    assert state(now_us, **facts) == expected


def test_every_ended_case_is_counted_even_after_calls_that_have_no_case():
    endings = {"a": "error", "b": "finished", "c": "error", "d": "finished"}
    lanes = {"judge": Balance(calls=1, cost_nanousd=7, last_us=50)}
    balances = {Bucket("case", "r", case): lanes for case in (None, *endings)}
    reports = {case: CaseReport("r", case, 50, ending) for case, ending in endings.items()}
    outlook = RunCases(balances, reports, 51).outlook(BUDGET, "usd")
    assert (outlook.ended, outlook.rest(5)) == (4, 7)
