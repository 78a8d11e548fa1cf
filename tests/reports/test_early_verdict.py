"""The sequential test, and the verdict that `receipt` and `compare` give a run which it stopped."""

import asyncio
import math
import statistics
from random import Random

import pytest

from benchmarks.stopping import SHAPES, Shape, Sweep, at_the_threshold, real_pairs, wrong_stops
from benchmarks.whole_cases import read_sweeps
from lanemeter.cases import RunCheck
from lanemeter.ledger.ledger import open_ledger
from lanemeter.reports.early_verdict import Observation, samples_to_show
from reports.calls import refused, row, said
from rig import needs_shared


def cases(run, scores, usd="0.1", ids=None, **fields):
    """Each score is a finished case's. None is a case that is running, and "error" one that crashed."""
    for case, score in zip(ids or map(str, range(len(scores))), scores, strict=False):
        yield row(run=run, case=case, usd=usd, **fields)
        if score == "error":
            yield said(run, case, "error", **fields)
        elif score is not None:
            yield said(run, case, "finished", score, **fields)


@pytest.fixture
def verdict(cli, tmp_path):
    """Hold run b to run a, and return the receipt's verdict, which `compare` must share."""

    def read(below="-0.05", above=None, state="stopped_early", expected=None):
        async def record():
            async with open_ledger(str(tmp_path / "lanemeter.db")) as ledger:
                await ledger.record_check("b", RunCheck("a", above, below, may_stop_early=True, state=state))
                await ledger.record_run("b", expected_cases=expected)

        asyncio.run(record())
        found = cli("receipt", "b", "--format", "json").json["verdict"]
        flags = [*(["--fail-score-below", below] if below else []), *(["--fail-above", above] if above else [])]
        compared = cli("compare", "a", "b", *flags, "--format", "json")
        assert compared.code == (0 if found["passes"] else 1)
        assert compared.json["failures"][: len(found["failures"])] == found["failures"]
        return found

    return read


def test_a_clear_pass_says_what_it_took_and_saved(cli, fill, verdict):
    fill(*cases("a", [0, 1] * 100), *cases("b", [1] * 30))
    found = verdict()
    assert found == found | {"passes": True, "cases": 11, "confidence": 0.95, "saved_usd": "17"}
    words = cli("receipt", "b").words
    assert "Score (partial): 1 over 30 cases" in words
    assert words.endswith(
        "b was stopped early. Its verdict took 11 cases, at 95% confidence. That saved about $17.00, on 170 cases. "
        "It assumes that the order of the cases has nothing to do with their results. "
        "Have the harness shuffle them. Passes."
    )
    assert "before this was settled" in cli("compare", "a", "b", "--fail-score-below", "0.99").words


@pytest.mark.parametrize(("below", "passes"), [("0.9", False), ("0.1", True), ("-5%", False), ("-90%", True)])
def test_each_kind_of_floor_is_tested(fill, verdict, below, passes):
    fill(*cases("a", [1] * 100), *cases("b", [0.5] * 40))
    assert verdict(below)["passes"] is passes


@pytest.mark.parametrize("unknown", [None, "error"])
@pytest.mark.parametrize("known", [0, 1])
def test_cases_without_a_result_count_against_either_verdict(fill, verdict, known, unknown):
    fill(*cases("a", [0, 1] * 50), *cases("b", [known, unknown] * 30))
    assert verdict("0.5")["passes"] is None


def half_without_calls(ended, score):
    """A run of b in which every other case ends before its first call, and the rest are solved."""
    for n in range(60):
        at = f"2026-03-15T12:{n:02}"
        if n % 2:
            yield said("b", str(n), ended, score, at=at)
        else:
            yield from (row(run="b", case=str(n), at=at), said("b", str(n), "finished", 1))


@pytest.mark.parametrize(
    ("ended", "score", "passes"), [("finished", 0, False), ("finished", 1, True), ("error", None, None)]
)
@pytest.mark.parametrize("state", ["stopped_early", "ended"])
def test_a_case_that_ends_before_its_first_call_counts(fill, verdict, state, ended, score, passes):
    fill(*cases("a", [0.9] * 60), *half_without_calls(ended, score))
    assert verdict(state=state)["passes"] is passes


def test_cases_with_no_call_on_either_side_hide_no_drop(cli, fill, verdict):
    plain_tests = [said(run, f"unit-{n}", "finished", 1, at="2026-03-15T11:00") for run in "ab" for n in range(900)]
    fill(*plain_tests, *cases("a", [0.9] * 60), *half_without_calls("finished", 0))
    assert verdict()["failures"] == ["b would end with a score below 0.85."]
    assert verdict(state="ended")["failures"] == ["b scores 0.5, which is below 0.85."]
    assert "Compared in score, but not in cost: 30 samples with no call in b." in cli("compare", "a", "b").words


def test_one_slow_case_does_not_hold_up_a_verdict(fill, verdict):
    fill(*cases("a", [0] * 100), *cases("b", [None, *[1] * 20]))
    assert verdict()["passes"] is True


def test_a_score_counts_only_once_its_case_has_ended(fill, verdict):
    fill(*cases("a", [1] * 100), *cases("b", [1, *[None] * 30]), *(said("b", str(n), score=0) for n in range(1, 31)))
    assert verdict()["passes"] is None


