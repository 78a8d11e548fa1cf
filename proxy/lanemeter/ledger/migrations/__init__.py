"""Brings a ledger up to this version's format, one step at a time.

A released step never changes, and uses no code that may.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources

from lanemeter.calls import SECOND_US
from lanemeter.ledger.database import (
    LEASE_US,
    Database,
    Dialect,
    LedgerError,
    Reader,
    ReadOnlyLedger,
    Session,
    live_processes,
)

Migration = Callable[[Session, Dialect], Awaitable[None]]

COMMIT_LOCK = int.from_bytes(b"lanemetr")
_LOOK_AGAIN_SECONDS = 0.2
_FORMAT = "SELECT COALESCE(MAX(version), 0) FROM lanemeter_version"

log = logging.getLogger(__name__)

# `checks` and `writes` are lists of [statement, its one argument].
# A check that returns a row cancels the commit.
_COMMIT_FUNCTION = f"""
CREATE OR REPLACE FUNCTION lanemeter_commit(checks jsonb, writes jsonb) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '4s' SET jit = off AS $body$
DECLARE
    step jsonb;
    objections bigint;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE feature_not_supported
            USING MESSAGE = 'default_transaction_isolation must be read committed';
    END IF;
    PERFORM pg_advisory_xact_lock({COMMIT_LOCK});
    FOR step IN SELECT jsonb_array_elements(checks) LOOP
        EXECUTE step ->> 0 USING step -> 1;
        GET DIAGNOSTICS objections = ROW_COUNT;
        IF objections > 0 THEN
            RETURN FALSE;
        END IF;
    END LOOP;
    FOR step IN SELECT jsonb_array_elements(writes) LOOP
        EXECUTE step ->> 0 USING step -> 1;
    END LOOP;
    RETURN TRUE;
END
$body$
"""


async def run_script(session: Session, dialect: Dialect, script: str) -> None:
    """Run SQL that is written once for both databases.

    A statement ends with a semicolon at the end of a line.
    """
    script = script.replace("{bytewise}", dialect.bytewise)
    script = script.replace("{clustered}", dialect.clustered)
    script = script.replace("{tab}", "\t")
    script = script.replace("{tag_arm}", dialect.tag.format("'arm'"))
    for statement in script.split(";\n"):
        if statement.strip():
            await session.fetch(statement)


def _script(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


async def to_format_1(session: Session, dialect: Dialect) -> None:
    await run_script(session, dialect, _script("0001_initial.sql"))


async def to_format_2(session: Session, dialect: Dialect) -> None:
    await run_script(session, dialect, _script("0002_cases_and_runs.sql"))
    histories = await _histories_of_format_1(session)
    await session.execute_many("INSERT INTO histories VALUES ($1, $2)", histories)
    await _recount_estimates(session)
    if dialect.has_functions:
        await session.fetch(_COMMIT_FUNCTION)


async def to_format_3(session: Session, dialect: Dialect) -> None:
    await run_script(session, dialect, _script("0003_arms_and_paces.sql"))


async def _histories_of_format_1(session: Session) -> list[tuple[str, str]]:
    fields = (
        "most_output",
        "flat_rate",
        "weighted_rate",
        "per_call",
        "reported",
        "overran",
        "misses",
    )
    found = await session.fetch(f"SELECT name, {', '.join(fields)} FROM models")
    return [(name, json.dumps(dict(zip(fields, values, strict=True)))) for name, *values in found]


async def _recount_estimates(session: Session) -> None:
    """Recount the totals' estimates. Format 1 took late ones back from the wrong model."""
    labelled = {model for (model,) in await session.fetch("SELECT DISTINCT model FROM totals")}
    found = await session.fetch(
        "SELECT lane, provider, COALESCE(model, 'unknown'), SUM(estimated_nanousd) FROM calls "
        "WHERE estimated_nanousd IS NOT NULL AND outcome <> 'pending' GROUP BY 1, 2, 3",
    )
    estimates: Counter[tuple[str, str, str]] = Counter()
    for lane, provider, model, nanousd in found:
        label = model if model in labelled else "other"
        estimates[lane, provider, label] += int(nanousd)
    await session.fetch("UPDATE totals SET estimated_nanousd = 0")
    await session.execute_many(
        "UPDATE totals SET estimated_nanousd = $4 WHERE lane = $1 AND provider = $2 AND model = $3",
        [(*key, nanousd) for key, nanousd in estimates.items()],
    )


