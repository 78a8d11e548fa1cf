import asyncio
from collections import Counter
from functools import partial

import asyncpg
import pytest

from lanemeter.budgets.admission import HELD, Guard
from lanemeter.budgets.balances import TOTAL, Bucket
from lanemeter.budgets.limits import Budget
from lanemeter.budgets.pacing import Pace, PaceTimes
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import now_us, open_ledger
from lanemeter.ledger.rounds import SnapshotQuery
from ledger.records import paid, pending
from postgres import SlowLink, pgbouncer
from rig import budget

pytestmark = pytest.mark.slow


async def test_a_read_and_a_commit_are_one_round_trip_each(postgres):
    case, pace = Bucket("case", "r", "c"), Pace(Budget("pace", {"calls": 60}), "calls")
    async with SlowLink(postgres.new_schema()) as link, open_ledger(link.url, create=True) as ledger:
        for number in range(2):  # the first also learns each statement's types
            link.round_trips = 0
            admitting = ledger.round("a")
            query = SnapshotQuery([TOTAL], ["m"], ["r"], [case], [pace.stored_name], top_ups=True, claims=True)
            paces = PaceTimes((await admitting.read(query)).paces_us, {})
            paces.take(pace, 1, now_us())
            guards = [Guard(TOTAL, None, HELD["usd"], 0)]
            await admitting.commit(decided=[pending(number)], guards=guards, starts_us={case: 1}, paces=paces)
            await ledger.round("a", [paid(pending(number))]).commit()
        assert link.round_trips == 3


async def test_a_lone_call_takes_at_most_six_round_trips(site, postgres):
    async with SlowLink(postgres.new_schema()) as link:
        await site.serve(f'ledger = "{link.url}"', budget(usd=100), budget("cases", per="case", usd=1))
        taken = []
        for number in range(8):
            before = link.round_trips
            assert (await site.call(run="r", case=str(number))).status == 200
            taken.append(link.round_trips - before)
        await site.proxy.drain(0)
    assert 2 <= min(taken) <= 6  # the others may have met a heartbeat


async def test_statuses_take_the_same_queries_for_any_number_of_runs(postgres):
    budgets = [Budget(per, {"usd": 9}, per=per) for per in ("case", "run", "day", "total")]
    budgets.append(Budget("runaway", {"usd": 9}, per="case", times_median=3))
    async with SlowLink(postgres.new_schema()) as link, open_ledger(link.url, create=True) as ledger:
        await ledger.record(paid(pending(number, run=str(number), case="c")) for number in range(250))
        read = partial(asyncio.to_thread, ledger.reader.balances.statuses, budgets, now_us())
        await read()
        link.round_trips = 0
        assert len(await read()) == 3 * 250 + 2
        assert link.round_trips == 7


async def test_replicas_keep_a_cap_exact_through_a_pooler(site, postgres):
    url = postgres.new_database()
    with pgbouncer(url) as pooled:
        first = await site.serve(f'ledger = "{pooled}"', budget(usd=1, strict=True))
        second = await site.add_proxy()
        assert await site.statuses(24, urls=(first, second)) == Counter({200: 10, 403: 14})
        assert (await site.get("/lanemeter/report")).json["total"]["calls"] == 10


async def test_guards_hold_in_a_database_whose_transactions_are_repeatable_read(postgres):
    url = postgres.new_database()
    admin = await asyncpg.connect(url)
    await admin.execute(
        f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = 'repeatable read'"
    )
    await admin.close()
    async with open_ledger(url, create=True) as ledger:
        alone = [Guard(TOTAL, None, HELD["calls"], 0)]
        racing = (ledger.round("a").commit(decided=[pending(n, lane=str(n))], guards=alone) for n in range(6))
        assert sum(done.admitted for done in await asyncio.gather(*racing)) == 1


async def test_a_database_that_cannot_store_every_id_is_refused(postgres):
    with pytest.raises(LedgerError, match="UTF8"):
        async with open_ledger(postgres.new_database("--encoding=LATIN1", "--locale=C", "--template=template0")):
            pass


@pytest.mark.parametrize("password", ["hunter2", "hun/ter2", "hun?ter2", "hun@ter2"])
async def test_a_database_password_is_never_printed(password):
    with pytest.raises(LedgerError) as caught:
        async with open_ledger(f"postgresql://me:{password}@127.0.0.1:1/spend"):
            pass
    assert "hun" not in str(caught.value) and "ter2" not in str(caught.value)


async def test_a_read_that_comes_after_closing_fails_at_once(postgres):
    async with open_ledger(postgres.new_schema(), create=True) as ledger:
        pass
    with pytest.raises(LedgerError, match="has been closed"):
        ledger.reader.totals()
