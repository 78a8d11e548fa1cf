import csv
import io
from pathlib import Path

import pytest

from lanemeter.calls import Call
from lanemeter.ledger.selection import CallRow
from lanemeter.reports.cases import Cases, Stop
from lanemeter_client.names import case_name
from reports.calls import failed, pending, refused, row, said, unmeasured

C = {"run": "r", "case": "c"}
JUDGED = [row(run="r", case="other"), row("judge", run="r", case="other")]
REPORTED = [row(run="r", case="other"), said("r", "other", "finished")]


def case_of(entries):
    cases = Cases()
    cases.add([CallRow.of(entry) for entry in entries if isinstance(entry, Call)])
    cases.close([entry for entry in entries if not isinstance(entry, Call)])
    return cases.by_key["r", "c", ""]


@pytest.mark.parametrize(
    ("entries", "ending", "is_whole"),
    [
        ([row(**C)], "finished", True),
        ([failed(**C), row(**C)], "finished", True),
        ([row(delivered=False, **C), row(**C)], "finished", True),
        ([unmeasured(**C)], "finished", False),
        ([refused(**C), refused("judge", **C)], "never_started", False),
        ([refused(**C), row(**C)], "resumed", True),
        ([row(**C), refused(**C), row(**C)], "resumed", False),
        ([unmeasured(outcome="interrupted", **C), row(**C)], "resumed", False),
        ([row(**C), pending(**C)], "running", False),
        ([row(**C), row(delivered=False, **C)], "cut_short", False),
        ([row(**C), failed(**C)], "cut_short", False),
        ([row(**C), refused("judge", **C)], "cut_short", False),
        ([refused(**C), row("judge", **C)], "cut_short", False),
        # The guess that a case needs a judge call.
        ([*JUDGED, row(**C)], "not_judged", False),
        ([row("judge", run="r"), row(**C)], "finished", True),
        ([row("judge", run="another", case="c"), row(**C)], "finished", True),
        # The harness's word.
        ([*JUDGED, row(**C), said("r", "c", "finished")], "finished", True),
        ([*JUDGED, row(**C), said("r", "c", score=0)], "finished", True),
        ([row(**C), said("r", "c", "error")], "cut_short", False),
        ([row(**C), said("r", "c", "error", at="2026-03-15T11:00")], "finished", True),
        ([row(delivered=False, **C), said("r", "c", "finished")], "cut_short", False),
        ([refused(**C), said("r", "c", "error")], "never_started", False),
        ([*REPORTED, row(**C)], "unreported", False),
        ([*REPORTED, row(**C), said("r", "c", "error", at="2026-03-15T11:00")], "unreported", False),
        ([said("r", "other", "error"), row(**C)], "finished", True),
    ],
)
def test_a_case_has_one_ending(entries, ending, is_whole):
    case = case_of(entries)
    assert (case.ending, case.is_whole) == (ending, is_whole)


def test_a_refusal_says_more_than_the_error_that_it_caused():
    case = case_of([row(**C), refused("judge", budget="cap", **C), said("r", "c", "error")])
    assert case.stops == (Stop("judge", "budget_exceeded", "cap"),)


@pytest.fixture(autouse=True)
def _sweep(fill):
    fill(row(run="r", case="=cheap"), row("judge", "0.02", run="r", case="=cheap"), said("r", "=cheap", score=1))
    fill(row(usd="2", run="r", case="dear"), unmeasured("judge", run="r", case="dear"), said("r", "dear", score=0))
    fill(refused(run="r", case="late"), row(usd="9", run="r"), row(usd="1", run="other", case="dear"))


def test_cases_come_most_expensive_first_with_their_endings_scores_and_lanes(cli):
    result = cli("cases", "--run", "r")
    assert result.words.endswith(
        "dear finished 0 no 2 $2.00 unknown ≥ $2.00 "
        "=cheap finished 1 yes 2 $0.10 $0.02 $0.12 "
        "late never started - - 0 refused - refused"
    )
    top = cli("cases", "--top", 2, "--format", "json").json
    assert [(case["run"], case["cost_usd"], case["is_whole"]) for case in top] == [
        ("r", "2", False),
        ("other", "1", True),
    ]
    assert [lane["input_tokens"] for lane in top[0]["lanes"]] == [1000, None] and "input_tokens" not in top[0]


def test_the_csv_has_a_row_a_case_and_imports_again(cli):
    text = cli("cases", "--format", "csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["case"], row["judge.cost_usd"]) for row in rows[::2]] == [("dear", ""), ("'=cheap", "0.02")]
    Path("cases.csv").write_text(text)
    assert cli("scores", "import", "cases.csv", "--run", "r").words.startswith("Imported 2 scores")


@pytest.mark.parametrize("flags", [["--run", "typo"], ["--top", "0"], ["--solved-at", "nan"]])
def test_a_mistyped_option_is_an_error(cli, flags):
    assert cli("cases", *flags)[:2] == (2, "")


@pytest.mark.parametrize("name", ["prompt " * 50 + "end", "two\nlines"])
def test_a_case_is_found_by_the_harnesss_name_though_the_ledger_shortens_it(cli, fill, name):
    fill(row(case=case_name(name)), row(case="other"))
    assert cli("report", "--case", name, "--format", "json").json["total"]["calls"] == 1
