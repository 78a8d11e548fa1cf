import math
import random

import pytest

from lanemeter.reports.intervals import cost_interval, excludes_zero, score_interval, student_t


@pytest.mark.parametrize(("freedom", "table"), [(1, 12.706), (2, 4.303), (3, 3.182), (9, 2.262), (120, 1.980)])
def test_the_quantile_is_that_of_the_tables(freedom, table):
    assert student_t(freedom) == pytest.approx(table, rel=0.01)


def test_cases_that_all_pass_on_both_sides_do_not_prove_equal_scores():
    few, many = (score_interval([1.0] * cases, [1.0] * cases) for cases in (5, 500))
    assert few["low"] < -0.5 and -0.005 < many["low"] < 0


def test_one_case_or_a_free_side_gives_no_interval():
    assert [cost_interval([1], [2]), cost_interval([0, 0], [1, 2]), score_interval([1], [0])] == [None] * 3


def coverage(trial, trials=1000):
    dice = random.Random(1)
    return sum(trial(dice) for _ in range(trials)) / trials


SIZES = {
    "log-normal 1": lambda dice: dice.lognormvariate(0, 1),
    "log-normal 1.5": lambda dice: dice.lognormvariate(0, 1.5),
    "Pareto 1.5": lambda dice: dice.paretovariate(1.5),
    "turns squared": lambda dice: (1 + int(dice.expovariate(1 / 6))) ** 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("cases", [10, 50])
@pytest.mark.parametrize("shape", SIZES)
def test_the_cost_interval_covers_a_true_saving_of_a_fifth(shape, cases):
    """A case has its own size, and each attempt at it varies by a log-normal sigma of 0.4."""

    def trial(dice):
        sizes = [SIZES[shape](dice) for _ in range(cases)]
        before, after = ([rate * size * dice.lognormvariate(0, 0.4) for size in sizes] for rate in (1, 0.8))
        interval = cost_interval(before, after)
        return interval is not None and interval["low"] <= -0.2 <= interval["high"]

    covered = coverage(trial)
    print(f"\ncost, {cases} cases, {shape}: {covered:.1%}")
    assert 0.92 <= covered <= 0.99


@pytest.mark.parametrize(("cases", "power"), [(10, 1), (50, 1), (50, 0.05)])
def test_the_score_interval_covers_a_true_drop_of_a_tenth(cases, power):
    """A case has its own chance of passing. A low power makes nearly all of them easy."""

    def trial(dice):
        chances = [math.pow(dice.random(), power) for _ in range(cases)]
        before, after = ([float(dice.random() < rate * chance) for chance in chances] for rate in (1, 0.9))
        low, high = score_interval(before, after).values()
        return low <= -0.1 / (1 + power) <= high

    covered = coverage(trial)
    print(f"\nscore, {cases} cases, mean {1 / (1 + power):.2f}: {covered:.1%}")
    assert 0.94 <= covered <= 0.995


def test_a_pass_rate_cannot_move_by_more_than_one():
    assert score_interval([0, 0], [1, 0]) == {"low": -1, "high": 1}
    assert score_interval([0, 0], [5, 0])["high"] > 5


def trials_of_two_models(dice, samples, trials, gap, shares_difficulty):
    """Whether `compare`'s interval calls B clearly different, if its true score is `gap` lower than A's 0.6.

    Each sample has a chance of passing, mostly near 0 or 1, so its trials are correlated: by 0.5 in A.
    The two models either share those chances, or each has its own.
    """
    means = ([], [])
    for _ in range(samples):
        chance = dice.betavariate(0.6, 0.4)
        other = chance if shares_difficulty else dice.betavariate(0.6, 0.4)
        for side, own in zip(means, (chance, other * (1 - gap / 0.6)), strict=True):
            side.append(sum(dice.random() < own for _ in range(trials)) / trials)
    return excludes_zero(score_interval(*means))


@pytest.mark.slow
@pytest.mark.parametrize("shares_difficulty", [True, False])
@pytest.mark.parametrize("samples", [20, 100, 500])
@pytest.mark.parametrize("trials", [1, 3, 10])
def test_equal_models_are_seldom_called_different_however_many_trials(trials, samples, shares_difficulty):
    false_alarms = coverage(lambda dice: trials_of_two_models(dice, samples, trials, 0, shares_difficulty), 2000)
    power = coverage(lambda dice: trials_of_two_models(dice, samples, trials, 0.1, shares_difficulty))
    print(f"\n{trials} trials, {samples} samples, shared {shares_difficulty}: {false_alarms:.1%}, power {power:.0%}")
    assert false_alarms <= 0.06 and power > false_alarms
