"""The comparisons. Each yields rows of the table, and its docstring is its method."""

import asyncio
import re
import sqlite3
import statistics
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from itertools import chain

import psutil

from benchmarks.contenders import LANEMETER, Invalid, Lanemeter, request_body
from benchmarks.ledgers import RUNS_IN_LARGE, ledger_of
from benchmarks.load import CONNECTIONS, call_for, calling, cpu_per_call, in_turns, medians, percentile, timed, warm
from lanemeter.budgets.limits import Budget
from lanemeter.calls import DAY_US
from lanemeter.ledger.ledger import open_ledger
from lanemeter.money import NANO

LIVE_RUNS = 200


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    figures: dict  # by contender, or by what lanemeter is compared with


@asynccontextmanager
async def _together(*servers):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(server.running()) for server in servers]


async def _cpu_row(bench, work, **request):
    servers, seconds = await bench.contenders(), bench.options.seconds
    await warm(servers, seconds, **request)
    figures = await medians(bench.options.rounds, servers, lambda server: cpu_per_call(server, seconds, **request))
    return Row(f"CPU, {work}", "ms", {server.name: ms for server, ms in zip(servers, figures, strict=True)})


async def small(bench):
    """A 1 KB request with a 1 KB reply, on 32 connections."""
    yield await _cpu_row(bench, "1 KB call")


async def large(bench):
    """A 200 KB conversation with a 1 KB reply, on 32 connections."""
    yield await _cpu_row(bench, "200 KB prompt", size=200_000)


async def stream(bench):
    """200 chunks 10 ms apart, on 32 connections. The client does not ask for usage, so lanemeter has to."""
    yield await _cpu_row(bench, "200-chunk stream, 10 ms apart", pace="paced")


async def latency(bench):
    """1 KB calls on one connection. A percentile of all rounds' calls, less the same of calls sent direct."""
    servers, seconds = await bench.contenders(), bench.options.seconds

    async def measure(server):
        latencies = await call_for(server, seconds, 1)
        await server.catch_up()
        return latencies

    await warm(servers, seconds)
    rounds = await in_turns(bench.options.rounds, [bench.provider, *servers], measure)
    for share in (0.5, 0.99):
        figures = {server.name: percentile([*chain(*each)], share) for server, each in rounds.items()}
        direct = figures.pop("provider")
        added = {name: ms - direct for name, ms in figures.items()}
        yield Row(f"Added latency, one connection, p{share * 100:.0f}", "ms", added)


async def _cold_start(server):
    async with server.running():
        await asyncio.sleep(1.2)
        return server.start_seconds, server.megabytes()


async def start(bench):
    """From starting the process to its first answered call, and resident memory a second later. At most 3 rounds."""
    rounds = await in_turns(min(bench.options.rounds, 3), bench.kinds, lambda kind: _cold_start(kind(bench)))
    for index, (work, unit) in enumerate([("Start to first answer", "s"), ("Idle memory", "MB")]):
        figures = {kind.name: statistics.median(each[index] for each in results) for kind, results in rounds.items()}
        yield Row(work, unit, figures)


async def _megabytes_with_streams(bench, server, at_a_time, size):
    body, turn = request_body(server.model, "slow", size), asyncio.Semaphore(at_a_time)

    async def open_one(calls):
        async with turn:
            calls.create_task(server.call(body, opened := asyncio.Future()))
            await opened

    async with server.running(), asyncio.TaskGroup() as calls:
        async with asyncio.timeout(120):
            await asyncio.gather(*(open_one(calls) for _ in range(bench.options.streams)))
        await asyncio.sleep(bench.options.seconds)
        megabytes = server.megabytes()
        if server.answered > 1:
            raise Invalid(f"some of {server.name}'s streams ended early")
        (await bench.http.post(f"{bench.provider.url}/release")).release()
    return megabytes


async def memory(bench):
    """Resident memory of a fresh process once every stream has had a chunk. Each gets another every two seconds.

    LiteLLM is left out: relaying that many chunks a second takes it about a whole core.
    """
    count, kinds = bench.options.streams, [kind for kind in bench.kinds if kind.name not in ("litellm", "asyncio")]
    for prompts, size, at_a_time in [
        ("1 KB prompts sent at once", 1000, count),
        (f"200 KB prompts sent {CONNECTIONS} at a time", 200_000, CONNECTIONS),
        ("200 KB prompts sent at once", 200_000, count),
    ]:
        figures = {kind.name: await _megabytes_with_streams(bench, kind(bench), at_a_time, size) for kind in kinds}
        yield Row(f"Memory, {count:,} open streams, {prompts}", "MB", figures)


async def _sample_row(bench, **request):
    async with Lanemeter(bench).running() as server:
        await server.call(request_body(server.model, **request))
        return (await server.rows())[-1]


