from collections import Counter
from decimal import Decimal
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lanemeter.calls import Details, Usage
from lanemeter.config.prices import price_book
from lanemeter.config.settings import Config
from lanemeter.ledger.selection import CallRow
from lanemeter.reports.breakdown import MoneyCounter, Splitter, money_lines
from lanemeter.reports.overview import Overview
from reports.calls import pending, refused, row, unmeasured

RATES = {"model": "m", "input": 10, "output": 50, "cache_read": 1, "cache_write": 12.5}
ENTRIES = [
    RATES | {"tools": {"web_searches": 0.01}},
    {"model": "plain", "input": 10, "output": 50},
    {"model": "fractional", "input": 0.0375, "output": 0.15, "cache_read": 0.01875},
    RATES | {"model": "by-call", "per_call": 0.01},
]
PRICES = price_book(Config.model_validate({"prices": ENTRIES}))


def paid(inputs=1000, read=0, written=0, outputs=100, reasoning=0, tools=(), **fields):
    call = row(usage=Usage(inputs, read, written, outputs, reasoning, details=Details(tools=dict(tools))), **fields)
    return replace(call, cost_nanousd=PRICES.cost(call).nanousd)


def conversation(case, turns=3, first=1000, growth=0, cached=0.0, **fields):
    sizes = [first + growth * turn for turn in range(turns)]
    return [paid(size, read=round(size * cached), case=case, **fields) for size in sizes]


def money_of(*calls):
    rows = [CallRow.of(call) for call in calls]
    overview, counter = Overview(), MoneyCounter(PRICES)
    counter.add(rows, overview.add(rows))
    overview.cases.close()
    return counter.result(overview.cases)


def test_a_cost_is_split_by_what_it_paid_for():
    money = money_of(paid(100_000, 60_000, 8000, 3000, 2000, tools={"web_searches": 2}))
    total = money.record["total"]
    assert {name: str(figure) for name, figure in total.items()} == {
        "fresh_input_usd": "0.32",
        "cache_read_usd": "0.06",
        "cache_write_usd": "0.1",
        "output_usd": "0.05",
        "reasoning_usd": "0.1",
        "fees_usd": "0.02",
        "unsplit_usd": "0",
        "cache_saved_usd": "0.52",
        "split_is_estimated": "False",
        "cost_is_complete": "True",
    }
    assert money_lines(money) == [
        "Spent on: fresh input $0.32, cache writes $0.10, reasoning $0.10, cache reads $0.06, output $0.05, "
        "fees $0.02.",
        "Caching saved $0.52.",
    ]


_count = st.integers(0, 300_000)


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(
            st.tuples(_count, _count, _count, _count, _count),
            st.sampled_from(["m", "plain", "fractional", "by-call", "gpt-5", "gpt-5.4", "nobody-knows"]),
            st.sampled_from(["rated", None]) | st.integers(0, 10**12),
        ),
        max_size=5,
    )
)
def test_the_parts_add_up_to_the_known_cost_and_are_the_same_without_the_shortcut(rows):
    calls = []
    for counts, model, booked in rows:
        call = paid(*counts, model=model)
        calls.append(call if booked == "rated" else replace(call, cost_nanousd=booked))
    total = money_of(*calls).total
    assert total.known_nanousd == sum(call.cost_nanousd or 0 for call in calls) and min(total.parts.values()) >= 0
    with patch.object(Splitter, "rates", return_value=None):
        assert money_of(*calls).total == total


def test_a_stated_cost_is_shared_out_as_an_estimate_or_left_unsplit():
    doubled = replace(paid(10_000, outputs=2000), cost_basis="reported", cost_nanousd=4 * 10**8)
    money = money_of(doubled, row(usd="3", model="nobody-knows", cost_basis="reported"))
    assert money_lines(money) == ["Spent on (estimated split): not split $3.00, fresh input $0.20, output $0.20."]


def test_an_unknown_cost_is_never_zero():
    nothing_known = money_of(unmeasured(case="a"), refused(case="a"), pending())
    record = nothing_known.record
    assert {figure for name, figure in record["total"].items() if name.endswith("_usd")} == {None}
    assert record["cut_short"] == {"cases": 1, "cost_usd": None, "cost_is_complete": False}
    assert money_lines(nothing_known) == ["Paid for 1 case cut short: unknown."]
    assert money_lines(money_of(paid(outputs=0), unmeasured())) == ["Known cost: fresh input $0.01."]


def test_writes_that_are_never_read_cost_more_than_they_save():
    assert money_lines(money_of(paid(40_000, written=40_000)))[1] == "Caching cost $0.10 more than it saved."


