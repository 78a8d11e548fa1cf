"""Admission as tables. Every limit is 100 unless a row says otherwise."""

import pytest

from lanemeter.budgets.admission import Admit, Refuse, Rules, Wait, WaitQueue
from lanemeter.budgets.balances import TOTAL, Balance, Bucket, bucket_of
from lanemeter.budgets.limits import Budget, Halt, LimitKey, Snapshot
from lanemeter.budgets.whole_cases import CasePosition, CaseRecord, RunCases
from lanemeter.calls import HOUR_US, BatchItems, Call, RequestEstimate
from lanemeter.cases import CaseReport

KEY = LimitKey("cap", TOTAL, "usd")
TURN = WaitQueue(KEY)
NEW_CASES = WaitQueue(KEY, "start", "r")
CASE = Bucket("case", "r", "c")
PLAIN = RequestEstimate(0)
BATCH = RequestEstimate(0, batch=(BatchItems(1, PLAIN),))


def cap(name="cap", **options):
    return Budget(name, options.pop("limits", {"usd": 100}), **options)


def call(hold=10, lane="agent", at_us=0, case="c", **fields):
    return Call("", at_us, lane, "p", "chat", run="r", case=case, hold_nanousd=hold, **fields)


def ledger(spent=0, held=0, probes=0, lane="agent", bucket=TOTAL, **more):
    balance = Balance(cost_nanousd=spent, held_nanousd=held, held_probes=probes)
    return Snapshot(balances={CASE: {}, bucket: {lane: balance}}, **more)


def judge(budgets, sent, snapshot, ahead=(), estimate=PLAIN, position=None):
    return Rules(budgets if isinstance(budgets, list) else [budgets]).judge(sent, estimate, snapshot, ahead, position)


def among(budget, finished=(), running=(), *, lane="agent", older=None, by_client=True):
    """The place of a new case, or of one that started after `older` of the running ones."""
    cases = RunCases([budget])
    for number, cost in enumerate([*running, *finished]):
        report = CaseReport("r", "", 10**6, "finished") if number >= len(running) else None
        lanes = {lane: Balance(cost_nanousd=cost, calls=1, last_us=1)}
        cases.observe(Bucket("case", "r", f"other {number}"), CaseRecord(lanes, number, report), 1, is_waiting=True)
    return CasePosition(cases, is_new=older is None, started_us=older or 0, by_client=by_client)


def word(verdict):
    if isinstance(verdict, Refuse):
        return verdict.cause
    if isinstance(verdict, Wait):
        return f"pause: {verdict.deferred_refusal.cause}" if verdict.deferred_refusal else "wait"
    return "warn" if verdict.warnings else "admit"


@pytest.mark.parametrize(
    ("spent", "held", "hold", "ahead", "plain", "strict", "batch"),
    [
        (0, 0, 10, [], "admit", "admit", "admit"),
        (60, 30, 10, [], "admit", "admit", "admit"),
        (60, 31, 10, [], "wait", "wait", "wait"),
        (90, 1, 10, [], "wait", "wait", "wait"),
        (90, 0, 10, [], "admit", "admit", "admit"),
        (91, 0, 10, [], "admit", "strict", "batch"),
        (99, 0, 500, [], "admit", "strict", "batch"),
        (100, 0, 0, [], "empty", "empty", "empty"),
        (100, 50, 10, [TURN], "empty", "empty", "empty"),
        (0, 0, 10, [TURN], "wait", "wait", "wait"),
        (0, 0, 10, [NEW_CASES], "admit", "admit", "admit"),
    ],
)
def test_the_five_rules(spent, held, hold, ahead, plain, strict, batch):
    scene = call(hold), ledger(spent, held), ahead
    assert word(judge(cap(), *scene)) == plain
    assert word(judge(cap(strict=True), *scene)) == strict
    assert word(judge(cap(), *scene, estimate=BATCH)) == batch
    assert word(judge(cap(blocks=False), *scene)) == ("warn" if spent >= 100 else "admit")
    paused = strict if strict in ("admit", "wait") else f"pause: {strict}"
    assert word(judge(cap(strict=True, pauses=True), *scene)) == paused


