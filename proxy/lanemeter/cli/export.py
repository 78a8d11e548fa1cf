"""`lanemeter export`: usage in Harbor's or Kiln's format, one JSON document a line."""

from collections import defaultdict
from typing import Annotated, Literal

from lanemeter.budgets.balances import Bucket, case_bucket
from lanemeter.calls import Call
from lanemeter.cases import CaseKey, CaseReport
from lanemeter.errors import UserError
from lanemeter.reports import terminal
from lanemeter.reports.context import Context, select
from lanemeter.reports.formatting import show_selection
from lanemeter.reports.options import (
    CaseFilter,
    LaneFilter,
    Option,
    RunFilter,
    SinceFilter,
    UntilFilter,
)
from lanemeter.text import plural, printable
from lanemeter_client.names import sample_and_trial
from lanemeter_exporters import atif, kiln


def command(
    context: Context,
    form: Annotated[
        Literal["atif", "kiln"],
        Option(help="atif takes the agent lane, unless --lane names another.", flag="--format"),
    ],
    run: RunFilter = None,
    case: CaseFilter = None,
    lane: LaneFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
) -> None:
    """Write usage as Harbor trajectories (a line per case) or Kiln Usage records (a line per lane
    per case).
    """
    if form == "atif" and lane is None:
        lane = "agent"
    selection = select(context, run=run, case=case, lane=lane, since=since, until=until)
    groups: dict[tuple[Bucket, str], list[Call]] = defaultdict(list)
    for call in context.ledger.calls(selection):
        groups[case_bucket(call), call.lane].append(call)
    if not groups:
        scope = printable(show_selection(selection) or "the ledger")
        raise UserError(f"nothing to export: no calls seen in {scope}")

    runs = {case.run for case, _ in groups if case.run}
    stopped = context.ledger.stopped_cases(runs)
    reports = {each.key: each for each in context.ledger.case_reports(*runs, case=selection.case)}

    document_of = atif.trajectory if form == "atif" else kiln.usage_record
    left_out = 0
    for (bucket, _), calls in groups.items():
        key = CaseKey(bucket.run, bucket.case or "", bucket.arm)
        report = None if key in stopped else reports.get(key)
        if document := document_of(calls, _case_fields(bucket, report)):
            terminal.print_json_line(document)
        else:
            left_out += 1
    if left_out:
        cases = plural(left_out, "case")
        terminal.show(f"Left out {cases} in which no call reached a model.", stderr=True)


def _case_fields(case: Bucket, report: CaseReport | None) -> dict[str, object]:
    id_ = (report and report.alias) or case.case
    sample, trial = sample_and_trial(id_) if id_ else (None, None)
    return {
        "run": case.run,
        "case": case.case,
        "arm": case.arm or None,
        "sample": sample,
        "trial": trial,
        "score": report.score if report else None,
        "scores": report.scores if report else {},
    }
