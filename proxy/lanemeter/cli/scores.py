"""`lanemeter scores import`: gives a run's cases the scores in a CSV or JSON Lines file."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lanemeter.cases import CaseReport
from lanemeter.cli.options import ConfigOption, LedgerOption, change_ledger
from lanemeter.config.loading import load_config
from lanemeter.errors import UserError
from lanemeter.ledger.ledger import Ledger, now_us
from lanemeter.ledger.reader import LedgerReader
from lanemeter.reports import terminal
from lanemeter.reports.context import case_names, known_run
from lanemeter.reports.score_files import ScoreFile, read_score_file
from lanemeter.text import plural, some_of

_MAX_NAMES = 100

app = typer.Typer(no_args_is_help=True)


@app.callback()
def scores() -> None:
    """Import a run's scores from a file."""


@app.command("import")
def import_file(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="CSV or JSON Lines, with case and score.")
    ],
    run: Annotated[str, typer.Option("--run", metavar="RUN", help="As `lanemeter runs` lists it.")],
    keep_unmatched: Annotated[
        bool,
        typer.Option("--keep-unmatched", help="Also import the cases that match no call."),
    ] = False,
    config: ConfigOption = None,
    ledger: LedgerOption = None,
) -> None:
    """Give a run's cases their scores: numbers, true/false or pass/fail.

    A later score replaces an earlier one.
    """
    found = read_score_file(file, run.strip())
    change = partial(_import_scores, file=found, run=run, keep_unmatched=keep_unmatched)
    notes = change_ledger(load_config(config, ledger=ledger), change)
    with terminal.piped_output():
        terminal.show(*notes)


async def _import_scores(
    ledger: Ledger, file: ScoreFile, run: str, *, keep_unmatched: bool
) -> list[str]:
    """Record all the scores or none, and return what to tell the user.

    A name that matches no call is left out unless asked for, since a misspelt one would stay in the
    mean for good.
    """
    run = known_run(ledger.reader, run)
    _check_not_of_another_run(ledger.reader, file, run)
    called = set(case_names(ledger.reader, run))
    by_case = file.scores(called)
    unmatched = [name for name in by_case if name not in called]
    if len(unmatched) == len(by_case) and not keep_unmatched:
        theirs = "Its calls have no case ids."
        if called:
            theirs = f"Its cases have names like {min(called)!r}."
        raise UserError(
            f"no case in {file.path} matches a call of run {run!r}, so nothing was imported. "
            f"The file has names like {unmatched[0]!r}. {theirs}"
        )

    at_us = now_us()
    reports = [
        CaseReport(run, name, at_us, score=score)
        for name, score in by_case.items()
        if keep_unmatched or name in called
    ]
    await ledger.record_cases(reports)

    notes = [f"Imported {plural(len(reports), 'score')} into run {run}."]
    stopped_ids = {case.case for case in ledger.reader.stopped_cases([run])}
    if stopped := [name for name in by_case if name in stopped_ids]:
        cases = plural(len(stopped), "case")
        notes.append(
            f"No score counts for {cases} whose last call got no answer: {some_of(stopped)}."
        )
    if file.blank:
        notes.append(f"Skipped {plural(file.blank, 'row')} with no score.")
    if file.repeated:
        cases = plural(len(file.repeated), "case")
        notes.append(f"The last score counts for {cases} with several: {some_of(file.repeated)}.")
    if unmatched:
        cases = plural(len(unmatched), "case")
        fate = "left out (--keep-unmatched imports them)"
        if keep_unmatched:
            fate = "imported all the same"
        notes.append(f"No call matches {cases}, {fate}: {some_of(unmatched, _MAX_NAMES)}.")
    return notes


def _check_not_of_another_run(ledger: LedgerReader, file: ScoreFile, run: str) -> None:
    """Refuse another run's scores, which would match by case name and replace this run's.

    A run column that names no run of the ledger is the harness's own, and is ignored.
    """
    if not file.other_runs:
        return
    for other in ledger.balances.runs():
        if other.run in file.other_runs:
            raise UserError(
                f"the run column of {file.path} names run {other.run!r} and never {run!r}, "
                "so nothing was imported. To import it all the same, remove that column."
            )