@pytest.mark.parametrize(
    ("spent", "held", "probes", "is_probe", "expected"),
    [
        (0, 0, 0, True, "admit"),
        (99, 0, 0, True, "admit"),
        (50, 49, 0, True, "admit"),
        (50, 50, 0, True, "wait"),  # it would be a second call that does not fit
        (0, 500, 0, True, "wait"),
        (0, 0, 1, True, "wait"),
        (0, 0, 1, False, "admit"),
        (95, 0, 1, False, "wait"),  # the probe is already the one call that may pass the limit
    ],
)
def test_a_probe_counts_as_the_one_call_that_may_not_fit(spent, held, probes, is_probe, expected):
    sent = call(None, probe=True) if is_probe else call()
    assert word(judge(cap(), sent, ledger(spent, held, probes))) == expected


@pytest.mark.parametrize(
    ("unit", "balance", "expected"),
    [
        ("tokens", Balance(tokens=60, held_tokens=30), "admit"),
        ("tokens", Balance(tokens=60, held_tokens=31), "wait"),
        ("tokens", Balance(tokens=95, held_probes=1), "admit"),
        ("calls", Balance(calls=60, held_calls=39), "admit"),
        ("calls", Balance(calls=60, held_calls=40), "wait"),
        ("calls", Balance(calls=100), "empty"),
    ],
)
def test_tokens_and_calls_bind_even_a_free_provider_and_a_probe(unit, balance, expected):
    snapshot = Snapshot(balances={TOTAL: {"agent": balance}})
    for sent in (call(0, hold_tokens=10, billing="free"), call(None, hold_tokens=10, probe=True)):
        assert word(judge(cap(limits={unit: 100}), sent, snapshot)) == expected


def test_dollars_do_not_bind_a_free_provider_or_a_lane_that_is_not_covered():
    assert judge(cap(), call(0, billing="plan"), ledger(100)) == Admit()
    assert judge(cap(lanes=("judge",)), call(), ledger(100, lane="judge")) == Admit()
    assert word(judge(cap(lanes=("agent",)), call(), ledger(100, lane="judge"))) == "admit"


@pytest.mark.parametrize(
    ("budgets", "sent", "estimate", "expected"),
    [
        ([cap()], call(None), PLAIN, "unpriced"),
        ([cap(allow_unpriced=True)], call(None), PLAIN, "admit"),
        ([cap(blocks=False)], call(None), RequestEstimate(0, unmeterable=True), "admit"),
        ([cap(strict=True)], call(None, probe=True), PLAIN, "unpriced"),
        ([cap(limits={"usd": 100, "tokens": 9})], call(None), PLAIN, "admit"),
        ([cap(limits={"usd": 100, "calls": 9})], call(None), PLAIN, "unpriced"),
        ([cap(), cap("n", limits={"tokens": 9})], call(None), PLAIN, "unpriced"),
        ([cap()], call(), RequestEstimate(0, unmeterable=True), "unmeterable"),
        ([cap(limits={"calls": 9})], call(), BATCH, "unmeterable"),
        ([cap(limits={"usd": 0}, pauses=True)], call(None), PLAIN, "unpriced"),
        ([cap(limits={"usd": 0}, pauses=True)], call(), RequestEstimate(0, unmeterable=True), "unmeterable"),
    ],
)
def test_a_call_that_cannot_be_held_is_refused_and_never_paused(budgets, sent, estimate, expected):
    assert word(judge(budgets, sent, ledger(), estimate=estimate)) == expected


def test_a_refusal_beats_a_pause_and_a_paused_call_holds_up_no_other_queue():
    crowded = cap("crowded", limits={"usd": 110})
    roomless = cap("roomless", limits={"usd": 111})
    snapshot = ledger(100, 5)
    assert [queue.limit.budget for queue in judge([crowded, roomless], call(), snapshot).queues] == [
        "crowded",
        "roomless",
    ]
    assert list(judge([crowded, cap(pauses=True), cap("later", pauses=True)], call(), snapshot).queues) == [TURN]
    assert word(judge([cap(pauses=True), crowded, cap("hard")], call(), snapshot)) == "empty"


def test_a_pause_that_has_lapsed_refuses_until_its_limit_is_raised():
    assert word(judge(cap(pauses=True), call(), ledger(120, lapsed_pauses={KEY: 100}))) == "empty"
    raised = ledger(120, lapsed_pauses={KEY: 100}, top_ups={KEY: 5})
    assert word(judge(cap(pauses=True), call(), raised)) == "pause: empty"


