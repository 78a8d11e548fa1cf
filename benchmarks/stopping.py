"""What --stop-early saves, and how often it is wrong. It runs the product's own test, with no sockets.

A harness runs 32 cases at once, and takes the next when one ends. A case takes as long as it has calls. Every case that
has started by the time of the verdict is paid for in full. The threshold is --fail-score-below -0.05.

    python -m benchmarks.stopping [--sweeps FILE]

FILE is a CSV with the columns sweep, case, cost_usd, calls and solved. Each of its sweeps is held against each other.
"""

import argparse
import heapq
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.whole_cases import CONCURRENCY, Task, read_sweeps
from lanemeter.reports.cases import Case
from lanemeter.reports.early_verdict import EarlyVerdict, early_verdict
from lanemeter.reports.sides import Match, Side
from lanemeter.reports.thresholds import parse_thresholds

DROP = 0.05
THRESHOLDS = parse_thresholds(None, str(-DROP))

Tasks = Mapping[str, Task]  # by case id, in the order that they start


class Shape(NamedTuple):
    """A made-up sweep."""

    samples: int = 200
    trials: int = 1
    failure_takes: int = 1  # times as long as a success
    by_round: bool = False  # the harness goes round all samples for each trial
    is_counted: bool = True  # it says how many cases it has


SHAPES = {
    "One trial": Shape(),
    "Failures take 5× as long": Shape(failure_takes=5),
    "The same, with no count of cases": Shape(failure_takes=5, is_counted=False),
    "5 correlated trials, together": Shape(samples=100, trials=5, failure_takes=5),
    "5 correlated trials, in rounds": Shape(samples=100, trials=5, failure_takes=5, by_round=True),
}


def side_of(name: str, ended: Tasks, started: Iterable[str]) -> Side:
    side = Side(name)
    side.cases.reporting_runs.add(name)
    for id_ in started:
        case = Case(name, id_, has_started=True, ending="unreported")
        if id_ in ended:
            case = Case(name, id_, has_started=True, ending="finished", has_ended=True, score=ended[id_].solved)
        side.cases.by_key[case.key] = case
    return side


class Sweep:
    """A candidate's cases, each with the times at which it would start and end."""

    def __init__(self, baseline: Tasks, tasks: Tasks, *, is_counted: bool = True) -> None:
        self.tasks = tasks
        self._baseline = side_of("a", baseline, baseline)
        self._is_counted = is_counted
        self._starts = []
        self._ends = {}
        free_at = [0] * CONCURRENCY
        for id_, task in tasks.items():
            self._starts.append(free_at[0])
            self._ends[id_] = free_at[0] + task.calls
            heapq.heapreplace(free_at, self._ends[id_])

    def verdict(self, started: int) -> EarlyVerdict | None:
        """Return the verdict just as this many cases have started."""
        ids = list(self.tasks)[:started]
        now = self._starts[started - 1]
        side = side_of("b", {id_: self.tasks[id_] for id_ in ids if self._ends[id_] <= now}, ids)
        side.expected_cases = len(self.tasks) if self._is_counted else None
        return early_verdict(Match(self._baseline, side), THRESHOLDS)

    def stop(self) -> tuple[int, bool | None]:
        """Return how many cases start, and whether they pass early. A verdict never lapses, so halving finds it."""
        started = 1 + bisect_left(range(1, len(self.tasks)), True, key=lambda each: self.verdict(each) is not None)
        verdict = self.verdict(started) if started < len(self.tasks) else None
        return started, None if verdict is None else not verdict.failures


def at_the_threshold(shape: Shape, random: Random, *, passes: bool) -> Sweep:
    """Return a sweep whose full result only just passes, or fails by one case."""
    chances = [random.betavariate(0.4, 0.3) for _ in range(shape.samples)]
    own_chances = [chance if random.random() < 0.7 else random.betavariate(0.4, 0.3) for chance in chances]
    cases = [(sample, trial) for sample in range(shape.samples) for trial in range(1, shape.trials + 1)]
    before = {case: random.random() < chances[case[0]] for case in cases}
    after = {case: random.random() < own_chances[case[0]] for case in cases}
    wanted = sum(before.values()) - round(DROP * len(cases)) - (not passes)
    excess = sum(after.values()) - wanted
    for case in random.sample([case for case in cases if after[case] == (excess > 0)], abs(excess)):
        after[case] = not after[case]
    if shape.by_round:
        cases.sort(key=lambda case: case[1])

    def tasks(solved: Mapping[tuple[int, int], bool]) -> Tasks:
        lengths = {case: random.randint(10, 30) * (1 if solved[case] else shape.failure_takes) for case in cases}
        return {f"{case[0]}#{case[1]}": Task(0, lengths[case], float(solved[case])) for case in cases}

    return Sweep(tasks(before), tasks(after), is_counted=shape.is_counted)


def wrong_stops(shape: Shape, sweeps: int, *, passes: bool) -> float:
    """Return the share of sweeps that would stop on the wrong side, at any time before their last case starts."""
    wrong = 0
    for seed in range(sweeps):
        sweep = at_the_threshold(shape, Random(seed), passes=passes)
        verdict = sweep.verdict(len(sweep.tasks) - 1)
        wrong += verdict is not None and sweep.stop()[1] is not passes
    return wrong / sweeps


def real_pairs(sweeps: Mapping[str, Tasks], seeds: Sequence[int | None]) -> tuple[list[float], int]:
    """Return the share of its full cost that each sweep spends, and how many verdicts are not the full sweep's."""
    shares = []
    differing = 0
    for pair, (baseline, tasks) in enumerate(permutations(sweeps.values(), 2)):
        change = statistics.fmean(tasks[id_].solved - baseline[id_].solved for id_ in tasks if id_ in baseline)
        for seed in seeds:
            order = list(tasks) if seed is None else Random(f"{pair} {seed}").sample(list(tasks), len(tasks))
            started, passes = Sweep(baseline, {id_: tasks[id_] for id_ in order}).stop()
            costs = [tasks[id_].nanousd for id_ in order]
            shares.append(sum(costs[:started]) / sum(costs))
            differing += passes not in (None, round(change, 12) >= -DROP)
    return shares, differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=Path, metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="a tenth of the orders and of the made-up sweeps")
    options = parser.parse_known_args()[0]
    if options.sweeps:
        print("| Order | Sweeps | Mean cost | Median | Verdicts that differ |\n|---|---|---|---|---|")
        for title, seeds in (("Shuffled", range(1 if options.quick else 10)), ("As listed", [None])):
            shares, differing = real_pairs(read_sweeps(options.sweeps), seeds)
            costs = f"{statistics.fmean(shares):.1%} | {statistics.median(shares):.1%}"
            print(f"| {title} | {len(shares):,} | {costs} | {differing} |", flush=True)
        return
    sweeps = 100 if options.quick else 1000
    print(f"| {sweeps:,} sweeps at the threshold | Wrongly failed | Wrongly passed |\n|---|---|---|")
    for title, shape in SHAPES.items():
        shares = [wrong_stops(shape, sweeps, passes=passes) for passes in (True, False)]
        print(f"| {title} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
