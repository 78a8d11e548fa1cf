from pathlib import Path

import pytest

from analysis.calls import row, said


@pytest.fixture
def imported(cli, fill):
    fill(*(row(run="nightly", case=name) for name in "abcd"))

    def run(text, *flags, run="nightly"):
        Path("scores.csv").write_text(text)
        return cli("scores", "import", "scores.csv", "--run", run, *flags)

    return run


@pytest.fixture
def score(cli):
    return lambda *flags: cli("receipt", "nightly", "--format", "json", *flags).json["total"]["score"]


def test_imported_scores_reach_the_receipt_the_cases_and_the_runs(cli, imported, score):
    assert imported("case,score\na,1\nb,0\nc,0.5\nd,\n").words == (
        "Imported 3 scores into run nightly. Skipped 1 row with no score."
    )
    assert score() == {"mean": 0.5, "scored": 3, "solved": 1}
    assert "Score: 0.5 over 3 cases; 1 solved, at $0.40 per solved case." in cli("receipt", "nightly").words
    assert "2 solved (at least 0.5), at $0.20 per solved case." in cli("receipt", "nightly", "--solved-at", 0.5).words
    assert cli("runs", "--solved-at", 0.5).words.endswith("$0.40 0.5 2/3 $0.20")
    assert [case["solved"] for case in cli("cases", "--format", "json").json] == [True, False, False, None]


def test_a_later_score_replaces_an_earlier_one_and_keeps_the_ending(cli, fill, imported, score):
    fill(said("nightly", "a", "error", 0))
    assert "The last score counts for 1 case with several: a." in imported("case,score\na,0.2\na,1\n").words
    assert score() == {"mean": 1, "scored": 1, "solved": 1}
    assert cli("receipt", "nightly", "--format", "json").json["cases"]["cut_short"] == ["a"]


def test_a_score_for_a_retried_case_does_not_bring_back_its_earlier_error(cli, fill, imported):
    fill(said("nightly", "a", "error", at="2026-03-15T11:00"), said("nightly", "b", "finished"))

    def ending():
        return next(case["ending"] for case in cli("cases", "--format", "json").json if case["case"] == "a")

    assert ending() == "unreported"
    imported("case,score\na,1\n")
    assert ending() == "finished"


def test_cases_that_match_no_call_are_named_and_left_out_unless_asked_for(cli, imported, score):
    assert "No call matches 1 case, left out (--keep-unmatched imports them): e." in (
        imported("case,score\na,1\ne,0\n").words
    )
    assert score()["mean"] == 1
    imported("case,score\ne,0\n", "--keep-unmatched")
    assert score()["mean"] == 0.5 and "1 scored case made no call" in cli("receipt", "nightly").words


@pytest.mark.parametrize(
    ("text", "run", "message"),
    [
        ("case,score\na,1\nb,nan\n", "nightly", "line 3"),
        ("case,score\na,1\n", "nighty", "Did you mean 'nightly'?"),
        ("case,score\ntask-a,1\n", "nightly", "names like 'task-a'. Its cases have names like 'a'."),
    ],
)
def test_a_bad_import_changes_nothing(imported, score, text, run, message):
    result = imported(text, run=run)
    assert result.code == 2 and message in result.err
    assert score() == {"mean": None, "scored": 0, "solved": 0}


def test_a_mistyped_ledger_is_not_created(imported):
    assert imported("case,score\na,1\n", "--ledger", "typo.db").code == 2
    assert not Path("typo.db").exists()


@pytest.mark.parametrize("other", ["weekly", "-weekly"])
def test_another_runs_scores_are_not_imported_by_mistake(cli, fill, imported, score, other):
    fill(row(run=other, case="a"), said(other, "a", score=1))
    result = imported(cli("cases", f"--run={other}", "--format", "csv").out)
    assert result.code == 2 and f"names run '{other}' and never 'nightly'" in result.err
    assert score()["scored"] == 0


def test_a_run_column_of_the_harnesss_own_is_passed_over(imported, score):
    assert imported("run,case,score\n2026-03-15T12:00,a,1\n").code == 0
    assert score()["scored"] == 1
