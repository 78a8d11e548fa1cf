"""Time the reading of a large ledger, beside a tenth of it and beside the last release.

Commands are timed whole, start-up included. Routes are timed inside a running proxy. Both ledgers have one call
a second, in runs of one size, so their last day is the same.
"""

import argparse
import asyncio
import json
import shutil
import tempfile
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import aiohttp

from benchmarks.contenders import LANEMETER, PREVIOUS_LANEMETER, Invalid, Lanemeter, Previous, Server, request_body
from benchmarks.ledgers import RUNS_IN_LARGE, ledger_of, to_format_2
from benchmarks.load import call_for, calling, medians, percentile, timed
from lanemeter import Spend
from lanemeter.config.prices import price_book
from lanemeter.config.settings import Config

BUDGETS = "".join(f'[[budgets]]\nname = "{per}"\nper = "{per}"\nusd = 1000\n' for per in ("day", "run", "case"))
FULL_REPORT = "/lanemeter/report?by=lane,model"


async def _command(program, ledger, *words):
    process = await asyncio.create_subprocess_exec(
        program, *words, f"--ledger={ledger}", cwd=Path(ledger).parent, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise Invalid(f"`lanemeter {' '.join(words)}` exited {process.returncode}")
    return output


def _row(work, unit, large, small=None, previous=None):
    cells = [f"{figure:,.2f} {unit}" if figure else "" for figure in (large, small, previous)]
    ratios = [f"{large / other:.2f}×" if other else "" for other in (small, previous)]
    print(f"| {' | '.join([work, *cells, *ratios])} |", flush=True)


async def _commands(options, large, small, previous):
    last_call = Spend(small).runs()["runs"][-1]["last_call_at"]
    # A ledger that was kept from an earlier day needs a longer age to reach its own last day.
    age = datetime.now(UTC) - datetime.fromisoformat(last_call) + timedelta(days=1)
    commands = {
        "`report --by lane,model`": ["report", "--by=lane,model", "--format=json"],
        "`budget list`": ["budget", "list"],
        "`runs --since 1d`": ["runs", f"--since={age.total_seconds():.0f}s"],
    }
    for name, words in commands.items():
        outputs = {}

        async def seconds(ledger, program, words=words, outputs=outputs):
            async def run():
                outputs[ledger] = await _command(program, ledger, *words)

            return await timed(run())

        sides = [(large, LANEMETER), (small, LANEMETER), (previous, options.release)]
        figures = await medians(options.rounds, sides, lambda side: seconds(*side))
        if words[0] == "report" and json.loads(outputs[large]) != json.loads(outputs[previous]):
            raise Invalid("the full report differs from the release's")
        _row(name, "s", *figures)


async def _receipts(options, sample, folder):
    """Time the receipt of one long run, which is a fifth of the large ledger."""
    rows = options.rows // 5
    for tokens, prices in (("equal", None), ("varied", price_book(Config()))):
        ledger = await ledger_of(rows, rows, sample, folder, prices)
        previous = to_format_2(shutil.copy(ledger, folder / f"previous-{tokens}.db"))
        money = {}

        async def receipt(program, ledger, money=money):
            output = await _command(program, ledger, "receipt", "run-0", "--format=json")
            money[ledger] = json.loads(output)["money"]
            for case in money[ledger]["dear_cases"]:
                case.pop("arm", None)  # which the release lacks

        sides = [(LANEMETER, ledger), (options.release, previous)]
        ours, theirs = await medians(options.rounds, sides, lambda side: timed(receipt(*side)))
        if money[ledger] != money[previous]:
            raise Invalid("the receipt differs from the release's")
        _row(f"`receipt` of {rows:,} calls, with {tokens} token counts", "s", ours, previous=theirs)


async def _routes(options, servers):
    async def milliseconds(server, path):
        return 1000 * await timed(server.get(path))

    _row("`/metrics`", "ms", *await medians(5 * options.rounds, servers, lambda each: milliseconds(each, "/metrics")))
    one_run = f"{FULL_REPORT}&run=run-5"
    for server in servers:
        await server.get(f"{FULL_REPORT}&run=run-4")  # the first report starts the worker
    _row(
        "One run's report, served",
        "ms",
        *await medians(options.rounds, servers, lambda each: milliseconds(each, one_run)),
    )


async def _stalls(server):
    """The latency of 1 KB calls on one connection, while the same process serves a report."""
    await call_for(server, 1, 1)
    latencies = {"no report": await call_for(server, 2, 1)}
    for name, path in (("a full report", FULL_REPORT), ("a full report by case", "/lanemeter/report?by=run,case")):
        async with calling(server, 1) as during:
            await server.get(path)
        latencies[name] = during
    print("\n| A call's latency during | Calls | p50 | p99 | Longest |\n|---|--:|--:|--:|--:|")
    for name, each in latencies.items():
        figures = " | ".join(f"{ms:,.1f} ms" for ms in (percentile(each, 0.5), percentile(each, 0.99), max(each)))
        print(f"| {name} | {len(each):,} | {figures} |")


async def _measure(options, folder):
    async with AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(keepalive_timeout=2)
        http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=600))
        bench = SimpleNamespace(options=options, folder=folder, http=await stack.enter_async_context(http))
        bench.provider = await stack.enter_async_context(Server(bench).running())
        async with Lanemeter(bench).running() as server:
            await server.call(request_body(server.model))
            sample = (await server.rows())[-1]

        run_rows = options.rows // RUNS_IN_LARGE
        large = await ledger_of(options.rows, run_rows, sample, folder)
        small = await ledger_of(options.rows // 10, run_rows, sample, folder)
        previous = to_format_2(shutil.copy(large, folder / "previous.db"))
        (folder / "lanemeter.toml").write_text(BUDGETS)

        sizes = f"{options.rows:,} rows | {options.rows // 10:,} rows"
        print(f"| Work | {sizes} | Release, {options.rows:,} rows | Against a tenth | Against the release |")
        print("|---|--:|--:|--:|--:|--:|")
        await _commands(options, large, small, previous)
        await _receipts(options, sample, folder)
        release = Previous(bench, previous)
        release.program = (options.release,)
        servers = [Lanemeter(bench, large), Lanemeter(bench, small), release]
        for server in servers:
            await stack.enter_async_context(server.running())
        await _routes(options, servers)
        await _stalls(servers[0])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reports", description=__doc__)
    parser.add_argument("--release", type=Path, metavar="COMMAND", help="the last release's; default: build it")
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the large ledger; default: 1000000")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--quick", action="store_true", help="a try-out: one round on 10,000 rows")
    parser.set_defaults(profile=None)
    options = parser.parse_args()
    if options.quick:
        options.rows = 10_000
        options.rounds = 1
    if options.release is None:
        Previous.install()
    options.release = (options.release or PREVIOUS_LANEMETER).absolute()
    try:
        with tempfile.TemporaryDirectory(prefix="lanemeter-bench-") as folder:
            asyncio.run(_measure(options, Path(folder)))
    except* Invalid as errors:
        raise SystemExit(f"The run is invalid: {errors.exceptions[0]}") from None


if __name__ == "__main__":
    main()
