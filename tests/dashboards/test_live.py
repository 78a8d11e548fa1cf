"""A real Prometheus scrapes real proxies, and answers the committed dashboards' queries in place of Grafana."""

import asyncio
import json
import math
import re
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp
import pytest
import yaml
from aiohttp import web

from rig import (
    DONE,
    LANEMETER,
    PRICE,
    ROOT,
    answer,
    budget,
    delta,
    eventually,
    needs_program,
    prompt,
    table,
    unused_port,
)

pytestmark = pytest.mark.slow

SHIPPED = ROOT / "dashboards/prometheus"
BOARDS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("dashboards/grafana/dashboards/*.json")}
UNKNOWN = -1  # which the dashboards show as "unknown"
CACHED = {"prompt_tokens_details": {"cached_tokens": 600}, "completion_tokens_details": {"reasoning_tokens": 7}}


class Monitoring:
    """The shipped configuration, with loopback addresses and shorter intervals."""

    def __init__(self, site):
        self.site, self.processes, self.url = site, [], None

    async def _start(self, name, config, *flags):
        file, address = self.site.folder / f"{name}.yml", f"127.0.0.1:{unused_port()}"
        file.write_text(yaml.safe_dump(config))
        words = [needs_program(name), f"--config.file={file}", f"--web.listen-address={address}", *flags]
        self.processes.append(await asyncio.create_subprocess_exec(*words, cwd=self.site.folder))

        async def ready():
            with suppress(aiohttp.ClientError):
                return (await self.site.get("/-/ready", url=f"http://{address}")).status == 200

        await eventually(ready)
        return address

    async def alertmanager(self, webhook):
        config = yaml.safe_load((SHIPPED / "alertmanager.yml").read_text())
        config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
        config["receivers"][0]["webhook_configs"][0]["url"] = webhook
        return await self._start("prometheus-alertmanager", config, "--storage.path=am", "--cluster.listen-address=")

    async def prometheus(self, ports, alertmanagers=()):
        config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
        config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = list(alertmanagers)
        targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        config["scrape_configs"] = [{"job_name": config["scrape_configs"][0]["job_name"], "static_configs": targets}]
        flags = "--storage.tsdb.path=tsdb", "--enable-feature=exemplar-storage"
        self.url = f"http://{await self._start('prometheus', config, *flags)}"
        await self.scraped()

    async def ask(self, route, **form):
        reply = await self.site.send("POST", f"/api/v1/{route}", url=self.url, data=form)
        assert reply.status == 200, reply.body
        return reply.json["data"]

    async def scraped(self):
        """Wait for a scrape that began after now, and then for a whole second, which is returned."""
        query = f"timestamp(lanemeter_ledger_readable) > {time.time()}"

        async def fresh():
            return (await self.ask("query", query=query))["result"]

        await eventually(fresh, 60)
        return await next_second()

    async def show(self, target, start, end, **chosen):
        """A target's series, as Grafana would ask for them: their label values, and each one's last number."""
        values = {"job": "lanemeter", "__range": f"{end - start}s", "__from": start * 1000, "__rate_interval": "30s"}
        query = re.sub(r"\$(\w+)", lambda name: str((values | chosen).get(name[1], ".*")), target["expr"])
        if target.get("instant"):
            found = await self.ask("query", query=query, time=end)
        else:
            found = await self.ask("query_range", query=query, start=start, end=end, step=1)
        lasts = {
            tuple(value for _, value in sorted(each["metric"].items())): each.get("value") or each["values"][-1]
            for each in found["result"]
        }
        return {labels: float(value) for labels, (_, value) in lasts.items()}


async def next_second():
    second = math.floor(time.time()) + 1
    await asyncio.sleep(second - time.time() + 0.01)
    return second


@pytest.fixture
async def monitoring(site):
    stack = Monitoring(site)
    yield stack
    for process in stack.processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@dataclass