async def waiting(bench):
    """One process, whose budget has room for 32 holds, and a provider that takes 50 ms. Then 32 connections or 1,032.

    Either way 32 calls are in flight, and the queue is the only difference. CPU is taken in the steady state, after
    every connection has had an answer, and the proxy's own gauge must confirm the length of the queue.
    """
    request, queue = {"pace": "late", "max_tokens": 10**8}, bench.options.streams // 2  # a hold dwarfs all spend
    usd = (await _sample_row(bench, **request)).hold_nanousd * (CONNECTIONS + 0.5) / 1e9

    async def measure(waiters):
        async with calling(server, CONNECTIONS + waiters, **request) as answered:
            while len(answered) < max(CONNECTIONS + waiters, 4 * CONNECTIONS):
                await asyncio.sleep(0.05)
            calls, cpu = len(answered), server.cpu_seconds()
            await asyncio.sleep(bench.options.seconds)
            gauges = re.findall(r"^lanemeter_calls_waiting\S* (\S+)", await server.get("/metrics"), re.MULTILINE)
            ms = (server.cpu_seconds() - cpu) * 1000 / (len(answered) - calls)
        if not 0.8 * waiters - CONNECTIONS <= (seen := sum(map(float, gauges))) <= waiters * 1.1:
            raise Invalid(f"{seen:.0f} calls were waiting, not {waiters}")
        await server.catch_up()
        return ms

    async with Lanemeter(bench, usd=round(usd)).running() as server:
        busy, free = await medians(bench.options.rounds, (queue, 0), measure)
    figures = {"lanemeter": busy, "none waiting": free}
    yield Row(f"CPU, {queue:,} calls waiting on one budget", "ms", figures)


async def runs(bench):
    """1 KB calls through a `serve` whose ledger has 200 live runs, each with a budget, and through one with none.

    The runs are only rows, with leases that outlast the measurement. Each round has a scrape, so far more than usual.
    """
    seconds = bench.options.seconds
    async with _together(Lanemeter(bench), Lanemeter(bench)) as servers:
        async with open_ledger(servers[0].ledger) as ledger:
            for run in map(str, range(LIVE_RUNS)):
                await ledger.join(f"run-{run}", run, [Budget("cap", {"usd": NANO}, per="run", run=run)])
        with closing(sqlite3.connect(servers[0].ledger)) as database, database:
            database.execute(f"UPDATE processes SET seen_us = seen_us + {DAY_US} WHERE id LIKE 'run-%'")
        if f"lanemeter_runs_live {LIVE_RUNS}" not in await servers[0].get("/metrics"):
            raise Invalid(f"the scrape does not have {LIVE_RUNS} live runs")
        await warm(servers, seconds)
        busy, alone = await medians(bench.options.rounds, servers, lambda server: cpu_per_call(server, seconds))
    yield Row(f"CPU, 1 KB call, beside {LIVE_RUNS} live runs", "ms", {"lanemeter": busy, "none": alone})


async def _export_megabytes(server):
    words, peak = [LANEMETER, "calls", "--format=jsonl", f"--ledger={server.ledger}"], 0
    export = psutil.Popen(words, cwd=server.folder, stdout=subprocess.DEVNULL)
    while export.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, export.memory_info().rss)
        await asyncio.sleep(0.05)
    if export.returncode:
        raise Invalid("`lanemeter calls` failed")
    return peak / 1e6


@asynccontextmanager
async def _on_large_ledgers(bench, *tenths):
    """Run lanemeter on one ledger for each of `tenths`, with that many tenths of --rows. Runs are of one size."""
    rows, sample = bench.options.rows, await _sample_row(bench)
    paths = [await ledger_of(rows * part // 10, rows // RUNS_IN_LARGE, sample, bench.folder) for part in tenths]
    async with _together(*(Lanemeter(bench, path) for path in paths)) as servers:
        yield servers


def _scale_row(bench, work, unit, figures):
    rows, (big, little) = bench.options.rows, figures
    tenth = f"{rows // 10:,} rows"
    return Row(f"{rows:,} rows: {work}", unit, {"lanemeter": big, tenth: little})


async def ledger(bench):
    """A large ledger against a tenth of it: the call path and start-up."""
    rounds, seconds = bench.options.rounds, bench.options.seconds

    async def start_seconds(server):
        async with Lanemeter(bench, server.ledger).running() as restarted:
            return restarted.start_seconds

    async with _on_large_ledgers(bench, 10, 1) as servers:
        await warm(servers, seconds)
        cpu = await medians(rounds, servers, lambda server: cpu_per_call(server, seconds))
        yield _scale_row(bench, "CPU, 1 KB call", "ms", cpu)
    yield _scale_row(bench, "start to first answer", "s", await medians(rounds, servers, start_seconds))


async def reports(bench):
    """A large ledger against a tenth of it. The proxy serves the report, so start-up time cannot flatter the ratio."""
    async with _on_large_ledgers(bench, 10, 1) as servers:
        path = "/lanemeter/report?by=lane,model"
        one_run = await medians(bench.options.rounds, servers, lambda server: timed(server.get(f"{path}&run=run-5")))
        yield _scale_row(bench, "one run's report", "s", one_run)
        exports = await asyncio.gather(*map(_export_megabytes, servers))
        yield _scale_row(bench, "peak memory of `lanemeter calls`", "MB", exports)


async def postgres(bench):
    """1 KB calls a second on 32 connections, all on one budget. PostgreSQL has its defaults, and shares the cores."""
    from postgres import PostgresServer  # the tests' own

    async def rate(server):
        before = server.answered
        seconds = await timed(call_for(server, bench.options.seconds))
        await server.catch_up()
        return (server.answered - before) / seconds

    with PostgresServer() as database:
        async with _together(Lanemeter(bench, database.new_database()), Lanemeter(bench)) as servers:
            await warm(servers, bench.options.seconds)
            figures = dict(
                zip(("lanemeter", "SQLite"), await medians(bench.options.rounds, servers, rate), strict=True)
            )
    yield Row("PostgreSQL ledger, one hot budget", "calls/s", figures)


SCENARIOS = {
    each.__name__: each
    for each in (small, large, stream, latency, start, memory, waiting, runs, ledger, reports, postgres)
}