def test_many_trials_of_a_few_samples_prove_little(fill, verdict):
    ids = [f"{sample}#{trial}" for sample in range(6) for trial in range(1, 21)]
    fill(*cases("a", [0.5] * 100), *cases("b", [1] * 120, ids=ids))
    assert verdict()["passes"] is None


@pytest.mark.parametrize("side", ["a", "b"])
def test_a_score_outside_0_to_1_rules_out_an_early_verdict(fill, verdict, side):
    fill(*cases("a", [1] * 40), *cases("b", [0] * 40), said(side, "39", score=5))
    assert verdict()["passes"] is None
    assert "some scores are not from 0 to 1" in verdict(state="ended")["notes"][0]


@pytest.mark.parametrize("below", ["-0.05", "80"])
def test_a_run_with_no_score_yet_has_no_early_verdict(fill, verdict, below):
    fill(*cases("a", [0] * 40), *cases("b", [None] * 20))
    assert verdict(below)["passes"] is None


def test_cost_can_fail_early_but_never_pass(fill, verdict):
    fill(*cases("a", [0] * 40), *cases("b", [1] * 40, usd="0.3"))
    assert verdict(above="10%")["failures"] == ["agent: the cost would rise by more than 10%."]
    assert verdict(above="900%")["passes"] is None
    ran_on = verdict(above="900%", state="ended")
    assert ran_on["passes"] is True and "a case can cost any amount" in ran_on["notes"][0]


def test_a_failure_in_cost_stands_though_the_stop_cuts_running_cases(fill, verdict):
    fill(*cases("a", [None] * 40), *cases("b", [None] * 12, usd="0.3"))
    assert verdict(None, "10%")["passes"] is False
    fill(*(row(run="b", case=str(n), delivered=False) for n in range(1, 12)))
    assert verdict(None, "10%")["passes"] is False


@pytest.mark.parametrize(("other", "passes"), [([1] * 30, True), ([0] * 30, False), ([], None)])
def test_every_arm_has_to_pass_and_any_can_fail(fill, verdict, other, passes):
    fill(*cases("a", [0.5] * 99, arm="x"), *cases("a", [0.5] * 99, arm="y"))
    fill(*cases("b", [1] * 30, arm="x"), *cases("b", other, arm="y"))
    assert verdict()["passes"] is passes


def test_a_run_that_was_cut_or_died_has_no_verdict(cli, fill, verdict):
    fill(*cases("a", [0] * 40), *cases("b", [1] * 30))
    assert verdict(state="ended")["passes"] is True
    assert verdict(state="failed")["passes"] is None
    assert verdict(state="running")["failures"] == ["b is still running, or was killed."]
    assert verdict(state="failed", expected=30)["passes"] is True
    fill(refused(run="b", case="31"))
    assert verdict(state="ended")["passes"] is None
    assert "No verdict: b was cut short" in cli("receipt", "b").words


@pytest.mark.parametrize("expected", [None, 20])
def test_a_run_that_died_after_its_first_round_of_trials_has_no_verdict(fill, verdict, expected):
    ids = [f"{sample}#{trial}" for trial in (1, 2) for sample in range(10)]
    fill(*cases("a", [1] * 20, ids=ids), *cases("b", [1] * 12, ids=ids))
    assert verdict(state="failed", expected=expected)["passes"] is None


def test_a_run_with_no_case_ids_is_not_cheaper_for_having_died(fill, verdict):
    fill(*(row(run="a") for _ in range(5)), row(run="b"))
    assert verdict(None, "10%", state="failed")["passes"] is None
    assert verdict(None, "10%", state="ended")["passes"] is True


def test_a_verdict_says_which_samples_it_does_not_cover(fill, verdict):
    fill(*cases("a", [1] * 5, ids="abcde"), *cases("b", [1] * 4, ids="defg"))
    notes = verdict(state="ended")["notes"]
    assert "Not judged: 3 samples that only a finished." in notes
    assert "Not judged: 2 samples that only b finished." in notes


def test_a_lead_that_the_rest_cannot_undo_is_a_verdict_at_any_risk():
    wins = [Observation(1)] * 9
    assert samples_to_show(wins, lowest=-1, all_cases=10, risk=1e-9) == 6
    assert samples_to_show(wins, lowest=-1, all_cases=math.inf, risk=1e-9) is None


def test_a_verdict_never_lapses_as_the_sweep_goes_on():
    shape = Shape(samples=80, trials=2, failure_takes=5)
    sweep = at_the_threshold(shape, Random(0), passes=True)
    better = Sweep({id_: task._replace(solved=task.solved / 2) for id_, task in sweep.tasks.items()}, sweep.tasks)
    known = [better.verdict(started) is not None for started in range(1, 160, 4)]
    assert known == sorted(known) and known[-1] and not known[0]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_few_sweeps_at_the_threshold_stop_on_the_wrong_side(shape):
    assert statistics.fmean(wrong_stops(shape, 150, passes=passes) for passes in (True, False)) <= 0.05


@pytest.mark.slow
def test_real_sweeps_stop_for_two_fifths_of_their_cost():
    shares, differing = real_pairs(read_sweeps(needs_shared("real-sweeps/sweeps.csv")), seeds=[0])
    assert statistics.fmean(shares) <= 0.4 and differing <= len(shares) / 100