class Screen:
    """What the dashboards show for one range."""

    monitoring: Monitoring
    start: int
    end: int

    async def read(self, title, heading=None, **chosen):
        """Return a table's column, or all of another panel's series. A stat's lower bounds get a last label, "≥"."""
        panel = next(each for board in BOARDS.values() for each in board["panels"] if each["title"] == title)
        shown = {}
        for target in panel["targets"]:
            names = panel["transformations"][-1]["options"]["renameByName"] if heading else {}
            if names.get(f"Value #{target['refId']}") == heading:
                mark = ("≥",) if (panel["type"], target["refId"]) == ("stat", "B") else ()
                series = await self.monitoring.show(target, self.start, self.end, **chosen)
                shown |= {labels + mark: value for labels, value in series.items()}
        return shown


def spend_of(groups):
    """Return a report's groups as a stat should show them."""
    shown = {}
    for labels, group in groups.items():
        cost = float(group["cost_usd"] or 0)
        unknown_calls = group["unpriced"] + group["unmeasured"] + group.get("bypassed", 0)
        if cost:
            shown[(*labels, "≥") if unknown_calls else labels] = cost
        elif unknown_calls:
            shown[labels] = UNKNOWN
    return shown


async def spend_in_table(screen, title):
    """Return a table's spend in the form of `spend_of`."""
    marks, amounts = await screen.read(title, " "), await screen.read(title, "Spend")
    return {(*labels, "≥") if marks[labels] else labels: amount for labels, amount in amounts.items()}


async def assert_spend_equals_the_report(monitoring, start, end):
    async def report(by):
        since = datetime.fromtimestamp(start, UTC).isoformat()
        return (await monitoring.site.get("/lanemeter/report", params={"since": since, "by": by})).json

    def close_to(figures):
        return pytest.approx(figures, abs=1e-8)

    def column(groups, *fields):
        sums = {key: sum(float(group[field] or 0) for field in fields) for key, group in groups.items()}
        return close_to({key: value for key, value in sums.items() if value})

    screen = Screen(monitoring, start, end)
    by_lane, by_model = await report("lane"), await report("lane,model,provider")
    lanes = {(group["lane"],): group for group in by_lane["groups"]}
    models = {(group["lane"], group["model"], group["provider"]): group for group in by_model["groups"]}
    judges_share = float(lanes["judge",]["cost_usd"]) / float(by_lane["total"]["cost_usd"])
    assert await screen.read("Spend") == close_to(spend_of({(): by_lane["total"]}))
    assert await screen.read("Spend", lane="judge") == close_to(spend_of({(): lanes["judge",]}))
    assert await screen.read("Judge's share of known spend") == close_to({(): judges_share})
    assert await screen.read("Spend by lane") == close_to(spend_of(lanes))
    assert await screen.read("Known spend since the range began") == column(lanes, "cost_usd")
    assert await spend_in_table(screen, "Spend by model") == close_to(spend_of(models))
    assert await screen.read("Spend by model", "Calls") == column(models, "calls")
    assert await screen.read("Spend by model", "Calls of unknown cost") == column(models, "unpriced", "unmeasured")
    assert await screen.read("Tokens by kind", "Cache read") == column(lanes, "cache_read_tokens")
    assert await screen.read("Tokens by kind", "Reasoning") == column(lanes, "reasoning_tokens")


async def test_the_spend_panels_equal_the_report(site, stand_in, monitoring):
    def price(model):
        return table("[[prices]]", model=model, input=1.7, cache_read=0.3, output=910)

    async def spend(model="m", urls=(None,)):
        stand_in.answers(answer(1000, 37, model, **CACHED))
        for lane, count in (("agent", 5), ("judge", 3), ("synthetic_user", 2)):
            assert await site.statuses(count, prompt(model=model), lane=lane, urls=urls) == {200: count}

    async def check():
        """Every range that ends now, from each moment so far. This one then starts ranges too."""
        end = await monitoring.scraped()
        for start in starts:
            await assert_spend_equals_the_report(monitoring, start, end)
        starts.append(end)

    # The ledger holds spend before Prometheus first sees it: within the first range, and before the second.
    ports, starts = [unused_port(), unused_port()], [await next_second()]
    site.configure(price("m"), price("burst"), price("idle"), prices="")
    await site.spawn("--port", ports[0])
    for model in ("m", "idle", "priced-later"):
        await spend(model)
    starts.append(await next_second())
    await monitoring.prometheus(ports)
    await spend()
    await check()

    # A new model's whole sweep ends between two scrapes, where increase() sees nothing.
    stand_in.answers(answer(1000, 37, "burst"))
    await site.call(prompt(model="burst"), lane="agent")
    await site.statuses(40, prompt(model="burst"), lane="judge")
    await check()
    await monitoring.scraped()  # increase() gives no answer at all until the series has two samples
    naive = await monitoring.ask("query", query='increase(lanemeter_cost_usd_total{model="burst", lane="agent"}[1h])')
    assert [each["value"][1] for each in naive["result"]] == ["0"]

    # A range starts while the proxy is down. It comes back with a price for a model that had none.
    await site.stop()
    await next_second()
    starts.append(await next_second())
    site.configure(price("m"), price("priced-later"), prices="")
    first = await site.spawn("--port", ports[0])
    await spend()
    await spend("priced-later")
    await check()

    # Two processes share the ledger, and then the older one dies.
    await site.spawn("--port", ports[1])
    await spend(urls=[f"http://127.0.0.1:{port}" for port in ports])
    await check()
    first.send_signal(signal.SIGKILL)
    await spend()
    await check()


