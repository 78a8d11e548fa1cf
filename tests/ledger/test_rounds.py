import asyncio

from lanemeter.budgets.admission import HELD, SPENT, Guard
from lanemeter.budgets.balances import TOTAL, Bucket
from lanemeter.budgets.holds import ModelHistory
from lanemeter.budgets.limits import CaseRecord, Halt, LimitKey, QueueClaim
from lanemeter.budgets.pacing import PaceTimes
from lanemeter.cases import CaseReport
from lanemeter.ledger.ledger import now_us
from lanemeter.ledger.rounds import SnapshotQuery
from ledger.records import paid, pending, refused, rows, total

KEY = LimitKey("cap", TOTAL, "usd")


def at_most(nanousd, lanes=None):
    return Guard(TOTAL, lanes, SPENT["usd"] + HELD["usd"], nanousd)


async def admit(ledger, call, *guards, settling=()):
    return (await ledger.round("a", settling).commit(decided=[call], guards=guards)).admitted


async def test_a_guard_counts_its_lanes_after_the_rounds_settlements(ledger):
    await ledger.record([paid(pending(0, lane="judge"), 100)])
    assert await admit(ledger, pending(1), at_most(100), at_most(0, ("agent",)))
    assert not await admit(ledger, pending(2), at_most(150), at_most(49, ("agent",)))
    assert await admit(ledger, pending(2), at_most(107), settling=[paid(pending(1))])

    # The settlement is written although the admission is not.
    assert not await admit(ledger, pending(3), at_most(113), settling=[paid(pending(2))])
    assert [call.outcome for call in await rows(ledger)] == ["ok"] * 3
    assert not await admit(ledger, pending(3), Guard(Bucket("run", "new"), None, HELD["calls"], -1))


async def test_processes_that_race_never_pass_a_guard(ledger, other):
    racing = (admit((ledger, other)[number % 2], pending(number), at_most(500 - 50)) for number in range(30))
    assert sum(await asyncio.gather(*racing)) == 10
    assert (await total(ledger)).held_nanousd == 500


async def test_a_round_reads_what_others_wrote_and_its_own_settlements(ledger, other):
    call = pending(run="r", case="c")
    halt = Halt("r", "cap", TOTAL, "usd", 5)
    history = ModelHistory().after(paid(call))
    await other.join("b", None, [])
    await other.round("b").commit(decided=[call], halts=[halt], histories={"m": history}, claims=[QueueClaim(KEY, 1)])
    await other.round("dead").commit(claims=[QueueClaim(KEY, 2)])
    await other.top_up(KEY, 3)
    await other.record_cases([CaseReport("r", "c", 1, "finished")])
    await other.record_run("r", expected_cases=4)
    case, new = Bucket("case", "r", "c"), Bucket("case", "r", "new")
    await other.round("b").commit(starts_us={case: 9}, paces=PaceTimes({}, {"used": 8}))

    query = SnapshotQuery([TOTAL, Bucket("run", "x")], ["m", "new"], ["r", ""], [case, new], top_ups=True, claims=True)
    query.paces = ["used", "new"]
    this_round = ledger.round("a", [paid(call)])
    snapshot = await this_round.read(query)
    settled = snapshot.balances[TOTAL]["agent"]
    assert (settled.cost_nanousd, settled.held_nanousd, snapshot.balances[Bucket("run", "x")]) == (7, 0, {})
    report = CaseReport("r", "c", 1, "finished")
    assert await this_round.all_cases(["r", None]) == {"r": [CaseRecord({"agent": settled}, None, report)], None: []}
    assert snapshot.cases == {case: CaseRecord({"agent": settled}, 9, report), new: CaseRecord({})}
    assert await this_round.recent_starts({"r": 8, None: 0}) == {"r": {case: 9}, None: {}}
    assert snapshot.paces_us == {"used": 8, "new": 0}
    assert [await ledger.round("a").cases_to_start(run) for run in "rx"] == [3, None]
    assert snapshot.histories == {"m": history, "new": ModelHistory()}
    assert (snapshot.halts, snapshot.top_ups, snapshot.claims) == (
        {"r": [halt], "": []},
        {KEY: 3},
        [QueueClaim(KEY, 1)],
    )
    assert (await other.round("b").read(SnapshotQuery(claims=True))).claims == []


async def test_a_settlement_replaces_an_interruption_that_its_process_never_saw(ledger, other):
    await admit(ledger, pending(0))
    await other.interrupt_orphans(now_us())
    # What was judged rested on the row being still held, so it is judged again.
    assert not await admit(ledger, pending(1), settling=[paid(pending(0))])
    balance = await total(ledger)
    assert (balance.cost_nanousd, balance.estimated_nanousd, balance.held_nanousd, balance.calls) == (7, 0, 0, 1)


async def test_a_refusal_releases_a_hold_whether_or_not_that_was_written(ledger, other):
    await admit(other, pending(0))
    await ledger.round("a", [refused(pending(0)), refused(pending(1))]).commit()
    assert not await admit(other, pending(1))  # a commit that was given up on, and arrives late
    balance = await total(ledger)
    assert (balance.refused, balance.held_nanousd, balance.held_calls) == (2, 0, 0)


async def test_a_settlement_that_cannot_be_written_is_charged_its_hold_and_spoils_no_other(ledger):
    calls = [pending(number) for number in range(5)]
    await ledger.round("a").commit(decided=calls)
    spoiled = [paid(calls[1], 2**70), paid(calls[2], response_id="\ud800"), paid(calls[3], "seven")]
    this_round = ledger.round("a", [paid(calls[0]), *spoiled, paid(calls[4])])
    await this_round.read(SnapshotQuery([TOTAL]))
    done = await this_round.commit(decided=[pending(5)])
    assert ([call for call, _ in done.unwritable], done.admitted) == (spoiled, False)
    assert [call.outcome for call in await rows(ledger)] == ["ok", *["interrupted"] * 3, "ok"]
    assert (await total(ledger)).spent("usd") == 2 * 7 + 3 * 50
    assert await admit(ledger, pending(5))
