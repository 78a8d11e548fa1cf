import random
import statistics
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanemeter import Spend
from lanemeter.config.loading import load_config
from lanemeter.money import round_up
from lanemeter.reports.intervals import estimate, excludes_zero, score_interval
from lanemeter.reports.power import smallest_difference
from reports.calls import failed, on_plan, pending, refused, row, said, unmeasured

SWEEPS = {
    "log-normal, sigma 1": (lambda dice: dice.lognormvariate(0, 1), 0.85),
    "log-normal, sigma 1.5": (lambda dice: dice.lognormvariate(0, 1.5), 0.85),
    "Pareto, alpha 2.5": (lambda dice: dice.paretovariate(2.5), 0.85),
    "Pareto, alpha 1.5": (lambda dice: dice.paretovariate(1.5), 0.85),
    "square of a geometric number of turns": (lambda dice: (1 + int(dice.expovariate(1 / 6))) ** 2, 0.85),
    # The method's limits, which the docs state: most pilots of 30 meet none of what makes these sweeps costly.
    "log-normal, sigma 2": (lambda dice: dice.lognormvariate(0, 2), 0.8),
    "1 case in 50 costs 30 times the rest": (
        lambda dice: dice.lognormvariate(0, 0.5) * (1 + 29 * (dice.random() < 0.02)),
        0.5,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_the_interval_from_30_cases_covers_a_heavy_tailed_sweep(name):
    (draw, least), dice, trials = SWEEPS[name], random.Random(1), 1000
    covered, tops = 0, []
    for _ in range(trials):
        figures = estimate([draw(dice) * 10**8 for _ in range(30)], 500)
        truth = sum(draw(dice) for _ in range(500)) * 10**8
        covered += figures.low <= truth <= figures.high
        tops.append(figures.high / truth)
    print(f"\n{name}: covered {covered / trials:.1%}; the upper end was {statistics.median(tops):.1f} times the truth")
    assert covered / trials >= least
    assert statistics.median(tops) < 3


@given(st.lists(st.integers(0, 10**13), min_size=2, max_size=40), st.integers(1, 10**9))
def test_the_interval_surrounds_the_expected_cost_and_the_budget_covers_it(costs, cases):
    figures = estimate(costs, cases)
    assert 0 <= figures.low <= figures.expected <= figures.high <= round_up(figures.high) <= figures.high * 1.1 + 1


def pilot(cases, *lanes):
    return [row(lane, usd, run="p", case=str(number)) for number in range(cases) for lane, usd in lanes]


def test_each_lane_is_scaled_and_gets_a_budget_flag_that_parses(cli, fill):
    fill(*pilot(30, ("agent", "0.123"), ("judge", "0.02")), on_plan("synthetic_user", run="p", case="0"))
    result = cli("forecast", "p", "--cases", 1000)
    assert "agent $0.123 $123.00 $123.00 to $123.00 judge $0.02 $20.00" in result.words
    assert "synthetic_user plan Total $0.143 $143.00" in result.words and "too small" not in result.words
    budgets = load_config(budgets=result.out.splitlines()[-1].split()[1::2]).budgets
    assert [(each.lane, each.per, each.usd) for each in budgets] == [(("agent",), "run", 130), (("judge",), "run", 21)]


@pytest.mark.slow
def test_the_flags_leave_room_for_holds_at_the_pilots_concurrency_and_for_the_last_cases(cli, fill):
    for number in range(40):  # four at a time
        together = {"run": "p", "case": str(number), "at": f"2026-03-15T12:{number // 4:02}", "duration_ms": 900}
        fill(row(usd="0.1", hold_nanousd=(2 if number == 7 else 1) * 10**9, **together))
        fill(row("judge", "0.01", hold_nanousd=10**8, **together | {"at": together["at"] + ":30"}))
    flags = cli("forecast", "p", "--cases", 10).out.splitlines()[-1].split()[1::2]
    assert flags == ["agent=9/run", "judge=0.5/run"]  # ten cases, and four of the largest hold
    for number in range(40):
        fill(row(usd="0.1", run="q", case=str(number), at=f"2026-03-15T12:{number // 4:02}", duration_ms=900))
    assert cli("forecast", "q", "--cases", 10).out.split()[-1] == "agent=1.6/run"  # with no holds, four costly cases


def test_cut_and_unknown_cases_are_left_out_and_counted(cli, fill):
    fill(*pilot(6, ("agent", "1")), row(usd="70", run="p", case="0"))
    fill(refused(run="p", case="0"), unmeasured(run="p", case="1"), pending(run="p", case="2"))
    result = cli("forecast", "p", "--cases", 100, "--format", "json").json
    assert result["pilot"] == {"run": "p", "used": 3, "cut_short": 1, "unknown": 2}
    assert result["total"]["expected_usd"] == "100" and "too small" in result["warnings"][0]


def test_a_case_that_ended_in_a_providers_error_is_not_a_cheap_case(cli, fill):
    fill(*pilot(3, ("agent", "1")), failed(run="p", case="lost"), failed(run="p", case="0", at="2026-03-15T11:00"))
    result = cli("forecast", "p", "--cases", 100, "--format", "json").json
    assert (result["pilot"]["cut_short"], result["total"]["expected_usd"]) == (1, "100")


def test_a_lane_without_case_ids_is_scaled_too(cli, fill):
    fill(*pilot(10, ("agent", "1")), row("judge", "5", run="p"))
    lanes = cli("forecast", "p", "--cases", 100, "--format", "json").json["lanes"]
    assert [Decimal(lane["expected_usd"]) for lane in lanes] == [100, 50]


@pytest.mark.parametrize("judge", [failed("judge", run="p"), row("judge", None, run="p")])
def test_a_lane_of_unknown_cost_is_not_forecast_as_free(cli, fill, judge):
    fill(*pilot(5, ("agent", "1")), judge)
    words = cli("forecast", "p", "--cases", 100).words
    assert "judge unknown" in words and "Total ≥ $1.00 ≥ $100.00 unknown" in words and "judge=" not in words


@pytest.mark.parametrize(("run", "message"), [("typo", "no calls"), ("bare", "no case ids"), ("p", "two whole cases")])
def test_a_pilot_that_cannot_be_used_says_why(cli, fill, run, message):
    fill(row(run="bare"), *pilot(1, ("agent", "1")))
    code, _, err = cli("forecast", run, "--cases", 10)
    assert code == 2 and message in err


def test_cases_whose_client_left_do_not_halve_the_forecast(cli, fill):
    fill(*pilot(2, ("agent", "1"), ("agent", "1")), *(row(usd="1", run="p", case=n, delivered=False) for n in "abcd"))
    result = cli("forecast", "p", "--cases", 100, "--format", "json").json
    assert (result["pilot"]["cut_short"], result["total"]["expected_usd"]) == (4, "200")


def test_cases_turned_away_and_run_after_a_top_up_are_whole(cli, fill):
    fill(refused(run="p", case="0"), refused(run="p", case="1"), *pilot(2, ("agent", "1")))
    assert cli("forecast", "p", "--cases", 100, "--format", "json").json["pilot"]["used"] == 2


def scored(scores, usd=lambda sample: "0.1", arms=("",), trials=1):
    """A pilot in which every case of a sample costs and scores the same."""
    for sample, score in enumerate(scores):
        for arm in arms:
            for trial in range(trials):
                case = f"s{sample}#{trial + 1}" if trial else f"s{sample}"
                yield row(usd=usd(sample), run="p", case=case, arm=arm)
                yield said("p", case, "finished", score, arm=arm)


def test_money_buys_whole_samples_of_the_pilots_arms_and_trials(cli, fill, tmp_path):
    fill(*scored([0, 1] * 15, arms=("small", "large"), trials=3))
    result = cli("forecast", "p", "--usd", "$1,000.50", "--format", "json").json
    assert result["buys"] == {"usd": "1000.5", "expected": 10_002, "low": 10_002, "high": 10_002}
    assert (result["cases"], result["samples"], result["total"]["per_case_usd"]) == (10_002, 1667, "0.1")
    assert (result["difference"]["basis"], result["flags"]) == ("paired", ["--budget", "all=1000.5/run"])
    assert Spend(tmp_path / "lanemeter.db").forecast("p", usd=1000.5)["difference"] == result["difference"]


def test_the_plan_is_the_largest_sweep_whose_interval_fits_and_trials_do_not_narrow_it(cli, fill):
    fill(*scored([0, 1] * 5, usd=lambda sample: f"0.{sample}5", trials=5))
    plan = cli("forecast", "p", "--usd", 200, "--format", "json").json
    assert plan["buys"]["low"] == plan["cases"] < plan["buys"]["expected"] == 395 < plan["buys"]["high"]
    by_sample = estimate([5 * (sample + 0.5) * 10**8 for sample in range(10)], plan["samples"])
    assert Decimal(plan["total"]["high_usd"]) * 10**9 == by_sample.high <= 200 * 10**9
    assert "it has 10 samples" in plan["warnings"][0]
    larger = cli("forecast", "p", "--cases", plan["cases"] + 5, "--format", "json").json
    assert Decimal(larger["total"]["high_usd"]) > Decimal("199.5")  # a last case needs $0.50 to spare


@pytest.mark.parametrize(
    ("scores", "basis"), [([0, 1], "unpaired"), ([None] * 2, "worst_case"), ([1, 1], "worst_case")]
)
def test_a_pilot_whose_scores_do_not_differ_promises_no_more_than_even_odds(cli, fill, scores, basis):
    fill(*scored(scores * 15))
    difference = cli("forecast", "p", "--usd", 20, "--format", "json").json["difference"]
    textbook = (1.96 + 0.84) * (2 * 0.25 / 200) ** 0.5
    assert (difference["basis"], difference["size"]) == (basis, pytest.approx(textbook, rel=0.02))
    assert f"--fail-score-below {difference['fail_score_below']} " in cli("forecast", "p", "--usd", 20).out


def test_no_difference_is_promised_on_an_unknown_scale_or_from_a_few_samples():
    assert smallest_difference([{"a": (7,), "b": (7,)}], 2, 1000) is None
    assert smallest_difference([{"a": (0,), "b": (1,)}], 2, 5) is None
    assert smallest_difference([{"a": (-1e308,), "b": (1e308,)}], 2, 1000) is None
    all_scored, half_scored = (smallest_difference([{"a": (0,), "b": (1,)}], n, n * 100) for n in (2, 4))
    assert all_scored == half_scored


def test_money_is_not_divided_by_an_unknown_cost_and_bad_amounts_say_why(cli, fill):
    fill(*pilot(5, ("agent", "1")), *(on_plan(run="plan", case=name) for name in "ab"))
    fill(*(row(run="q", case=name) for name in "ab"), row("judge", None, run="q"))
    for words, message in [
        (["q", "--usd", 20], "unknown in judge"),
        (["plan", "--usd", 20], "not charged for"),
        (["p", "--usd", "0.5"], "may not buy even one sample"),
        (["p", "--usd", "0"], "above zero"),
        (["p", "--usd", "1,5"], "expected dollars"),
        (["p", "--usd", 20, "--cases", 5], "either"),
    ]:
        code, _, err = cli("forecast", *words)
        assert code == 2 and message in err


# Each draws a sample's chance of passing on both sides, and says how many arms and trials the pilot has.
PILOTS = {
    "pass or fail, at 50%": (lambda dice: (0.5, 0.5), 1, 1),
    "pass or fail, at 90%": (lambda dice: (0.9, 0.9), 1, 1),
    "five trials that end alike": (lambda dice: (dice.betavariate(0.6, 0.4), dice.betavariate(0.6, 0.4)), 1, 5),
    "samples as hard for both, two arms": (lambda dice: (dice.betavariate(0.6, 0.4),) * 2, 2, 1),
    "samples as hard for both, one arm": (lambda dice: (dice.betavariate(0.6, 0.4),) * 2, 1, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("samples", [50, 500])
@pytest.mark.parametrize("name", PILOTS)
def test_the_stated_difference_is_shown_about_as_often_as_stated(name, samples):
    (chances, arms, trials), dice, sweeps = PILOTS[name], random.Random(1), 600
    mean = statistics.fmean(chances(dice)[0] for _ in range(20_000))

    def run(count, drop=0.0):
        pairs = [(a, b * (dice.random() >= drop / mean)) for a, b in (chances(dice) for _ in range(count))]
        return [[[dice.random() < pair[side] for _ in range(trials)] for pair in pairs] for side in (0, 1)]

    shown = failed_gate = false_alarms = 0
    for _ in range(sweeps):
        stated = smallest_difference([dict(enumerate(side)) for side in run(30)[:arms]], 30, samples)
        before, after = ([sum(own) / trials for own in side] for side in run(samples, stated.size))
        shown += excludes_zero(score_interval(before, after))
        failed_gate += (sum(after) - sum(before)) / samples < -stated.margin
        before, after = (sum(map(sum, side)) / trials for side in run(samples))
        false_alarms += (after - before) / samples < -stated.margin
    print(f"\n{name}, {samples}: shown {shown / sweeps:.0%}, failed {failed_gate / sweeps:.0%}, ", end="")
    print(f"failed with no drop {false_alarms / sweeps:.1%}")
    is_cautious = name.endswith("one arm")
    assert all(0.76 <= count / sweeps <= (1 if is_cautious else 0.92) for count in (shown, failed_gate))
    assert false_alarms / sweeps <= 0.045