@pytest.mark.parametrize(
    ("spent", "held", "ahead", "expected"),
    [(49, 0, [], "admit"), (49, 1, [], "wait"), (50, 0, [], "new_case"), (0, 0, [NEW_CASES], "wait")],
)
def test_a_share_turns_new_cases_away_in_every_lane(spent, held, ahead, expected):
    budget = cap(lanes=("judge",), new_cases_until=0.5)
    snapshot = ledger(spent, held, lane="judge")
    verdict = judge(budget, call(), snapshot, ahead, position=among(budget))
    assert word(verdict) == expected
    assert expected != "wait" or list(verdict.queues) == [NEW_CASES]
    assert word(judge(budget, call(), snapshot, ahead, position=among(budget, older=0))) == "admit"


@pytest.mark.parametrize(
    ("spent", "running", "options", "expected"),
    [
        (90, [], {}, "admit"),
        (91, [], {}, "new_case"),
        (91, [], {"pauses": True}, "pause: new_case"),
        (90, [4], {"pauses": True}, "wait"),
        (75, [4], {}, "admit"),
        (76, [4], {}, "wait"),
        (88, [], {"strict": True}, "admit"),
        (89, [], {"strict": True}, "new_case"),
        (95, [4], {"new_cases_until": 1}, "admit"),
        (95, [4], {"blocks": False}, "admit"),
    ],
)
def test_a_case_needs_a_reserve_and_is_refused_only_once_none_is_running(spent, running, options, expected):
    budget = cap(**options)
    verdict = judge(budget, call(2), ledger(spent), position=among(budget, [10] * 99, running))
    assert word(verdict) == expected
    assert not isinstance(verdict, Wait) or list(verdict.queues) == [NEW_CASES]


@pytest.mark.parametrize(("rule", "expected"), [(None, "admit"), ("auto", "new_case")])
def test_a_case_that_only_a_header_names_needs_the_setting(rule, expected):
    budget = cap(new_cases_until=rule)
    assert word(judge(budget, call(2), ledger(95), position=among(budget, [10], by_client=False))) == expected


@pytest.mark.parametrize(("lane", "expected"), [("judge", "new_case"), ("agent", "admit")])
def test_a_spent_lane_stops_new_cases_only_in_a_run_that_uses_it(lane, expected):
    budget = cap(lanes=("judge",))
    assert word(judge(budget, call(), ledger(100, lane="judge"), position=among(budget, [10], lane=lane))) == expected


@pytest.mark.parametrize(
    ("spent", "older", "lane", "expected"),
    [(70, 1, "agent", "admit"), (70, 2, "agent", "wait"), (70, 2, "judge", "admit"), (99, 0, "agent", "admit")],
)
def test_when_money_is_short_the_oldest_cases_go_on(spent, older, lane, expected):
    budget = cap(lanes=("agent",))
    verdict = judge(budget, call(1, lane), ledger(spent), position=among(budget, [10] * 99, [4, 4, 4], older=older))
    assert word(verdict) == expected
    assert expected != "wait" or list(verdict.queues) == [WaitQueue(KEY, "older_cases", "r")]


def test_a_budget_that_stops_its_run_refuses_other_lanes_and_needs_no_halt():
    budget = cap(lanes=("judge",), stops_run=True)
    assert word(judge(budget, call(), ledger(99, 50, lane="judge"))) == "admit"
    stopped = judge(budget, call(), ledger(100, lane="judge"))
    assert (stopped.cause, stopped.halt) == ("run_stopped", None)


@pytest.mark.parametrize(
    ("options", "bucket", "spent", "lane"),
    [
        ({"strict": True}, TOTAL, 95, "judge"),
        ({"per": "case"}, CASE, 105, "judge"),
        ({"per": "case"}, CASE, 105, "agent"),
    ],
)
def test_a_stop_that_other_buckets_do_not_show_is_recorded_once(options, bucket, spent, lane):
    options = options | {"lanes": ("judge",)}
    snapshot = ledger(spent, lane="judge", bucket=bucket, top_ups={LimitKey("cap", bucket, "usd"): 1})
    halt = Halt("r", "cap", bucket, "usd", 101)
    assert judge(cap(**options), call(lane="judge"), snapshot).halt is None
    assert judge(cap(stops_run=True, pauses=True, **options), call(lane=lane), snapshot).deferred_refusal.halt == halt
    assert judge(cap(stops_run=True, **options), call(lane=lane), snapshot).halt == halt
    snapshot.halts["r"] = [halt]
    assert judge(cap(stops_run=True, **options), call(lane=lane), snapshot).halt is None


