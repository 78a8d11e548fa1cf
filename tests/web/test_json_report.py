"""The JSON report."""

import json

import pytest

from reports.calls import on_plan, row
from rig import PRICE, budget, table
from web.markup import record


async def test_the_route_answers_as_the_command_does(site, ledger_url):
    await site.serve(f"ledger = {json.dumps(ledger_url)}", budget(per="case", usd=1))
    for lane, case in (("agent", "a/1"), ("judge", "a/1"), ("judge", "b")):
        await site.call(lane=lane, run="r", case=case)
    reply = await site.get("/lanemeter/report", params={"run": "r", "case": "a/1", "by": "lane,model", "since": "1h"})
    _, out, _ = await site.cli("report", "--run", "r", "--case", "a/1", "--by", "lane,model", "--format", "json")
    assert reply.json == json.loads(out) and reply.json["total"]["cost_usd"] == "0.2"


@pytest.mark.parametrize(
    "query", ["rnu=r", "run=a&run=b", "lane=jugde", "case=", "run=%00", "since=x", "reprice=maybe", "top=-1", "sort=up"]
)
async def test_a_bad_query_is_refused_rather_than_widened(site, query):
    await site.serve()
    assert (await site.get(f"/lanemeter/report?{query}")).status == 400


async def test_a_configured_lane_without_calls_is_known(site):
    await site.serve(table("[lanes.critic]"))
    assert (await site.get("/lanemeter/report?lane=critic")).json["total"]["calls"] == 0


async def test_the_route_can_reprice(site):
    await site.serve(prices=PRICE.replace("1000", "2000"))
    await record(site, row())
    assert (await site.get("/lanemeter/report?reprice=true")).json["total"]["cost_usd"] == "0.2"


async def test_the_route_reprices_a_provider_that_is_no_longer_free(site):
    await site.serve()
    await record(site, on_plan(billing="free"))
    assert (await site.get("/lanemeter/report?reprice=true")).json["total"]["cost_usd"] == "0.1"