@pytest.mark.parametrize(
    ("after_the_stop", "cut_short", "redone"),
    [
        ([], "0.055", "0"),
        ([("judge", 500)], "0", "0"),  # only the judge ran again
        ([("agent", 5000), ("judge", 500)], "0", "0"),  # it went on where it was
        ([("agent", 1010), ("agent", 3500), ("judge", 500)], "0", "0.055"),
        ([("agent", 1000)], "0.07", "0"),  # started over, and still not judged: counted once
    ],
)
def test_what_was_paid_for_cases_cut_short_or_redone(after_the_stop, cut_short, redone):
    first_try = [paid(1000, case="a"), paid(3500, case="a"), refused("judge", case="a")]
    later = [paid(size, lane=lane, case="a") for lane, size in after_the_stop]
    record = money_of(*first_try, *later).record
    assert (record["cut_short"]["cost_usd"], record["redone"]["cost_usd"]) == (Decimal(cut_short), Decimal(redone))


def test_a_case_that_was_turned_away_before_it_spent_was_not_redone():
    assert (money_of(refused(case="a"), *conversation("a"))).record["redone"]["cases"] == 0


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"turns": 9}, "3.0× the median: agent had more turns (9 against 3)."),
        ({"first": 50_000}, "agent had longer context (50,000 tokens a turn against 10,000)."),
        ({"outputs": 2100, "reasoning": 2000}, "agent had more reasoning (2,000 tokens a turn against 0)."),
        ({"outputs": 2100}, "agent had longer replies (2,100 tokens a turn against 100)."),
        ({"cached": 0}, "agent had a colder cache (0% cached against 90%)."),
        ({"model": "plain"}, "mostly in agent; none of its counts stands out."),
    ],
)
def test_an_expensive_case_is_explained_by_the_count_that_differs(change, why):
    usual = {"first": 10_000, "cached": 0.9}
    others = [call for name in "abcd" for call in conversation(name, **usual)]
    money = money_of(*others, *conversation("big", **usual | change))
    (expensive,) = money.record["dear_cases"]
    assert len(expensive["causes"]) <= 1
    assert money_lines(money)[2].startswith("Most expensive case: big, ") and money_lines(money)[2].endswith(why)


def test_the_median_leaves_out_cases_cut_short_and_needs_three():
    whole = [call for name in "ab" for call in conversation(name)]
    cut = [call for name in "xyz" for call in (paid(case=name), refused(case=name))]
    assert (money_of(*whole, *cut)).medians == {}
    assert (money_of(*whole, *cut, *conversation("c"))).medians[""].nanousd == 45_000_000


def growing(**changes):
    """Ten cases of ten turns, 875,000 input tokens in all."""
    shape = {"turns": 10, "first": 2000, "growth": 1500} | changes
    return [call for number in range(10) for call in conversation(f"case-{number}", **shape)]


def test_a_lane_that_resends_its_context_uncached_is_pointed_out_with_an_estimate():
    money = money_of(*growing())
    # 720,000 tokens would be read at $1 in place of $10, and 135,000 written at $12.50.
    assert money_lines(money)[-1] == (
        "agent resends a growing context: 875,000 input tokens, 0% cached. Caching could save an estimated $6.14."
    )
    assert money.record["cold_lanes"][0]["estimated_resent_tokens"] == 720_000
    without_ids = money_of(*(replace(call, case=None) for call in growing()))
    assert without_ids.record["cold_lanes"] == money.record["cold_lanes"]


def test_no_saving_is_made_up_where_no_cache_price_is_known():
    money = money_of(*growing(model="plain"))
    assert money_lines(money)[-1].endswith("0% cached. No cache price is known to estimate a saving.")


@pytest.mark.parametrize(
    "calls",
    [
        growing(cached=0.5),
        growing(growth=0, first=9000),
        growing(first=100, growth=50),
        [paid(5000 + 7919 * number % 4001 * (number % 2), case="a") for number in range(100)],
        [replace(call, started_us=number * 600 * 10**6) for number, call in enumerate(growing())],
        [replace(call, cost_nanousd=0, cost_basis="free") for call in growing()],
    ],
    ids=["cached", "not growing", "too short to cache", "unrelated prompts", "too far apart", "free"],
)
def test_other_lanes_draw_no_comment(calls):
    assert (money_of(*calls)).record["cold_lanes"] == []


def test_the_receipt_never_has_more_than_three_lines():
    big = conversation("big", turns=40, first=2000, growth=1500)
    money = money_of(*growing(), *big, paid(9000, 8000, lane="synthetic_user", case="x"), refused(case="x"))
    assert money.record["dear_cases"] and money.record["cold_lanes"] and money.record["cut_short"]["cases"]
    assert Counter(line.count("\n") for line in money_lines(money)) == {0: 3}