@pytest.mark.parametrize(
    ("halt", "at_us", "top_up", "expected"),
    [
        ({}, HOUR_US - 1, 0, "run_stopped"),
        ({}, HOUR_US, 0, "admit"),
        ({}, 0, 1, "admit"),
        ({"budget": "another"}, 0, 0, "admit"),
        ({"unit": "tokens"}, 0, 0, "admit"),
        ({"run": "another"}, 0, 0, "admit"),
    ],
)
def test_a_halt_lasts_until_its_limit_is_raised_or_its_window_ends(halt, at_us, top_up, expected):
    hour = bucket_of("hour", None, None, 0)
    halt = Halt(**{"run": "r", "budget": "cap", "bucket": hour, "unit": "usd", "limit": 100} | halt)
    snapshot = ledger(95, lane="judge", bucket=hour, halts={halt.run: [halt]})
    snapshot.top_ups[LimitKey("cap", hour, "usd")] = top_up
    budget = cap(lanes=("judge",), per="hour", strict=True, stops_run=True)
    assert word(judge(budget, call(at_us=at_us), snapshot)) == expected


def test_halts_that_are_over_do_not_hide_one_that_stands():
    hour = bucket_of("hour", None, None, HOUR_US)
    halts = [
        Halt("r", "another", hour, "usd", 100),
        Halt("r", "cap", bucket_of("hour", None, None, 0), "usd", 100),
        Halt("r", "cap", hour, "usd", 100),
    ]
    verdict = judge(
        cap(per="hour", stops_run=True), call(1, at_us=HOUR_US), ledger(95, bucket=hour, halts={"r": halts})
    )
    assert (verdict.cause, verdict.status.spent) == ("run_stopped", 95)


@pytest.mark.parametrize(
    ("budgets", "allowed"),
    [
        ([], False),
        ([cap()], True),
        ([cap(blocks=False)], False),
        ([cap(), cap(strict=True)], False),
        ([cap(), cap(strict=True, lanes=("judge",))], True),
        ([cap(), cap(strict=True, lanes=("agent",))], False),
    ],
)
def test_typical_holds_need_a_blocking_budget_and_no_strict_one(budgets, allowed):
    assert Rules(budgets).allow_typical_holds("agent") == allowed


def test_the_buckets_to_read_are_those_of_the_budgets_that_bear_on_the_call():
    judges = {"lanes": ("judge",)}
    rules = Rules(
        [cap(per="day", new_cases_until=1, **judges), cap(per="run", new_cases_until=0.5, **judges), cap(per="hour")]
    )
    assert rules.buckets(call(), HOUR_US) == {Bucket("run", "r"), Bucket("hour", window="1970-01-01T01")}


BUDGETS = [
    cap(limits={"usd": 10}),
    cap(limits={"usd": 10}, strict=True),
    cap(limits={"usd": 10}, new_cases_until=0.6),
    cap(limits={"usd": 10}, lanes=("judge",), stops_run=True),
]


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("sent", [call(0), call(4), call(None, probe=True)])
def test_guards_hold_where_a_call_was_admitted_and_nowhere_that_it_would_not_be(budget, sent):
    lanes = [
        {"judge": Balance(cost_nanousd=spent, held_nanousd=held, held_probes=probes)}
        for spent in range(12)
        for held in range(12)
        for probes in (0, 1)
    ]
    position = among(budget, by_client=False)
    verdicts = [judge(budget, sent, Snapshot(balances={TOTAL: each}), position=position) for each in lanes]

    def hold_in(guards, balances):
        return all(guard.sum_of(balances) <= guard.at_most for guard in guards)

    for balances, verdict in zip(lanes, verdicts, strict=True):
        assert not isinstance(verdict, Admit) or hold_in(verdict.guards, balances)
    for guards in {verdict.guards for verdict in verdicts if isinstance(verdict, Admit)}:
        for balances, verdict in zip(lanes, verdicts, strict=True):
            assert isinstance(verdict, Admit) or not hold_in(guards, balances)


def test_a_guard_counts_only_its_budgets_lanes():
    [guard] = judge(cap(lanes=("agent",)), call(), ledger()).guards
    assert guard.sum_of({"agent": Balance(cost_nanousd=7), "judge": Balance(cost_nanousd=500)}) == 7


def test_an_unspent_window_lets_one_case_start_however_costly_the_others_were():
    assert word(judge(cap(), call(), ledger(), position=among(cap(), [500]))) == "admit"


def test_a_refusal_that_records_a_halt_still_names_its_cause_and_limit():
    refusal = judge(cap(strict=True, stops_run=True), call(), ledger(95))
    assert refusal.halt is not None
    assert (refusal.cause, refusal.status.key) == ("strict", KEY)
