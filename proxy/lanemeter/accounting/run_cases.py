"""Which of a run's cases are still running, going by its balances and its harness's reports."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from lanemeter.accounting.amounts import Unit
from lanemeter.accounting.buckets import Bucket
from lanemeter.accounting.budgets import Budget, LaneBalances
from lanemeter.accounting.case_report import CaseReport
from lanemeter.accounting.outlook import Outlook

# Where the harness reports endings, a silent case is more likely to be busy with a tool. It may
# also have been killed, though, so it is given up after this many quiet spells.
_SILENT_SPELLS = 4


@dataclass(frozen=True)
class RunCases:
    """The cases of one run, at one moment."""

    balances: Mapping[Bucket, LaneBalances]
    reports: Mapping[str, CaseReport]  # by case
    at_us: int

    def outlook(self, budget: Budget, unit: Unit, waiting: Container[Bucket] = ()) -> Outlook:
        """`waiting` has the cases whose calls wait for a budget: quiet, but still running."""
        harness_reports = any(report.ended for report in self.reports.values())
        quiet_us = budget.quiet_us * (_SILENT_SPELLS if harness_reports else 1)
        finished = []
        running = []
        ended = 0
        for bucket, lanes in self.balances.items():
            parts = lanes.values()
            if bucket.case is None or not any(part.calls or part.held_calls for part in parts):
                continue
            used = budget.balance(lanes).spent(unit)
            last_us = max(part.last_us for part in parts)
            report = self.reports.get(bucket.case)
            ending = report.ending_after(last_us) if report else None
            busy = bucket in waiting or any(part.held_calls for part in parts)
            if busy or (ending is None and self.at_us - last_us < quiet_us):
                running.append(used)
            elif ending == "finished" or not (
                harness_reports or any(part.refused for part in parts)
            ):
                finished.append(used)
                ended += 1
            elif ending == "error":
                ended += 1
        return Outlook(finished, running, ended)
