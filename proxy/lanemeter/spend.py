"""The Python API: the commands' questions, answered with what `--format json` prints."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Literal

from lanemeter.config.loading import load_config
from lanemeter.ledger.selection import Selection
from lanemeter.reports.budgets import BudgetsRecord, list_budgets
from lanemeter.reports.calls import CallRecord, list_calls
from lanemeter.reports.cases import CaseRecord, list_cases
from lanemeter.reports.compare import ComparisonRecord, compare
from lanemeter.reports.context import may_create, open_context, select
from lanemeter.reports.forecast import ForecastRecord, forecast
from lanemeter.reports.options import SOLVED_AT
from lanemeter.reports.receipt import ReceiptRecord, read_receipt
from lanemeter.reports.runs import RunsRecord, list_runs
from lanemeter.reports.totals import ReportRecord, report

When = str | date  # as for --since, or a date or datetime; one without a zone is in UTC
StrPath = str | os.PathLike[str]
_CALLS_PER_READ = 5000


class Spend:
    """Reads one ledger, whether or not a proxy is writing to it.

    Each method takes its command's options, and returns what `--format json` prints, with dollars
    as `Decimal`. An unknown figure is None, never zero. Bad input raises `UserError`.
    The methods are synchronous, work inside a running event loop, and leave nothing open.

    Args:
        ledger: A file or a postgresql:// URL. Default: $LANEMETER_LEDGER, else the configuration's.
        config: A configuration file. Default: lanemeter.toml, if the working folder has one.
    """

    def __init__(self, ledger: StrPath | None = None, config: StrPath | None = None) -> None:
        location = os.environ.get("LANEMETER_LEDGER") if ledger is None else os.fspath(ledger)
        settings = load_config(_path(config), ledger=location)
        if "://" not in settings.ledger:
            # A notebook may move to a folder that has another ledger of the same name.
            settings = settings.model_copy(update={"ledger": str(Path(settings.ledger).absolute())})
        self._config = settings
        self._may_create = may_create(settings, location)

    def calls(
        self,
        *,
        run: str | None = None,
        case: str | int | None = None,
        lane: str | None = None,
        since: When | None = None,
        until: When | None = None,
    ) -> Iterator[CallRecord]:
        """Return the ledger's rows, oldest first. They are read as they are needed."""
        with open_context(self._config) as context:
            selection = select(
                context,
                run=run,
                case=_text(case),
                lane=lane,
                since=_text(since),
                until=_text(until),
            )
        return self._calls(selection)

    def _calls(self, selection: Selection) -> Iterator[CallRecord]:
        while True:
            # The ledger is closed between reads, since the caller may never finish iterating.
            with open_context(self._config) as context:
                calls = list(islice(list_calls(context, selection), _CALLS_PER_READ))
            selection = replace(selection, after_id=calls[-1]["id"] if calls else None)
            for call in calls:
                call["raw_usage"] = json.loads(bytes(call["raw_usage"] or b"null"))
                yield call
            if len(calls) < _CALLS_PER_READ:
                return

    def cases(
        self, *, run: str | None = None, top: int | None = None, solved_at: float = SOLVED_AT
    ) -> list[CaseRecord]:
        """Return cases, most expensive first, each with its ending, its score and its lanes."""
        with open_context(self._config) as context:
            return list_cases(context, run=run, top=top, solved_at=solved_at)

    def report(
        self,
        *,
        by: str | Iterable[str] = "lane",
        run: str | None = None,
        case: str | int | None = None,
        lane: str | None = None,
        since: When | None = None,
        until: When | None = None,
        sort: Literal["name", "cost"] | None = None,
        top: int | None = None,
        reprice: bool = False,
        prices: StrPath | None = None,
        as_provider: str | None = None,
        no_cache_discount: bool = False,
    ) -> ReportRecord:
        """Return totals by any of lane, model, provider, run, case, key, day and tag:NAME."""
        with open_context(self._config) as context:
            return report(
                context,
                by=by,
                run=run,
                case=_text(case),
                lane=lane,
                since=_text(since),
                until=_text(until),
                sort=sort,
                top=top,
                reprice=reprice,
                prices=_path(prices),
                as_provider=as_provider,
                no_cache_discount=no_cache_discount,
            ).record

    def runs(self, *, since: When | None = None, solved_at: float = SOLVED_AT) -> RunsRecord:
        """Return runs, the most recently active last. `since` picks runs, and not their calls."""
        with open_context(self._config) as context:
            return list_runs(context, since=_text(since), solved_at=solved_at)

    def receipt(self, run: str, *, solved_at: float = SOLVED_AT) -> ReceiptRecord:
        """Return what one run spent and scored, and how each of its cases ended."""
        with open_context(self._config) as context:
            return read_receipt(context, run, solved_at=solved_at).record

    def budgets(self, *, run: str | None = None, since: When | None = None) -> BudgetsRecord:
        """Return each budget's limit, spend and holds in every current bucket, and any pauses."""
        with open_context(self._config, create=self._may_create) as context:
            return list_budgets(context, run=run, since=_text(since))

    def compare(
        self,
        a: str,
        b: str,
        *,
        tag: str | None = None,
        run: str | None = None,
        arm: str | tuple[str, str] | None = None,
        lane: str | None = None,
        score: str | None = None,
        solved_at: float = SOLVED_AT,
        fail_above: str | None = None,
        fail_score_below: str | None = None,
    ) -> ComparisonRecord:
        """Compare run `b` with run `a`, or two values of `tag`.

        `arm` narrows both runs to one arm, or each to its own.
        With a threshold, "failures" is empty if `b` passes.
        """
        with open_context(self._config) as context:
            return compare(
                context,
                a,
                b,
                tag=tag,
                run=run,
                arms=[arm] if isinstance(arm, str) else arm or (),
                lane=lane,
                score=score,
                solved_at=solved_at,
                fail_above=_text(fail_above),
                fail_score_below=_text(fail_score_below),
            ).record

    def forecast(
        self, run: str, *, cases: int | None = None, usd: Decimal | float | str | None = None
    ) -> ForecastRecord:
        """Return what that many cases will cost, or how many `usd` buys, from the pilot `run`."""
        with open_context(self._config) as context:
            return forecast(context, run, cases=cases, usd=_text(usd)).record


def _text(value: object) -> str | None:
    """Return a value as it would be typed. Dates and datetimes print in ISO form."""
    return None if value is None else str(value)


def _path(value: StrPath | None) -> Path | None:
    return None if value is None else Path(value)
