"""Arms under a shared budget. Amounts are in tokens, and each arm's harness keeps a few cases going."""

from collections import deque

import pytest

from lanemeter.budgets.balances import Bucket
from rig import budget
from server.gate.driver import Driver, state, states


class Arm:
    """Runs its ids in order, `at_once` at a time. Each case is one call, which takes `steps` steps."""

    def __init__(self, name, cost, *, steps=1, at_once=3, ids=range(12), model="m"):
        self.name, self.cost, self.steps, self.at_once = name, cost, steps, at_once
        self.model = model
        self.todo = deque(map(str, ids))
        self.calling = {}
        self.finished = []

    async def step(self, gate):
        for ticket in list(self.calling):
            self.calling[ticket] += state(ticket) == "admitted"
            if self.calling[ticket] == self.steps:
                await gate.settle(ticket, self.cost)
                await gate.report(ticket.call.case, arm=self.name)
                self.finished.append(ticket.call.case)
            if self.calling[ticket] == self.steps or state(ticket) not in ("admitted", "waiting"):
                del self.calling[ticket]
        while self.todo and len(self.calling) < self.at_once:
            ticket = gate.enter(self.cost, case=self.todo.popleft(), arm=self.name, model=self.model, outer=())
            self.calling[ticket] = 0


async def sweep(gate, *arms):
    """Return how many steps of a tenth of a second it took."""
    for steps in range(400):
        for arm in arms:
            await arm.step(gate)
        await gate.pass_time()
        if not any(arm.calling for arm in arms):
            return steps
    raise AssertionError("the sweep never ends")


@pytest.fixture
async def capped(ledger):
    return lambda tokens, **settings: Driver(ledger, budget("cap", usd=tokens / 1000, **settings))


@pytest.mark.parametrize(("cheap", "costly", "limit"), [(10, 10, 130), (1, 100, 650), (10, 30, 250)])
async def test_a_quick_arm_waits_so_that_a_cut_sweep_has_the_same_samples_in_each(capped, cheap, costly, limit):
    quick, slow = Arm("quick", cheap), Arm("slow", costly, steps=4)
    await sweep(capped(limit), quick, slow)
    assert sorted(quick.finished) == sorted(slow.finished) == list("012345")


async def test_no_arm_waits_while_money_is_ample(capped):
    quick, slow = Arm("quick", 10), Arm("slow", 10, steps=30)
    gate = capped(10**6)
    for _ in range(8):
        for arm in (quick, slow):
            await arm.step(gate)
        await gate.pass_time()
    assert (len(quick.finished), slow.finished) == (12, [])


async def test_no_arm_waits_for_one_whose_every_call_is_refused(capped):
    good = Arm("good", 10)
    assert await sweep(capped(10**6), good, Arm("typo", 10, model="unpriced", at_once=1, ids=range(4))) < 10
    assert len(good.finished) == 12


async def test_a_case_whose_first_lane_names_no_arm_neither_waits_for_itself_nor_is_cut(capped):
    gate = capped(155)
    outcomes = []
    for case in map(str, range(9)):
        for lane, arm, cost in (("synthetic_user", "", 5), ("agent", "b", 10), ("judge", "b", 5)):
            ticket = await gate.ask(cost, lane=lane, case=case, arm=arm, outer=())
            outcomes.append(state(ticket))
            if state(ticket) != "admitted":
                break
            await gate.settle(ticket, cost)
        await gate.report(case, arm="b")
        await gate.pass_time()
    assert outcomes == ["admitted"] * 21 + ["budget_exceeded"] * 2


async def test_a_baseline_does_not_take_another_arms_ending_for_its_own(capped):
    gate = capped(230)
    for case in "01":
        await gate.spend(90, case=case, outer=())
        if case == "0":
            await gate.spend(10, case=case, outer=())
            await gate.report(case)
        await gate.spend(1, case=case, arm="new")
        await gate.report(case, arm="new")
    assert state(await gate.ask(10, case="1", outer=())) == "admitted"


async def test_arms_that_take_turns_are_cut_at_the_same_sample(capped):
    gate = capped(130)
    served = []
    for case in "01234":
        for arm, cost in (("cheap", 10), ("costly", 30)):
            ticket = await gate.ask(cost, case=case, arm=arm, outer=())
            if state(ticket) == "admitted":
                await gate.settle(ticket, cost)
                await gate.report(case, arm=arm)
                served.append(case)
    assert served == list("001122")


@pytest.mark.parametrize("ids", [range(2), range(100, 102)], ids=["fewer samples", "other samples"])
async def test_money_is_not_kept_for_cases_that_an_arm_will_never_run(capped, ids):
    long, short = Arm("long", 10), Arm("short", 10, ids=ids)
    await sweep(capped(140), long, short)
    assert (len(long.finished), len(short.finished)) == (12, 2)


async def test_a_paused_sweep_is_offered_enough_for_a_case_in_every_arm(capped):
    gate = capped(45, on_empty="pause")
    for arm, cost in (("cheap", 1), ("costly", 43)):
        await gate.settle(await gate.ask(1, case="0", arm=arm, outer=()), cost)
        await gate.report("0", arm=arm)
    tickets = [await gate.ask(1, case="1", arm=arm, outer=()) for arm in ("cheap", "costly")]
    [pause] = gate.state.pauses
    await gate.top_up(round(1000 * float(pause.command.split()[4])))
    await gate.pass_time(polls=2)
    await gate.settle(tickets[0], 1)
    await gate.report("1", arm="cheap")
    await gate.pass_time()
    assert states(*tickets) == ["admitted", "admitted"]


async def test_each_arm_of_an_id_has_its_own_per_case_limit_and_a_top_up_raises_all(capped):
    gate = capped(10, per="case")
    for arm in "xy":
        await gate.spend(10, case="c", arm=arm)
    assert states(*[await gate.ask(1, case="c", arm=arm) for arm in "xy"]) == ["budget_exceeded"] * 2
    await gate.top_up(5, Bucket("case", "r", "c"))
    await gate.pass_time(2)
    assert states(*[await gate.ask(1, case="c", arm=arm) for arm in "xy"]) == ["admitted"] * 2


@pytest.mark.parametrize("order", [1, -1])
async def test_a_case_has_one_limit_though_only_one_of_its_lanes_names_the_arm(capped, order):
    gate = capped(10, per="case")
    first, second = [{"lane": "agent", "arm": "x"}, {"lane": "judge"}][::order]
    await gate.spend(6, case="c", **first)
    await gate.spend(4, case="c", **second)
    assert states(*[await gate.ask(1, case="c", **labels) for labels in (first, second)]) == ["budget_exceeded"] * 2
    [status] = gate.ledger.reader.balances.statuses(gate.config.budget_rules(), gate.clock.now_us())
    assert (status.bucket.arm, status.left) == ("x", 0)


async def test_a_baseline_with_no_arm_has_a_limit_of_its_own(capped):
    gate = capped(10, per="case")
    await gate.spend(10, case="c", arm="new")
    assert state(await gate.ask(1, case="c")) == "admitted"
