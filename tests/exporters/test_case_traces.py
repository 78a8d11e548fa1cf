"""A case is one trace, under a span that agrees with `lanemeter cases`."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from exporters.collectors import attributes
from lanemeter import case_traces
from lanemeter.config.loading import load_config
from lanemeter.proxy import running_proxy
from rig import answer, budget, eventually, prompt


@pytest.fixture(autouse=True)
def _quick_rounds(monkeypatch):
    monkeypatch.setattr(case_traces, "ROUND_SECONDS", 0.02)


@asynccontextmanager
async def proxy(site, run=None):
    """A proxy that has sent all its spans by the end of the block."""
    async with running_proxy(load_config(site.config), host="127.0.0.1", port=0, run=run) as started:
        site.url = started.url
        yield started


async def report(site, case, **fields):
    assert (await site.send("POST", "/lanemeter/cases", json={"run": "r", "case": case, **fields})).status == 204


def scores(span):
    assert {event.name for event in span.events} <= {"gen_ai.evaluation.result"}
    found = map(attributes, span.events)
    return {each["gen_ai.evaluation.name"]: each["gen_ai.evaluation.score.value"] for each in found}


def by_case(collector):
    return {attributes(span)["lanemeter.case"]: span for span in collector.named("case")}


def assert_whole_traces(collector):
    """Each trace has one root, no span is sent twice, and no parent is missing."""
    ids = [(span.trace_id, span.span_id) for span in collector.spans]
    roots = [span.trace_id for span in collector.spans if not span.parent_span_id]
    assert len(set(ids)) == len(ids)
    assert sorted(roots) == sorted({span.trace_id for span in collector.spans})
    assert {(span.trace_id, span.parent_span_id) for span in collector.spans if span.parent_span_id} <= set(ids)


async def test_replicas_that_share_a_case_send_one_span_with_all_its_cost(collector, site, ledger_url):
    site.configure(f"ledger = {ledger_url!r}")
    arm = {"X-Eval-Tags": "arm=big"}
    async with proxy(site) as first, proxy(site):
        await site.call(run="r", case="c#2", headers=arm, url=first.url)
        await site.call(run="r", case="c#2", headers=arm)
        await site.call(run="r", case="c#2", headers=arm, lane="judge", url=first.url)
        await report(site, "c#2", ended="finished", score=1, scores={"brevity": 0.25})
        await eventually(lambda: collector.named("case"))

    [case], calls = collector.named("case"), collector.named("chat m")
    assert_whole_traces(collector)
    assert len(collector.spans) == 4
    assert {span.parent_span_id for span in calls} == {case.span_id}
    assert {row.trace_id for row in await site.rows()} == {case.trace_id.hex()}
    assert case.start_time_unix_nano == min(span.start_time_unix_nano for span in calls)
    assert case.end_time_unix_nano >= max(span.end_time_unix_nano for span in calls)
    assert scores(case) == {"score": 1, "brevity": 0.25}
    assert attributes(case) == {
        "openinference.span.kind": "CHAIN",
        "input.value": "c#2 [big] in r",
        "output.value": "$0.30, score 1, finished\nagent $0.20, judge $0.10\nbrevity 0.25",
        "gen_ai.conversation.id": attributes(calls[0])["gen_ai.conversation.id"],
        "lanemeter.run": "r",
        "lanemeter.case": "c#2",
        "lanemeter.arm": "big",
        "lanemeter.sample": "c",
        "lanemeter.trial": 2,
        "lanemeter.ending": "finished",
        "lanemeter.score": 1,
        "lanemeter.calls": 3,
        "lanemeter.cost.usd": 0.3,
        "lanemeter.lanes.agent.calls": 2,
        "lanemeter.lanes.agent.cost.usd": 0.2,
        "lanemeter.lanes.judge.calls": 1,
        "lanemeter.lanes.judge.cost.usd": 0.1,
    }


async def test_no_two_runs_arms_or_ledgers_share_a_trace_or_a_conversation(collector, site, stand_in):
    for ledger in ("one.db", "two.db"):
        site.configure(f"ledger = {ledger!r}")
        async with proxy(site):
            for run, arm in (("r", "a"), ("r", "b"), ("s", "a"), (None, "a")):
                await site.call(run=run, case="c", headers={"X-Eval-Tags": f"arm={arm}"})

    assert_whole_traces(collector)
    assert [attributes(span)["lanemeter.calls"] for span in collector.named("case")] == [1] * 8
    assert len({attributes(span)["gen_ai.conversation.id"] for span in collector.spans}) == 8
    assert not any("traceparent" in request.headers for request in stand_in.seen)


async def test_a_span_shows_no_cost_or_score_that_is_not_known(collector, site, stand_in):
    site.configure(budget(lane="judge", usd=0))
    async with proxy(site, run="r"):
        await site.call(case="refused")
        await site.call(case="refused", lane="judge")
        await report(site, "refused", ended="finished", score=0, scores={"f1": 0})
        await report(site, "unseen", ended="finished", score=1)
        await site.call(case="crashed")
        await report(site, "crashed", ended="error")
        await site.call(case="partly")
        stand_in.answers(answer(model="unheard-of"))
        for case in ("partly", "unpriced"):
            await site.call(prompt(model="unheard-of"), case=case, lane="synthetic_user")

    cases = by_case(collector)
    found = {name: attributes(span) for name, span in cases.items()}
    costs = {name: {key: each[key] for key in each if ".cost." in key} for name, each in found.items()}
    assert costs["partly"] == {"lanemeter.cost.at_least_usd": 0.1, "lanemeter.lanes.agent.cost.usd": 0.1}
    assert costs["unpriced"] == costs["unseen"] == {}
    assert "$0" not in found["unpriced"]["output.value"] + found["unseen"]["output.value"]
    assert {name: scores(span) for name, span in cases.items() if span.events} == {"unseen": {"score": 1}}
    assert "lanemeter.score" not in found["refused"]
    assert found["refused"]["output.value"] == "$0.10, cut short\nagent $0.10, judge refused\njudge refused by cap"
    assert [name for name, span in cases.items() if span.status.code == Status.STATUS_CODE_ERROR] == ["crashed"]


async def test_a_late_score_or_a_later_run_adds_an_update_and_repeats_no_event(collector, site):
    async with proxy(site, run="r"):
        await site.call(case="c")
        await report(site, "c", ended="finished", score=0.5)
        await eventually(lambda: collector.named("case"))
        await report(site, "c", scores={"style": 0.25})
        await eventually(lambda: collector.named("case update"))
    async with proxy(site, run="r"):
        await site.call(case="c")
        await report(site, "c", ended="finished", score=1)

    assert_whole_traces(collector)
    spans = collector.named("case") + collector.named("case update")
    assert len({span.trace_id for span in collector.spans}) == 1
    assert [scores(span) for span in spans] == [{"score": 0.5}, {"style": 0.25}, {"score": 1}]
    assert [attributes(span)["lanemeter.cost.usd"] for span in spans] == [0.1, 0.1, 0.2]


async def test_a_span_waits_for_both_the_ending_and_the_score_in_either_order(collector, site):
    await site.serve(run="r")
    for case in ("ended", "scored", "both"):
        await site.call(case=case)
    await report(site, "ended", ended="finished")
    await report(site, "scored", score=1)
    await report(site, "both", ended="finished", score=1)
    assert list(await eventually(lambda: by_case(collector))) == ["both"]

    await site.call(case="scored", lane="judge")
    await report(site, "ended", score=1)
    await report(site, "scored", ended="finished")
    await eventually(lambda: len(by_case(collector)) == 3)
    assert [scores(span) for span in collector.named("case")] == [{"score": 1}] * 3
    assert attributes(by_case(collector)["scored"])["lanemeter.calls"] == 2


async def test_a_case_with_no_ending_is_sent_once_silent_but_not_while_it_calls(collector, site, stand_in):
    await site.serve("case_quiet_seconds = 0.05")
    await site.call(case="slow")
    reply = asyncio.Event()
    answers_at_once = stand_in.handler

    async def waits(request):
        stand_in.handler = answers_at_once
        await reply.wait()
        return await answers_at_once(request)

    stand_in.handler = waits
    calling = asyncio.create_task(site.call(case="slow"))
    await stand_in.has_seen(2)
    await site.call(case="quick")
    assert list(await eventually(lambda: by_case(collector))) == ["quick"]

    reply.set()
    await calling
    await eventually(lambda: len(by_case(collector)) == 2)
    assert attributes(by_case(collector)["slow"])["lanemeter.cost.usd"] == 0.2


async def test_a_paused_case_is_not_taken_to_be_over(collector, site):
    await site.serve("case_quiet_seconds = 0.05", budget(per="run", usd=0.1, on_empty="pause"))
    await site.call(run="r", case="paused")
    waiting = asyncio.create_task(site.call(run="r", case="paused"))
    await eventually(lambda: site.proxy.state.pauses)
    await site.call(run="s", case="quick")
    assert list(await eventually(lambda: by_case(collector))) == ["quick"]
    waiting.cancel()


async def test_calls_that_named_no_arm_are_linked_to_the_case_that_counts_them(collector, site):
    async with proxy(site, run="r"):
        await site.call(case="half", headers={"X-Eval-Tags": "arm=big"})
        await site.call(case="half", lane="judge")
        await site.call(case="reported")
        await report(site, "reported", arm="big", ended="finished", score=1)

    assert_whole_traces(collector)
    cases, [part] = by_case(collector), collector.named("case part")
    assert [link.span_id for link in part.links] == [cases["half"].span_id]
    assert attributes(cases["half"])["lanemeter.cost.usd"] == 0.2
    assert "lanemeter.cost.usd" not in attributes(part)
    assert (attributes(cases["reported"])["lanemeter.arm"], scores(cases["reported"])) == ("big", {"score": 1})


async def test_a_case_is_sampled_whole_or_not_at_all(collector, site, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    async with proxy(site, run="r"):
        await asyncio.gather(*(site.call(case=str(number // 2)) for number in range(60)))

    assert_whole_traces(collector)
    assert 0 < len(collector.named("case")) < 30
    assert len(collector.named("chat m")) == 2 * len(collector.named("case"))


async def test_the_longest_silent_cases_are_sent_early_when_too_many_wait(collector, site, monkeypatch):
    monkeypatch.setattr(case_traces, "MAX_WAITING_IDS", 2)
    await site.serve()
    for case in "abacd":
        await site.call(case=case)
    await eventually(lambda: len(by_case(collector)) == 2)
    assert set(by_case(collector)) == {"a", "b"}