async def assert_runs_and_budgets_equal_the_commands(screen, runs):
    async def answer_to(*words):
        status, output, errors = await screen.monitoring.site.cli(*words, "--format", "json")
        assert status == 0, errors
        return json.loads(output)

    totals = {(run,): (await answer_to("report", "--run", run))["total"] for run in runs}
    for (run,), total in totals.items():  # only the printed report says so
        total["bypassed"] = "bypassed the proxy" in (await screen.monitoring.site.cli("report", "--run", run))[1]
    assert await spend_in_table(screen, "Runs now") == pytest.approx(spend_of(totals))
    listed = {}
    for run in runs:
        for row in (await answer_to("budget", "list", "--run", run))["budgets"]:
            listed[(row["name"], run, row["unit"]) if row["per"] == "run" else (row["name"], row["unit"])] = row
    for heading, field in (("Spent, with estimates", "spent"), ("Held", "held"), ("Limit", "limit")):
        shown = await screen.read("Dollar budgets", heading) | await screen.read("Token and call budgets", heading)
        assert shown == pytest.approx({key: float(row[field]) for key, row in listed.items()})


async def test_runs_show_as_the_commands_have_them_through_a_pause_a_top_up_and_an_outage(site, stand_in, monitoring):
    async def screen_once(title, expected):
        async def check():
            screen = Screen(monitoring, start, await monitoring.scraped())
            return await screen.read(title) == expected

        await eventually(check, 60)
        return Screen(monitoring, start, await monitoring.scraped())  # so that neither replica's last scrape is older

    # Two replicas, so that anything counted by both would show.
    ports, start, runs = [unused_port(), unused_port()], await next_second(), ("short", "unpriced #2")
    shared = budget("team", per="day", usd=50, unpriced="allow")
    site.configure(shared)
    serves = [await site.spawn("--port", port) for port in ports]
    await monitoring.prometheus(ports)
    idle = await screen_once("Proxy", {(): 2})
    assert [await idle.read(title) for title in ("Live runs", "Paused calls", "Spend")] == [{(): 0}] * 3

    short = await site.serve(shared, budget("own", per="run", usd=0.3, calls=90, on_empty="pause"), run=runs[0])
    other = await site.serve(shared, run=runs[1])
    assert await site.statuses(3, urls=[short]) == {200: 3}
    await site.call(url=other, lane="judge")
    stand_in.answers(answer(model="mystery"))
    await site.call(prompt(model="mystery"), url=other, lane="synthetic_user")
    stand_in.answers(answer())
    waiting = asyncio.create_task(site.call(url=short))
    site.configure(shared)
    paused = await screen_once("Paused calls", {(): 1})
    assert await paused.read("Live runs") == {(): 2}
    assert await paused.read("Runs now", "State") == {("short",): 1, ("unpriced #2",): 0}
    assert await paused.read("Paused on") == {("own", "short"): 1}
    assert await paused.read("Spend by lane") == pytest.approx(
        {("agent",): 0.3, ("judge",): 0.1, ("synthetic_user",): UNKNOWN}
    )
    assert await paused.read("Spend") == pytest.approx({("≥",): 0.4})
    await assert_runs_and_budgets_equal_the_commands(paused, runs)
    alerts = await Screen(monitoring, start, await monitoring.scraped()).read("Needs you now")
    assert ("LanemeterBudgetPaused", "own", "short") in alerts

    await site.proxy.ledger.record_run("short", bypassed={"api.example": 1})
    await site.cli("budget", "add", "own", 5, "--run", "short")
    assert (await waiting).status == 200
    resumed = await screen_once("Paused calls", {(): 0})
    assert await resumed.read("Runs now", "State") == {("short",): 0, ("unpriced #2",): 0}
    assert await resumed.read("Spend", lane="agent") == pytest.approx({("≥",): 0.4})
    await assert_runs_and_budgets_equal_the_commands(resumed, runs)

    async def screen_once_down():
        screen = Screen(monitoring, start, await next_second())
        return await screen.read("Proxy") == {(): 0} and screen

    for serve in serves:
        serve.kill()
    down = await eventually(screen_once_down, 60)
    assert ("LanemeterDown",) in await down.read("Needs you now")
    assert [await down.read(title) for title in ("Live runs", "Paused calls", "Failed calls")] == [{}] * 3
    assert await down.read("Spend by lane", lane="agent") == pytest.approx({("agent", "≥"): 0.4})


