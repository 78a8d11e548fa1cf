import os
import subprocess
import sys

import pytest

from lanemeter.calls import Usage
from reports.calls import failed, on_plan, pending, refused, row, said, unmeasured

A, B = {"run": "a", "case": "1"}, {"run": "b", "case": "1"}


def test_only_cases_that_both_finished_are_compared(cli, fill):
    fill(row(**A), row(usd="0.15", **B), row(usd="9", run="a", case="only"))
    fill(row(usd="9", run="a", case="cut"), row(run="b", case="cut"), refused(run="b", case="cut"))
    words = cli("compare", "a", "b").words
    assert "on 1 case" in words and "Total $0.10 $0.15 +50.0%" in words
    assert "1 case only in a" in words and "1 case cut short in b, such as cut" in words


def test_what_moved_is_shown_within_each_lane(cli, fill):
    fill(row(usage=Usage(900, 450, 0, 100), **A), *(row(usage=Usage(1900, 190, 0, 100), model="n", **B) for _ in "12"))
    assert (
        "agent $0.10 $0.20 +100.0% calls 1 2 +100.0% input per call 900 1,900 +111.1% output per call 100 100 +0.0% "
        "cache share 50% 10% -40 pts price per Mtok $100.00 $50.00 -50.0% Total $0.10 $0.20 +100.0% "
        "The agent lane's models changed from m to n."
    ) in cli("compare", "a", "b").words


@pytest.mark.parametrize(
    ("calls", "failure"),
    [
        ([row(usd="0.11", **B)], None),
        ([on_plan(**B)], None),
        ([row(usd="0.110000001", **B)], "agent: the cost rose by more than 10%"),
        ([row(**B), row("judge", "0.001", **B)], "judge: the cost rose"),
        ([row(usd=None, **B)], "b has 1 call of unknown cost"),
        ([row(usd="0.01", **B), unmeasured(**B)], "b has 1 call of unknown cost"),
        ([row(**B), unmeasured(run="b")], "b has 1 call of unknown cost"),
        ([row(**B), row("judge", None, **A), row("judge", **B)], "judge: the cost may have risen"),
        ([row(**B), row("judge", **A)], "judge: no calls seen in b"),
        ([row(**B), row(run="a", case="2"), refused(run="b", case="2")], "b was cut short"),
        ([row(**B), refused(run="b")], "b was cut short"),
        ([row(**B), refused(run="a", case="2"), refused(run="b", case="2")], "b was cut short"),
        ([failed(**B), row(**B)], None),
        ([refused(**B), row(**B)], None),
        ([row(**B), row(run="a", case="2"), row(run="b", case="2", delivered=False)], "b was cut short"),
        ([row(**B), row(run="a", case="2"), pending(run="b", case="2")], "b was cut short"),
        ([row(**B), row(run="a", case="2"), row(run="b", case="2"), said("b", "2", "error")], "b was cut short"),
        ([row(**B), row(run="a", case="2"), row(run="b", case="2"), said("b", "1", "finished")], "b was cut short"),
        ([row(**B), failed(run="a", case="2"), failed(run="b", case="2")], None),
        ([row(**B), row(run="a", case="2"), failed(run="b", case="2")], "b was cut short"),
        ([row(**B), row("judge", run="a"), failed("judge", run="b")], "judge: every call failed in b"),
    ],
)
def test_the_gate_passes_only_a_known_cost_within_the_limit(cli, fill, calls, failure):
    fill(row(**A), *calls)
    result = cli("compare", "a", "b", "--fail-above", "10%")
    assert result.code == (1 if failure else 0) and (failure or "Passes.") in result.words
    assert cli("compare", "a", "b").code == 0


def test_two_values_of_a_tag_are_compared_on_each_cases_mean(cli, fill):
    fill(*(row(usd=usd, run=run, case="1", tags={"arm": "x"}) for run, usd in (("r1", "1"), ("r2", "3"))))
    fill(row(usd="3", run="r1", case="1", tags={"arm": "y"}), row(usd="50", run="r1", case="1"))
    words = ("compare", "--tag", "arm", "x", "y", "--format", "json")
    assert [cli(*words, *more).json["total"]["cost_change"] for more in ([], ["--run", "r1"])] == [0.5, 2]


def test_a_lane_that_sends_no_case_ids_counts_in_proportion(cli, fill):
    fill(row(**A), row("judge", "1", run="a"), row(**B), row(run="b", case="2"), row("judge", "3", run="b"))
    assert "judge $1.00 $1.50 +50.0%" in cli("compare", "a", "b").words


def test_runs_without_case_ids_are_compared_whole(cli, fill):
    fill(row(run="a"), row(run="b"), row(run="b"))
    assert "Total $0.10 $0.20 +100.0% Neither has case ids" in cli("compare", "a", "b").words


def test_nothing_to_compare_is_an_error_rather_than_a_pass(cli, fill):
    fill(row(**A), row(run="b", case="2"), failed(run="bad-key", case="1"))
    assert {cli("compare", "a", other, "--fail-above", "10%").code for other in ("b", "typo", "bad-key")} == {2}


