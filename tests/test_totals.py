import pytest
from msgspec.structs import astuple, replace

from lanemeter.calls import Usage
from lanemeter.ledger.selection import CallSum
from lanemeter.totals import MAX_MODELS, NO_MODEL, OTHER_MODELS, Totals, split_tokens
from ledger.records import NOON, interrupted, paid, pending, refused

USAGE = Usage(100, 20, 7, 40, 9)
SPLIT = {"uncached_input": 73, "cache_read": 20, "cache_write": 7, "visible_output": 31, "reasoning": 9}
HELD = pending(hold_tokens=1000)


def totals(**figures):
    return Totals("agent", "p", "m", **figures)


@pytest.mark.parametrize(
    ("usage", "split"),
    [
        (Usage(), (0, 0, 0, 0, 0)),
        (Usage(5, None, None, 3), (5, 0, 0, 3, 0)),
        (USAGE, tuple(SPLIT.values())),
        (Usage(10, 11, 1, 3, 4), (0, 10, 0, 0, 3)),
        (Usage(10, 4, 9), (0, 4, 6, 0, 0)),
    ],
)
def test_tokens_split_into_counts_that_add_up(usage, split):
    assert split_tokens(usage) == split


def test_the_labels_that_metrics_and_stored_totals_have_never_change():
    assert (MAX_MODELS, OTHER_MODELS, NO_MODEL) == (200, "other", "unknown")


def test_new_totals_are_all_zeros():
    assert set(astuple(totals())[3:]) == {0}


@pytest.mark.parametrize(
    ("call", "figures"),
    [
        (paid(HELD, usage=USAGE, delivered=True), {"ok": 1, "cost_nanousd": 7, **SPLIT}),
        (paid(HELD, usage=Usage(), delivered=False), {"ok": 1, "cost_nanousd": 7, "undelivered_nanousd": 7}),
        (paid(HELD, 51, usage=Usage(), outcome="failed"), {"failed": 1, "cost_nanousd": 51, "overruns": 1}),
        (paid(HELD, None, usage=Usage(), cost_basis="unpriced"), {"ok": 1, "unpriced": 1}),
        (interrupted(HELD), {"interrupted": 1, "unmeasured": 1, "estimated_nanousd": 50}),
        (refused(HELD), {"refused": 1}),
        (replace(refused(HELD), reason="stopped_early"), {"stopped_early": 1}),
    ],
)
def test_what_a_row_adds_each_time(call, figures):
    counted = totals()
    counted.count(call)
    counted.count(call)
    assert counted == totals(first_us=NOON, **{name: 2 * figure for name, figure in figures.items()})


def test_totals_start_with_their_earliest_call():
    counted = totals()
    for number in (5, 2, 9):
        counted.count(refused(pending(number)))
    assert counted.first_us == NOON + 2


def test_a_correction_adds_only_what_is_new_and_never_lowers_a_counter():
    earlier = paid(HELD, 3, usage=Usage(100, 30, 0, 10))
    counted = totals()
    counted.correct(paid(HELD, usage=USAGE), earlier)
    more = {"uncached_input": 3, "cache_write": 7, "visible_output": 21, "reasoning": 9}
    assert counted == totals(first_us=NOON, cost_nanousd=4, **more)

    for late in (paid(HELD, 1, usage=Usage()), paid(HELD, None, usage=Usage())):
        for before in (earlier, interrupted(HELD)) if late.cost_nanousd is None else (earlier,):
            counted = totals()
            counted.correct(late, before)
            assert counted == totals(first_us=NOON)

    counted.correct(paid(HELD, usage=Usage()), interrupted(HELD))
    assert counted.cost_nanousd == 7


def test_an_estimate_is_withdrawn_whole():
    counted = totals(estimated_nanousd=70)
    counted.withdraw_estimate(interrupted(HELD))
    counted.withdraw_estimate(paid(HELD))
    assert counted == totals(first_us=NOON, estimated_nanousd=20)


def test_the_sum_of_one_call_has_its_figures():
    call = paid(HELD, usage=USAGE, reason="r", budget="b", delivered=True, estimated_nanousd=2)
    one = CallSum.of(call, ("key",))
    for name in set(CallSum.__struct_fields__) - {"key", "calls", "durations", "first_bytes"}:
        assert getattr(one, name) == getattr(USAGE if name.endswith("_tokens") else call, name)
    assert (one.key, one.calls) == (("key",), 1)


def test_only_successful_calls_have_latencies_and_only_when_asked():
    call = paid(HELD, duration_ms=9.6, first_byte_ms=2.2)
    timed = CallSum.of(call, latencies=True)
    assert (timed.durations, timed.first_bytes) == ({10: 1}, {2: 1})
    failed = replace(call, outcome="failed")
    for untimed in (CallSum.of(call), CallSum.of(failed, latencies=True), CallSum.of(paid(HELD), latencies=True)):
        assert (untimed.durations, untimed.first_bytes) == ({}, {})