async def mishaps(site, stand_in):
    """One of everything that the example eval never does."""
    via = {"X-Eval-Provider": "groq"}
    await site.call(lane="no such lane")
    await site.call(lane="closed")
    stand_in.answers({"error": {}}, 500)
    await site.call(headers=via)
    stand_in.streams(delta("Yes."), DONE)
    await site.call(prompt(stream=True), headers=via)
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 9, "output_tokens": 200}
    stand_in.answers({"model": "m", "usage": usage})
    await site.call(path="/v1/messages")
    stand_in.answers(answer(1000, **CACHED), after=1)
    with suppress(TimeoutError):
        await site.call(headers=via, timeout=aiohttp.ClientTimeout(0.5))


async def test_every_panel_and_variable_has_data_under_example_traffic(site, stand_in, monitoring, aiohttp_server):
    async def example(script, *words):
        command = sys.executable, ROOT / "examples" / script, *map(str, words)
        process = await asyncio.create_subprocess_exec(*command, env={"LANEMETER_URL": f"http://127.0.0.1:{port}"})
        monitoring.processes.append(process)
        return process

    port, provider = unused_port(), unused_port()
    await example("stand_in.py", "--port", provider)
    examples = (ROOT / "examples/lanemeter.toml").read_text().replace(":4142", f":{provider}")
    budgets = (
        budget(per="day", usd=50, tokens="9M"),
        budget("each", per="run", tokens="9M"),
        budget("shut", lane="closed", usd=0),
    )
    budgets += (budget("brief", lane="paused", calls=1, on_empty="pause"),)
    lanes = "[lanes.closed]\n[lanes.paused]"
    site.configure(examples, lanes, *budgets)
    site.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": str((await aiohttp_server(web.Application())).make_url(""))}
    await site.spawn("--port", port)
    start = await next_second()
    await monitoring.prometheus([port])
    serve = site.url
    run = await site.serve(examples, lanes, budget("own", per="run", usd=50), run="live")
    await site.proxy.ledger.record_run("live", expected_cases=5)
    site.url = serve
    await site.call(lane="paused")
    paused = asyncio.create_task(site.call(lane="paused"))
    for _ in range(2):  # a rate needs a series to grow after its first scrape
        await site.call(prompt(model="stand-in-small"), url=run)
        assert await (await example("three_lanes.py", "--cases", 4)).wait() == 0
        await mishaps(site, stand_in)
        await site.settled(1)
        end = await monitoring.scraped()

    for board in BOARDS.values():
        for panel in board["panels"]:
            for target in panel["targets"]:
                shown = await monitoring.show(target, start, end)
                if panel["type"] == "stat":  # a figure is in one of its targets
                    shown = await Screen(monitoring, start, end).read(panel["title"])
                assert any(map(math.isfinite, shown.values())), (panel["title"], target["refId"])
                if target.get("exemplar"):
                    query = re.sub(r"\$\w+", "", target["expr"].replace("$job", "lanemeter").replace("$lane", "judge"))
                    dots = await monitoring.ask("query_exemplars", query=query.replace("[]", "[1m]"))
                    assert dots[0]["exemplars"][0]["labels"]["trace_id"] in {row.trace_id for row in await site.rows()}
        for variable in board["templating"]["list"]:
            if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
                series = await monitoring.show({"expr": f"count by ({found[2]}) ({found[1]})"}, start, end)
                assert series and all(series), variable["name"]
    paused.cancel()