def test_one_retried_error_in_three_runs_is_not_every_call(cli, fill):
    fill(row(run="base", case="1", tags={"arm": "x"}), failed(run="r1", case="1", tags={"arm": "y"}))
    fill(*(row(run=run, case="1", tags={"arm": "y"}) for run in ("r1", "r2", "r3")))
    assert cli("compare", "--tag", "arm", "x", "y", "--fail-above", "10%").words.endswith("Passes.")


def test_one_lane_is_compared_only_on_cases_that_were_uninterrupted_in_all(cli, fill):
    fill(row(**A), row(**B), row(usd="5", run="a", case="2"), row(run="b", case="2"))
    fill(refused("synthetic_user", run="b", case="2"))
    result = cli("compare", "a", "b", "--lane", "agent", "--format", "json").json
    assert (result["cases"], result["total"]["cost_change"], len(result["lanes"])) == (1, 0, 1)


def scored(run, usd, scores):
    """Case n costs n + 1 times `usd`."""
    for number, score in enumerate(scores):
        yield from (row(usd=usd, run=run, case=str(number)) for _ in range(number + 1))
        yield said(run, str(number), "finished", score)


def test_cost_and_score_change_side_by_side_on_matched_cases(cli, fill):
    fill(*scored("a", "0.2", [1, 0, 1, 0, 1]), *scored("b", "0.1", [1, 0, 1, 1]))
    result = cli("compare", "a", "b", "--format", "json").json
    assert result["total"]["cost_change_interval"] == pytest.approx({"low": -0.5, "high": -0.5})
    interval = result["score"].pop("change_interval")
    assert result["score"] == {
        "a": 0.5,
        "b": 0.75,
        "samples": 4,
        "cases": 4,
        "change": 0.25,
        "name": None,
        "pass_k": {},
    }
    assert interval["low"] < 0 < 0.25 < interval["high"]
    table = cli("compare", "a", "b")
    assert "Score 0.5 0.75 +0.250" in table.words and "B is cheaper; its score is not clearly different" in table.words
    assert max(map(len, table.out.splitlines())) <= 80


@pytest.mark.parametrize("extra", [unmeasured(**B), row(run="b")])
def test_a_cost_that_is_not_known_case_by_case_gets_no_interval(cli, fill, extra):
    fill(*scored("a", "0.2", [1, 0, 1]), *scored("b", "0.1", [1, 0, 1]), extra)
    assert cli("compare", "a", "b", "--format", "json").json["total"]["cost_change_interval"] is None


@pytest.mark.parametrize(
    ("floor", "code"),
    [
        *(("0.7", 0), ("0.71", 1), ("0", 1), ("-0.1", 0), ("-0.09", 1), ("+0.1", 1), ("-12.5%", 0), ("-12%", 1)),
        *(("5%", 2), ("nan", 2), ("", 2)),
    ],
)
def test_the_score_gate_takes_a_mean_or_a_change(cli, fill, floor, code):
    fill(*scored("a", "0.1", [0.9, 0.7]), *scored("b", "0.1", [0.7, 0.7]))
    assert cli("compare", "a", "b", "--fail-score-below", floor).code == code


@pytest.mark.parametrize(
    ("scores", "failure"), [([None, None], "no compared case has a score"), ([1, None], "b has no score for 1 case")]
)
def test_the_score_gate_does_not_pass_what_it_cannot_see(cli, fill, scores, failure):
    fill(*scored("a", "0.1", [1, 1]), *scored("b", "0.1", scores))
    result = cli("compare", "a", "b", "--fail-score-below", "0")
    assert result.code == 1 and failure in result.words


def test_two_parts_of_one_case_do_not_share_its_score(cli, fill):
    fill(row(tags={"phase": "x"}, **A), row(tags={"phase": "y"}, **A), said("a", "1", score=1))
    result = cli("compare", "--tag", "phase", "x", "y", "--format", "json").json
    assert result["score"] is None and "Scores are not compared" in result["notes"][0]


def test_a_saving_that_comes_from_a_subscription_says_so(cli, fill):
    fill(row(**A), on_plan(**B))
    assert "In b, calls paid for by a subscription count as $0." in cli("compare", "a", "b").words


def test_a_side_with_no_case_ids_is_named(cli, fill):
    fill(row(**A), row(run="b"))
    assert "the calls of b have no case ids" in cli("compare", "a", "b").err


@pytest.mark.parametrize(("form", "floor", "status"), [("table", "0", 0), ("json", "0.9", 1)])
def test_the_verdict_stands_when_the_outputs_reader_has_left(fill, tmp_path, form, floor, status):
    fill(row(run="r", case="a"), said("r", "a", score=0.5))
    reading, writing = os.pipe()
    os.close(reading)
    words = ["compare", "r", "r", f"--fail-score-below={floor}", f"--format={form}"]
    command = [sys.executable, "-uc", "from lanemeter.cli.main import main; main()", *words]
    ended = subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (status, b"")
