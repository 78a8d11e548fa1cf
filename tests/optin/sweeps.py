"""Runs a harness alone or under `lanemeter run`, and gathers what the ledger and the provider saw."""

import asyncio
import difflib
import json
import os
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from optin.provider import Provider
from rig import LANEMETER, eventually

EVALS = Path(__file__).with_name("evals")
_LONGEST_SECONDS = 600


@dataclass
class Alone:
    status: int
    output: str
    errors: str
    seen: list  # every request, to any host


@dataclass
class Sweep(Alone):
    receipt: dict
    rows: list
    reports: dict  # by case, or by case and arm if the run has several arms
    expected_cases: int | None
    provider: Provider

    @property
    def scores(self):
        return {case: report.score for case, report in self.reports.items() if report.score is not None}

    @property
    def arms(self):
        return {arm["arm"]: arm for arm in self.receipt["arms"]}

    @property
    def bodies(self):
        return Counter(json.dumps(request) for request in self.provider.requests.values())

    def request(self, row):
        return self.provider.requests[row.response_id]

    def ended(self, how):
        return {case for case, report in self.reports.items() if report.ended == how}

    def assert_sent_as(self, alone, *varying, headers=()):
        """Compare all but `Connection`, which belongs to one hop, and what differs between any two runs.

        That is the values of those `headers`, and whatever matches one of the `varying` patterns.
        """
        assert alone.status == 0, alone.errors
        assert alone.seen
        ours, theirs = (sorted(_comparable(each, varying, headers) for each in run.seen) for run in (self, alone))
        assert ours == theirs, _difference(theirs, ours)
        print("MEASURED", len(ours), "requests as alone")

    def assert_whole(self, concurrency=8):
        """Nothing failed or went past the ledger, the client had no fault, and the calls did overlap."""
        assert self.status == 0
        assert sorted(row.response_id for row in self.rows) == sorted(self.provider.requests)
        assert not re.search("lanemeter: (cannot follow|calls may|a report|a score)", self.errors)
        assert self.receipt["bypassed"] == {}
        assert self.provider.most_in_flight >= concurrency
        print("MEASURED", len(self.rows), "calls", dict(Counter(row.lane for row in self.rows)), end=" ")
        print(len({row.case for row in self.rows}), "cases", len(self.scores), "scores")


def _comparable(seen, varying, varying_headers):
    headers = {name.lower(): ",".join(seen.headers.getall(name)) for name in seen.headers}
    headers.pop("connection", None)
    headers |= dict.fromkeys(headers.keys() & varying_headers, "(varies)")
    lines = [f"{seen.method} {seen.target}", *(f"{name}: {value}" for name, value in sorted(headers.items()))]
    lines.append(seen.body.decode(errors="replace"))
    return [re.sub("|".join(varying) or "(?!)", "(varies)", line) for line in lines]


def _difference(*sides):
    """Return a diff for a failure, since pytest does not explain the assertions in this file."""
    lines = ([part for request in side for line in request for part in line.split(",")] for side in sides)
    return "\n".join(line[:300] for line in difflib.unified_diff(*lines, "alone", "under run", n=1, lineterm=""))


async def alone(site, *command, handler=None):
    site.stand_in.handler = handler or Provider()
    site.stand_in.seen.clear()
    return Alone(*await site.execute(*command), list(site.stand_in.seen))


