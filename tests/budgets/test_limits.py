import pytest

from lanemeter.budgets.balances import TOTAL, Balance, Bucket
from lanemeter.budgets.limits import Budget, BudgetStatus, CaseRecord, LimitKey, Snapshot, fullest

MEDIAN = Budget("cap", {"usd": 100}, lanes=("agent",), per="case", times_median=3, quiet_us=60)
CASE = Bucket("case", "r", "c")


def status(run, spent, last_us=10, held_calls=0, blocks=True, name="cap", limit=100):
    balance = Balance(cost_nanousd=spent, last_us=last_us, held_calls=held_calls)
    return BudgetStatus(Budget(name, {"usd": 100}), Bucket("run", run), "usd", limit, balance, blocks)


def test_the_fullest_bucket_is_one_in_use_that_can_refuse():
    ranked = [
        status("no room at all", 0, limit=0),
        status("in flight", 60, last_us=0, held_calls=1),
        status("costlier, with more room", 90, limit=200),
        status("only warns", 500, blocks=False),
        status("idle", 1, last_us=9),
        status("idle for longer", 99, last_us=8),
    ]
    another = status("r", 0, name="another")
    assert fullest(ranked[::-1], since_us=10, count=9) == ranked
    assert fullest([*ranked[::-1], another], since_us=10) == [another, ranked[0]]
    assert fullest(ranked[1:]) == [ranked[-1]]


@pytest.mark.parametrize(
    ("fifth", "median"),
    [
        ({"agent": Balance(cost_nanousd=50, calls=1, last_us=40), "user": Balance(cost_nanousd=9)}, 30),
        ({"agent": Balance(calls=1)}, 20),
        ({"agent": Balance(calls=1, unknown=1)}, None),
        ({"agent": Balance(calls=1), "user": Balance(last_us=41)}, None),
        ({"agent": Balance(calls=1), "user": Balance(held_calls=1)}, None),
        ({"user": Balance(calls=1)}, None),
    ],
)
def test_a_median_needs_five_quiet_cases_of_known_cost(fifth, median):
    cases = [CaseRecord({"agent": Balance(cost_nanousd=cost, calls=1)}) for cost in (10, 20, 30, 40)]
    assert MEDIAN.median_nanousd([*cases, CaseRecord(fifth)], now_us=100) == median


@pytest.mark.parametrize(("judged", "unjudged", "median"), [(0, 5, 10), (1, 5, 10), (4, 1, None), (5, 9, 30)])
def test_a_median_counts_unjudged_cases_while_few_are_judged(judged, unjudged, median):
    with_judge = CaseRecord({"agent": Balance(cost_nanousd=30, calls=1), "judge": Balance(calls=1)})
    without = CaseRecord({"agent": Balance(cost_nanousd=10, calls=1)})
    assert MEDIAN.median_nanousd([with_judge] * judged + [without] * unjudged, now_us=100) == median


@pytest.mark.parametrize(("median", "limit", "blocks"), [(None, 105, False), (0, 105, True), (50, 155, True)])
def test_a_median_raises_the_floor_and_a_top_up_adds_to_both(median, limit, blocks):
    snapshot = Snapshot(top_ups={LimitKey("cap", CASE, "usd"): 5}, medians={(MEDIAN, "r"): median})
    [found] = snapshot.statuses(MEDIAN, CASE)
    assert (found.limit, found.blocks) == (limit, blocks)


def test_a_median_leaves_other_units_alone():
    budget = Budget("cap", {"usd": 100, "calls": 7}, per="case", times_median=3)
    found = Snapshot().status(budget, CASE, "calls")
    assert (found.limit, found.blocks) == (7, True)


def test_the_top_lane_is_among_those_that_the_budget_covers():
    lanes = {name: Balance(cost_nanousd=spent) for name, spent in {"agent": 9, "judge": 2, "a": 1, "idle": 0}.items()}
    snapshot = Snapshot(balances={TOTAL: lanes})
    for covered, top in [(None, "agent"), (("a", "judge"), "judge"), (("idle",), None)]:
        assert snapshot.top_lane(snapshot.status(Budget("cap", {"usd": 1}, covered), TOTAL, "usd")) == top