CALL_FOR_EACH_LINE = f"""
import os, sys, urllib.request
for lane in sys.stdin:
    url = os.environ[f"LANEMETER_{{lane.strip()}}_URL"] + "/chat/completions"
    urllib.request.urlopen(url, {json.dumps(prompt()).encode()!r}).read()
"""


async def test_a_run_that_pauses_and_is_topped_up_fires_and_clears_only_its_own_alerts(
    site, monitoring, aiohttp_server
):
    alerts, posts, application = [], [], web.Application()

    async def take(request):
        body = await request.json()
        alerts.extend(body.get("alerts", ()))
        if "lanemeter" in body:
            posts.extend([body["lanemeter"], *body["lanemeter"].get("others", ())])
        return web.Response()

    async def run(name, *flags):
        command = "--", sys.executable, "-c", CALL_FOR_EACH_LINE
        return await site.start(LANEMETER, "run", "--name", name, *flags, *command, stdin=asyncio.subprocess.PIPE)

    async def labels_in(query, label):
        return {each["metric"].get(label) for each in (await monitoring.ask("query", query=query))["result"]}

    async def shows(query, label, *expected):
        async def check():
            return await labels_in(query, label) == set(expected)

        await eventually(check, 60)

    async def told(status, name):
        def find():
            return [each for each in alerts if (each["status"], each["labels"]["alertname"]) == (status, name)]

        return (await eventually(find, 60))[0]["annotations"]["summary"]

    application.router.add_post("/", take)
    receiver = str((await aiohttp_server(application)).make_url("/"))
    port = unused_port()
    # All three processes read this file, and so have the same budget and the same webhook.
    judge = budget("judge", lane="judge", per="run", usd=0.5, on_empty="pause")
    site.configure(judge, table("[[alerts]]", url=receiver), prices=PRICE)
    await site.spawn("--port", port)
    steady, pausing = await run("steady", "--budget", "agent=50"), await run("pausing")
    await monitoring.prometheus([port], [await monitoring.alertmanager(receiver)])
    await shows("lanemeter_run_start_timestamp_seconds", "run", "steady", "pausing")

    # $6 would be a spike, were it not under the run's own budget.
    steady.stdin.write(b"AGENT\n" * 60)
    pausing.stdin.write(b"JUDGE\n" * 4)
    assert await told("firing", "LanemeterBudgetNearlySpent") == "Budget judge has spent 80% of its usd limit."
    await shows("lanemeter_run_cost_usd == 6", "run", "steady")
    pausing.stdin.write(b"JUDGE\n" * 2)
    summary = await told("firing", "LanemeterBudgetPaused")
    assert summary == "Budget judge has paused run pausing. Calls waiting for a top-up: 1."

    [pause] = await eventually(lambda: [each for each in posts if each["event"] == "paused"])
    assert (await site.cli("budget", "add", "judge", "5", "--run", pause["run"]))[0] == 0
    await told("resolved", "LanemeterBudgetPaused")
    for process in (steady, pausing):
        process.stdin.close()
        assert await process.wait() == 0
    await shows("lanemeter_run_start_timestamp_seconds", "run")
    await shows("ALERTS", "alertname")
    await site.stop()

    ever_fired = await labels_in('count_over_time(ALERTS{alertstate="firing"}[1h])', "alertname")
    assert ever_fired == {"LanemeterBudgetNearlySpent", "LanemeterBudgetPaused"}
    assert {each["labels"]["alertname"] for each in alerts} == ever_fired
    assert Counter((each["event"], each["threshold"], each["run"]) for each in posts) == {
        ("threshold", 0.8, "pausing"): 1,
        ("threshold", 1, "pausing"): 1,
        ("paused", None, "pausing"): 1,
        ("resumed", None, "pausing"): 1,
    }
