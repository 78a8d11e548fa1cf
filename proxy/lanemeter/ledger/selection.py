"""Reads the calls that a `Selection` picks, in one of three shapes.

- `Call`: everything that the ledger has, which is the slowest to read.
- `CallRow`: the few columns that a report needs in order to follow each case.
- `CallSum`: calls that the database has already added up, which is the quickest.

Long reads are cut into short queries. A snapshot that stayed open, say behind `calls | less`, would
keep SQLite from reusing its log and PostgreSQL from vacuuming. Each row is read whole, as it stood
at some moment of the read.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from operator import attrgetter
from threading import Thread
from types import MappingProxyType
from typing import Any, cast

import msgspec
from msgspec import Struct

from lanemeter.budgets.balances import TOTAL, Bucket
from lanemeter.calls import (
    BATCH_API,
    DAY_US,
    Call,
    CostBasis,
    Details,
    Outcome,
    Usage,
    call_id,
)
from lanemeter.ledger.balances import Balances
from lanemeter.ledger.database import Reader, Row
from lanemeter.ledger.tables import CALL_COLUMNS, CALLS, quoted, to_json

PAGE_ROWS = 1000
LIGHT_PAGE_ROWS = 4000  # enough that fetching a page overlaps the work on the last one
RUN_IDS_AT_ONCE = 100_000
SUMS_AT_ONCE = 2

_SHARED_BY_A_SUM = (
    "lane",
    "api",
    "background",
    "outcome",
    "reason",
    "budget",
    "cost_basis",
    "delivered",
    "measured",
)
_FLAGS = ("background", "delivered", "measured")
_COUNTS = (
    "cost_nanousd",
    "estimated_nanousd",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
)
_LATENCIES = ("duration_ms", "first_byte_ms")
_GROUPABLE = ("lane", "run", "case", "model", "request_model", "provider", "key_name", "process")
# Adding and taking away 1.5 × 2^52 rounds halves to even,
# as Python does and SQLite's own function does not.
_ROUNDED = "CAST({} + 6755399441055744.0 - 6755399441055744.0 AS BIGINT)"
# The fields of `CallRow` that are not plain columns. Whole numbers are exact in JSON, and quick.
_COMPUTED = MappingProxyType(
    {
        "ended_us": "started_us + " + _ROUNDED.format("COALESCE(duration_ms, 0) * 1000"),
        "queued_us": _ROUNDED.format("queued_ms * 1000"),
        "first_byte_ms": _ROUNDED.format("first_byte_ms"),
        "duration_ms": _ROUNDED.format("duration_ms"),
    }
)
_NO_DETAILS = Details()


@dataclass(frozen=True)
class Selection:
    """Which calls to read. None matches all."""

    run: str | None = None
    case: str | None = None
    lane: str | None = None
    since_us: int | None = None
    until_us: int | None = None  # exclusive
    runs: tuple[str, ...] | None = None  # any of these
    after_id: str | None = None
    arm: str | None = None
    cases: tuple[str, ...] | None = None  # any of these ids. With no `run`, in the calls of no run.

    @property
    def names_runs(self) -> bool:
        return self.run is not None or self.runs is not None or self.cases is not None


class CallSum(Struct, gc=False, kw_only=True):
    """The sum of calls that ended the same way.

    Reports compute their figures from these, whether SQL or Python did the adding.
    """

    key: tuple[str | int | None, ...] = ()  # the values that they were grouped by

    # The same in all of the calls.
    lane: str
    api: str
    background: bool
    outcome: Outcome
    reason: str | None
    budget: str | None
    cost_basis: CostBasis | None
    delivered: bool | None
    measured: bool

    calls: int

    # Sums, which are None if no call had the figure.
    cost_nanousd: int | None
    estimated_nanousd: int | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None

    # How many successful calls took each whole number of milliseconds.
    durations: dict[int, int] = {}
    first_bytes: dict[int, int] = {}

    @classmethod
    def of(
        cls,
        call: Call,
        key: tuple[str | int | None, ...] = (),
        *,
        latencies: bool = False,
    ) -> "CallSum":
        """Return the sum of a single call."""
        usage = call.usage
        summed = cls(
            key=key,
            lane=call.lane,
            api=call.api,
            background=call.background,
            outcome=call.outcome,
            reason=call.reason,
            budget=call.budget,
            cost_basis=call.cost_basis,
            delivered=call.delivered,
            measured=call.measured,
            calls=1,
            cost_nanousd=call.cost_nanousd,
            estimated_nanousd=call.estimated_nanousd,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        )
        if latencies and call.outcome == "ok":
            if call.duration_ms is not None:
                summed.durations[round(call.duration_ms)] = 1
            if call.first_byte_ms is not None:
                summed.first_bytes[round(call.first_byte_ms)] = 1
        return summed


class CallKind(Struct, frozen=True, cache_hash=True, array_like=True, gc=False):
    """The columns that most calls of a run have in common."""

    run: str | None
    arm: str
    process: str
    lane: str
    provider: str
    api: str
    request_model: str | None
    model: str | None
    background: bool
    outcome: Outcome
    reason: str | None
    budget: str | None
    status: int | None
    cost_basis: CostBasis | None
    delivered: bool | None
    measured: bool
    usage_details: str | None  # JSON


class CallRow(Struct, array_like=True, gc=False):
    """The columns that a long report needs of a call. It is far quicker to read than a `Call`."""

    case: str | None
    attempt: int
    started_us: int
    ended_us: int
    queued_us: int
    first_byte_ms: int | None
    duration_ms: int | None
    hold_nanousd: int | None
    hold_tokens: int
    cost_nanousd: int | None
    estimated_nanousd: int | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    kind: CallKind = cast(CallKind, None)  # it is read apart from the rest, and set afterwards

    @staticmethod
    def of(call: Call) -> "CallRow":
        usage = call.usage
        details = None if usage.details == _NO_DETAILS else to_json(usage.details)
        kind: list[Any] = [*_READ_KIND(call), details]
        return CallRow(
            case=call.case,
            attempt=call.attempt,
            started_us=call.started_us,
            ended_us=call.started_us + round((call.duration_ms or 0) * 1000),
            queued_us=round(call.queued_ms * 1000),
            first_byte_ms=None if call.first_byte_ms is None else round(call.first_byte_ms),
            duration_ms=None if call.duration_ms is None else round(call.duration_ms),
            hold_nanousd=call.hold_nanousd,
            hold_tokens=call.hold_tokens,
            cost_nanousd=call.cost_nanousd,
            estimated_nanousd=call.estimated_nanousd,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            kind=CallKind(*kind),
        )

    def to_call(self) -> Call:
        """Return a call with just what is needed to price it."""
        kind = self.kind
        usage = Usage(
            self.input_tokens,
            self.cache_read_tokens,
            self.cache_write_tokens,
            self.output_tokens,
            self.reasoning_tokens,
            details=msgspec.json.decode(kind.usage_details or "{}", type=Details),
        )
        return Call(
            call_id(self.started_us),
            self.started_us,
            kind.lane,
            kind.provider,
            kind.api,
            request_model=kind.request_model,
            model=kind.model,
            usage=usage,
        )


_READ_KIND = attrgetter(*CallKind.__struct_fields__[:-1])
_KIND = msgspec.json.Decoder(CallKind, strict=False)  # SQLite's booleans are numbers
_ROWS = msgspec.json.Decoder(list[CallRow])


class SameKind:
    """Rows of one `CallKind`, oldest first. Adding up their columns is far quicker than a loop."""

    def __init__(self, rows: Sequence[CallRow]) -> None:
        self.kind = rows[0].kind
        self.rows = rows
        values: list[Any] = []
        for row in rows:
            values += msgspec.structs.astuple(row)
        names = CallRow.__struct_fields__
        self.columns = {name: values[place :: len(names)] for place, name in enumerate(names)}
        self.totals = {name: _sum_of(self.columns[name]) for name in _COUNTS}

    def largest(self, column: str) -> int:
        return max(filter(None, self.columns[column]), default=0)

    def summed(self, key: tuple[str | None, ...]) -> CallSum:
        fields: dict[str, Any] = {name: getattr(self.kind, name) for name in _SHARED_BY_A_SUM}
        fields |= self.totals
        if self.kind.outcome == "ok":
            for name, column in (("durations", "duration_ms"), ("first_bytes", "first_byte_ms")):
                fields[name] = Counter(self.columns[column])
                del fields[name][None]
        return CallSum(key=key, calls=len(self.rows), **fields)


def _sum_of(values: list[int | None]) -> int | None:
    """Return the sum, or None if there is no value, as SQL does."""
    if values[0] is None and values.count(None) == len(values):
        return None
    return sum(filter(None, values))


def _to_rows(kinds: str, figures: str) -> list[CallRow]:
    rows = _ROWS.decode(f"[{figures}]")
    to_kind = cache(_KIND.decode)
    for row, kind in zip(rows, map(to_kind, kinds.split("\n,")), strict=True):
        row.kind = kind
    return rows


class _Where:
    """A WHERE clause and its arguments. $1 and $2 are left for the ends of a range of ids.

    A run's calls are found through the index of runs, unless `by_id` says to go through all ids.
    """

    def __init__(self, selection: Selection, *, by_id: bool = False) -> None:
        self.arguments: list[object] = []
        # Ids sort by time. A `||` keeps the database from using that column's index.
        self.id = "id || ''" if selection.names_runs and not by_id else "id"
        run = "run || ''" if by_id else "run"
        conditions = [f"{self.id} > $1", f"{self.id} <= $2"]
        labels = {run: selection.run, '"case"': selection.case}
        labels |= {"arm": selection.arm, "lane": selection.lane}
        for name, value in labels.items():
            if value is not None:
                conditions.append(f"{name} = {self.parameter(value)}")
        if selection.runs is not None:
            conditions.append(f"{run} = ANY({self.parameter(list(selection.runs))})")
        if selection.cases is not None:
            conditions.append(f'"case" = ANY({self.parameter(list(selection.cases))})')
            if selection.run is None:
                conditions.append("run IS NULL")
        self.sql = " AND ".join(conditions)

    def parameter(self, value: object) -> str:
        self.arguments.append(value)
        return f"${len(self.arguments) + 2}"


def _histogram(joined: str | None) -> dict[int, int]:
    """Count the numbers in a text such as "3,5,3"."""
    return Counter(msgspec.json.decode(f"[{joined}]")) if joined else {}


def _to_sum(row: Row, key_length: int) -> CallSum:
    values = iter(row)
    groups = msgspec.json.decode(next(values))
    key = tuple(groups[:key_length])
    fields = dict(zip(_SHARED_BY_A_SUM, groups[key_length:], strict=True))
    for name in ("calls", *_COUNTS):
        fields[name] = next(values)
    for name in _FLAGS:
        if fields[name] is not None:
            fields[name] = bool(fields[name])
    for name in _COUNTS:
        if fields[name] is not None:
            fields[name] = int(fields[name])  # PostgreSQL's sums are decimals
    durations = _histogram(next(values, None))
    first_bytes = _histogram(next(values, None))
    return CallSum(key=key, durations=durations, first_bytes=first_bytes, **fields)


class CallReader:
    """Reads calls from one database. Long reads take bounded memory."""

    def __init__(self, database: Reader) -> None:
        self._database = database

    @cached_property
    def balances(self) -> Balances:
        return Balances(self._database)

    def calls(self, selection: Selection) -> Iterator[Call]:
        """Yield whole calls, oldest first."""
        if self._reads_by_id(selection):
            for page in self._pages(CALLS.select, selection, PAGE_ROWS, by_id=True):
                yield from map(CALL_COLUMNS.to_call, page)
            return
        sql = f"{CALLS.select} WHERE id = ANY($1) ORDER BY id"
        for ids in self._ids_of_runs(selection):
            yield from map(CALL_COLUMNS.to_call, self._database.fetch(sql, ids))

    def call_rows(self, selection: Selection) -> Iterator[list[CallRow]]:
        """Yield pages of light rows, oldest first."""
        if not self._reads_by_id(selection):
            sql = self._rows_query("id = ANY($1)", PAGE_ROWS)
            for ids in self._ids_of_runs(selection):
                [(_, kinds, figures)] = self._database.fetch(sql, ids)
                yield _to_rows(kinds, figures)
            return
        where = _Where(selection, by_id=True)
        sql = self._rows_query(where.sql, LIGHT_PAGE_ROWS)
        after, last = self._id_range(selection)
        next_page = self._fetch_ahead(sql, after, last, *where.arguments)
        while True:
            [(after, kinds, figures)] = next_page()
            if after is None:
                return
            next_page = self._fetch_ahead(sql, after, last, *where.arguments)
            yield _to_rows(kinds, figures)

    def sums(
        self, selection: Selection, by: Sequence[str] = (), *, latencies: bool = False
    ) -> Iterator[CallSum]:
        """Yield calls added up by columns, "day" (since the epoch) or "tag:NAME".

        Sums come in no order, and several may have the same key.
        """
        where = _Where(selection)
        sql = self._sum_query(where, by, latencies)
        ranges = [self._id_range(selection)] if selection.names_runs else self._id_ranges(selection)
        queries = (self._fetch_ahead(sql, *ends, *where.arguments) for ends in ranges)
        running = deque(islice(queries, SUMS_AT_ONCE))
        while running:
            wait_for_oldest = running.popleft()
            found = wait_for_oldest()
            running.extend(islice(queries, 1))
            yield from (_to_sum(row, len(by)) for row in found)

    def open_batch_ids(self, selection: Selection) -> list[str]:
        """Return the providers' ids of the batches that are not booked yet, oldest first."""
        where = _Where(selection)
        sql = f"""
            SELECT response_id FROM calls
            WHERE background AND api = '{BATCH_API}' AND response_id <> '' AND {where.sql}
            ORDER BY {where.id}
        """
        found = self._database.fetch(sql, *self._id_range(selection), *where.arguments)
        return [response_id for (response_id,) in found]

    def _fetch_ahead(self, sql: str, *arguments: object) -> Callable[[], Sequence[Row]]:
        """Start a query in a thread of its own, and return a function that waits for its rows.

        A pool of threads would delay Ctrl-C until its queries end, and outlive an abandoned read.
        """
        found = Future[Sequence[Row]]()

        def fetch() -> None:
            try:
                found.set_result(self._database.fetch(sql, *arguments))
            except Exception as error:  # noqa: BLE001 - the waiting thread raises it
                found.set_exception(error)

        def wait() -> Sequence[Row]:
            thread.join()
            return found.result()

        thread = Thread(target=fetch, name="ledger query", daemon=True)
        thread.start()
        return wait

    def _reads_by_id(self, selection: Selection) -> bool:
        """Return whether going through all ids is quicker than using the index of runs.

        It is if no run is named, or for a whole run that has a quarter of the ledger's calls.
        """
        if selection.run is None or selection.case is not None or selection.cases is not None:
            return not selection.names_runs
        run = Bucket("run", selection.run)
        calls = {
            bucket: sum(balance.calls for balance in lanes.values())
            for bucket, lanes in self.balances.of([run, TOTAL]).items()
        }
        return 4 * calls[run] >= calls[TOTAL]

    def _id_range(self, selection: Selection) -> tuple[str, str]:
        """Return the id before the selection's first call, and its last id.

        Calls that start later are left out, so that a slow read ends.
        """
        after = max(_id_before(selection.since_us or 0), selection.after_id or "")
        [(newest,)] = self._database.fetch("SELECT COALESCE(MAX(id), '') FROM calls")
        if selection.until_us is None:
            return after, newest
        return after, min(newest, _id_before(selection.until_us))

    def _id_ranges(self, selection: Selection) -> Iterator[tuple[str, str]]:
        """Yield ranges of ids to read one at a time, so that each query is short."""
        after, last = self._id_range(selection)
        size = self._database.rows_per_sum
        boundary = (
            f"SELECT id FROM calls WHERE id > $1 AND id < $2 ORDER BY id LIMIT 1 OFFSET {size}"
        )
        while True:
            found = self._database.fetch(boundary, after, last)
            if not found:
                break
            [(end,)] = found
            yield after, end
            after = end
        yield after, last

    def _pages(
        self, select: str, selection: Selection, size: int, *, by_id: bool
    ) -> Iterator[Sequence[Row]]:
        """Yield pages of rows in order of id, which must be the first column."""
        where = _Where(selection, by_id=by_id)
        sql = f"{select} WHERE {where.sql} ORDER BY {where.id} LIMIT {size}"
        after, last = self._id_range(selection)
        while True:
            found = self._database.fetch(sql, after, last, *where.arguments)
            yield found
            if len(found) < size:
                return
            after = found[-1][0]

    def _ids_of_runs(self, selection: Selection) -> Iterator[list[str]]:
        """Yield pages of ids. A run's index is not in order of time, so many are sorted at once."""
        for found in self._pages("SELECT id FROM calls", selection, RUN_IDS_AT_ONCE, by_id=False):
            for start in range(0, len(found), PAGE_ROWS):
                yield [row[0] for row in found[start : start + PAGE_ROWS]]

    def _rows_query(self, condition: str, limit: int) -> str:
        """Return SQL for a page's last id and two texts of JSON, which decode faster than rows."""
        dialect = self._database.dialect
        kind = dialect.packed.format(quoted(CallKind.__struct_fields__))
        columns = (_COMPUTED.get(name, f'"{name}"') for name in CallRow.__struct_fields__[:-1])
        figures = dialect.packed.format(", ".join(columns))
        # A line break sets the kinds apart, since JSON has none of its own.
        return f"""
            SELECT MAX(id), {dialect.joined.format("kind")}, {dialect.joined.format("figures")}
            FROM (
                SELECT id, {kind} || '\n' AS kind, {figures} AS figures
                FROM calls WHERE {condition} ORDER BY id LIMIT {limit}
            ) AS chosen
        """

    def _group_value(self, name: str, where: _Where) -> str:
        if name.startswith("tag:"):
            return self._database.dialect.tag.format(where.parameter(name.removeprefix("tag:")))
        if name == "day":
            return f"started_us / {DAY_US}"
        if name not in _GROUPABLE:
            raise ValueError(f"cannot group calls by {name!r}")
        return f'"{name}"'

    def _sum_query(self, where: _Where, by: Sequence[str], latencies: bool) -> str:
        """Return SQL that groups by one packed value, which sorts faster than a dozen columns."""
        dialect = self._database.dialect
        groups = [*(self._group_value(name, where) for name in by), *_SHARED_BY_A_SUM]
        values = [f"{dialect.packed.format(', '.join(groups))} AS kind", *_COUNTS]
        figures = ["kind", "COUNT(*)"]
        figures += [f"SUM({name})" for name in _COUNTS]
        for column in _LATENCIES if latencies else ():
            values.append(
                f"CASE WHEN outcome = 'ok' THEN {_ROUNDED.format(column)} END AS {column}"
            )
            figures.append(dialect.joined.format(column))
        # The OFFSET keeps the two queries apart. Merged, they would pack each row twice.
        calls = f"SELECT {', '.join(values)} FROM calls WHERE {where.sql} LIMIT {2**62} OFFSET 0"
        return f"SELECT {', '.join(figures)} FROM ({calls}) AS chosen GROUP BY kind"


def _id_before(at_us: int) -> str:
    """Return an id that sorts after every call that started earlier, and before all the rest."""
    if at_us <= 0:
        return ""
    return call_id(at_us - 1, "\x7f")