async def sweep(site, name, *words, meanwhile=None, handler=None):
    """`meanwhile` is awaited while it runs, with the path of its standard error."""
    provider = site.stand_in.handler = handler or Provider()
    site.stand_in.seen.clear()
    output = site.folder / f"{name}.out"
    errors = site.folder / f"{name}.err"
    receipt = site.folder / f"{name}.receipt.json"
    with output.open("wb") as stdout, errors.open("wb") as stderr:
        process = await site.start(
            *(LANEMETER, "run", "--name", name, "--receipt", receipt, *words),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
    try:
        async with asyncio.timeout(_LONGEST_SECONDS):
            if meanwhile:
                await meanwhile(errors)
            await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()  # which `run` passes on to the harness
            await process.wait()
        print(output.read_text()[-3000:], errors.read_text()[-6000:])
    async with site.ledger() as ledger:
        reports = ledger.reader.case_reports(name)
        facts = ledger.reader.run_counts(name)
    has_arms = len({report.arm for report in reports}) > 1
    return Sweep(
        status=process.returncode,
        output=output.read_text(),
        errors=errors.read_text(),
        seen=list(site.stand_in.seen),
        receipt=json.loads(receipt.read_text()),
        rows=await site.rows(run=name),
        reports={(report.case, report.arm) if has_arms else report.case: report for report in reports},
        expected_cases=facts.expected_cases,
        provider=provider,
    )


async def answer(site, *words):
    status, output, errors = await site.cli(*words, "--format", "json")
    assert status == 0, output + errors
    return json.loads(output)


async def scored_cases(site, run):
    """Each case's scores, by its sample, trial and arm."""
    cases = await answer(site, "cases", "--run", run)
    return {(case["sample"], case["trial"], case["arm"]): (case["score"], case["scores"]) for case in cases}


async def cut_sweep(site, unlimited, *command, flags=()):
    """Run with 40% of what `unlimited` cost."""
    limit = float(unlimited.receipt["total"]["cost_usd"]) * 0.4
    cut = await sweep(site, "cut", "--budget", f"all={limit:.6f}", *flags, "--", *command)
    assert (cut.status, cut.receipt["total"]["score_is_complete"]) == (3, False)
    assert 0 < len(cut.scores) < len(unlimited.scores)
    return cut


async def finish_as_printed(site, cut, unlimited):
    """Run the commands on the receipt of a cut sweep. Return the one that resumed it."""
    top_up, resume = re.findall(r"^  (lanemeter (?:budget|run) .*)", cut.errors, re.MULTILINE)
    site.env["PATH"] = os.pathsep.join([str(Path(LANEMETER).parent), os.environ["PATH"]])
    for line in (top_up, resume):
        status, output, errors = await site.execute("sh", "-c", line)
        assert status == 0, output + errors

    print(errors[-4000:])
    assert await scored_cases(site, "cut") == await scored_cases(site, "unlimited")
    receipt = await answer(site, "receipt", "cut")
    assert (receipt["total"]["score"], receipt["total"]["score_is_complete"]) == (
        unlimited.receipt["total"]["score"],
        True,
    )
    assert receipt["expected_cases"] == len(unlimited.scores)
    earlier = {row.id for row in cut.rows}
    run_again = {(row.case, row.arm) for row in await site.rows(run="cut") if row.id not in earlier}
    unscored = [unlimited.reports[case] for case in unlimited.scores.keys() - cut.scores.keys()]
    assert run_again == {(report.case, report.arm) for report in unscored}
    return resume


async def paused_sweep(site, unlimited, hold_seconds, *command):
    """Run with 60% of what `unlimited` cost, wait in the pause, then top up by the command that `run` printed."""
    limit = float(unlimited.receipt["total"]["cost_usd"]) * 0.6

    async def hold_then_top_up(errors):
        provider = site.stand_in.handler
        await eventually(lambda: "lanemeter budget add" in errors.read_text(), 300)
        before = None
        while before != len(provider.requests):  # the running cases may still be finishing
            before = len(provider.requests)
            await asyncio.sleep(hold_seconds)
        print(f"MEASURED held for {hold_seconds} s after {before} of {len(unlimited.rows)} calls")
        assert before < len(unlimited.rows)
        printed = shlex.split(re.search(r"lanemeter (budget add .*)", errors.read_text())[1])
        printed[3] = "100"  # the amount
        status, _, problem = await site.cli(*printed)
        assert status == 0, problem

    flags = ("--budget", f"all={limit:.4f}", "--pause")
    return await sweep(site, "paused", *flags, "--", *command, meanwhile=hold_then_top_up)


async def stopped_sweep(site, status, *words, cases, floor="-0.05"):
    stopped = await sweep(site, "new", "--against", "base", "--fail-score-below", floor, "--stop-early", *words)
    verdict = stopped.receipt["verdict"]
    assert (stopped.status, verdict["passes"], verdict["stopped_early"]) == (status, status == 0, True)
    served = {row.case for row in stopped.rows if row.outcome == "ok"}
    assert served == stopped.scores.keys() == stopped.ended("finished")  # all that started, and no other
    assert len(served) < cases == stopped.expected_cases
    assert not re.search("lanemeter: (cannot follow|calls may|a report|a score)", stopped.errors)
    turned_away = sum(row.outcome == "refused" for row in stopped.rows)
    print("MEASURED verdict on", verdict["cases"], "ran", len(served), "of", cases, "turned away", turned_away)
    return stopped


async def finish_stopped(site, stopped, cases):
    """Run the receipt's command. Return its status, and the cases that it ran."""
    [resume] = re.findall(r"^  (lanemeter run .*)", stopped.errors, re.MULTILINE)
    site.env["PATH"] = os.pathsep.join([str(Path(LANEMETER).parent), os.environ["PATH"]])
    status, output, errors = await site.execute("sh", "-c", resume)
    print(resume, output[-2000:], errors[-4000:])
    receipt = await answer(site, "receipt", "new")
    assert (receipt["total"]["score"]["scored"], receipt["total"]["score_is_complete"]) == (cases, True)
    assert (receipt["verdict"]["passes"], receipt["verdict"]["stopped_early"]) == (stopped.status == 0, False)
    earlier = {row.id for row in stopped.rows}
    return status, {row.case for row in await site.rows(run="new") if row.id not in earlier}