MIGRATIONS: tuple[Migration, ...] = (to_format_1, to_format_2, to_format_3)


def is_current(reader: Reader) -> bool:
    """Whether the ledger is in this version's format."""
    if "lanemeter_version" not in {table for (table,) in reader.fetch(reader.dialect.tables)}:
        return False
    [(number,)] = reader.fetch(_FORMAT)
    return int(number) == len(MIGRATIONS)


async def read_format(
    database: Database, source: Database | Session, latest: int = len(MIGRATIONS)
) -> int:
    """Return the ledger's format, or 0 for an empty database. Raise if it is not one of ours."""
    tables = {table for (table,) in await source.fetch(database.dialect.tables)}
    if not tables:
        return 0
    if "lanemeter_version" not in tables:
        raise LedgerError(
            f"{database.name} holds another program's tables; "
            "give the ledger a database of its own",
        )
    [(number,)] = await source.fetch(_FORMAT)
    if number > latest:
        raise LedgerError(
            f"the ledger {database.name} was written by a newer lanemeter "
            f"(format {number}; this one reads up to {latest}). "
            "It was left untouched. Upgrade lanemeter to open it.",
        )
    return int(number)


async def _heartbeats(database: Database, source: Database | Session) -> set[tuple[str, int]]:
    live = live_processes(database.dialect)
    found = await source.fetch(f"SELECT id, seen_us FROM processes WHERE id IN ({live})")
    return {(process, seen_us) for process, seen_us in found}


async def _wait_for_renewal_or_expiry(database: Database) -> None:
    """Wait for a lease to be renewed or all to end, as a killed proxy looks live at first."""
    first = await _heartbeats(database, database)
    beats = first
    for _ in range(round(LEASE_US / SECOND_US / _LOOK_AGAIN_SECONDS) + 1):
        if not beats or not beats <= first:
            return
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        beats = await _heartbeats(database, database)


async def migrate(database: Database, steps: Sequence[Migration] = MIGRATIONS) -> int:
    """Run the due steps in one transaction, so that a kill midway leaves the old format whole.

    Returns the format that the ledger had. Refuses while an older proxy is writing to it.
    """
    latest = len(steps)
    number = await read_format(database, database, latest)
    if number == latest:
        return number
    if number:
        await _wait_for_renewal_or_expiry(database)
    try:
        number = await _run_steps(database, steps)
    except ReadOnlyLedger as error:
        if not number:
            raise
        raise ReadOnlyLedger(
            f"the ledger {database.name} is in format {number}, and has to be migrated to format "
            f"{latest} before it can be read, but it is read-only. Nothing was changed. "
            "Run `lanemeter ledger migrate` as a user who may write it, or use a writable copy."
        ) from error
    await database.tidy()
    return number


async def _run_steps(database: Database, steps: Sequence[Migration]) -> int:
    latest = len(steps)
    async with database.exclusive() as session:
        # Asked again under the lock, because replicas may start together.
        number = await read_format(database, session, latest)
        if 0 < number < latest:
            if await _heartbeats(database, session):
                raise LedgerError(
                    f"an older lanemeter is running on the ledger {database.name}, "
                    f"which this one has to take from format {number} to {latest}. "
                    "Nothing was changed. Stop that proxy first, or use its own commands."
                )
            log.info("migrating the ledger %s from format %d to %d", database.name, number, latest)
        await session.fetch(
            "CREATE TABLE IF NOT EXISTS lanemeter_version (version INTEGER PRIMARY KEY)",
        )
        for reached, step in enumerate(steps[number:], number + 1):
            await step(session, database.dialect)
            await session.fetch("INSERT INTO lanemeter_version VALUES ($1)", reached)
    return number
