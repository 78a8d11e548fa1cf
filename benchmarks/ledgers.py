"""Large ledgers, written through the product's own code, and kept under .envs/ until the schema changes."""

import hashlib
import shutil
import sqlite3
import sys
from contextlib import closing
from importlib.resources import files

from msgspec.structs import replace

from benchmarks.contenders import ENVS
from lanemeter.calls import SECOND_US, STANDARD_LANES, Usage, call_id
from lanemeter.ledger.ledger import now_us, open_ledger

# So one run is the same size in the large ledger and in its tenth.
RUNS_IN_LARGE = 100


def _with_other_tokens(sample, noise, prices):
    inputs, outputs = 500 + int(noise[5:9], 16) // 4, 10 + int(noise[9:12], 16) // 4
    call = replace(sample, usage=Usage(inputs, int(noise[12], 16) * inputs // 20, None, outputs, outputs // 3))
    return replace(call, cost_nanousd=prices.cost(call).nanousd)


async def _write(path, rows, run_rows, sample, prices):
    first_us = now_us() - rows * SECOND_US

    def row(number):
        at_us, noise = first_us + number * SECOND_US, hashlib.sha256(b"%d" % number).hexdigest()
        labels = {
            "lane": STANDARD_LANES[number % 3],
            "run": f"run-{number // run_rows}",
            "case": f"case-{number // 10}",
        }
        ids = {"id": call_id(at_us, noise[:16]), "trace_id": noise[:32], "response_id": f"chatcmpl-{noise[32:]}"}
        call = _with_other_tokens(sample, noise, prices) if prices else sample
        return replace(call, started_us=at_us, duration_ms=int(noise[:5], 16) / 1000, **labels, **ids)

    async with open_ledger(str(path), create=True) as ledger:
        for start in range(0, rows, 5000):
            await ledger.record(map(row, range(start, min(start + 5000, rows))))
            await ledger.tidy()


def to_format_2(path):
    """Make a ledger one that the last release can open. That release never reads the table that format 3 drops."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            DROP TABLE case_starts;
            DROP TABLE ledger_id;
            DROP TABLE paces;
            DROP TABLE run_checks;
            DROP TABLE named_scores;
            DROP TABLE sign_outs;
            ALTER TABLE top_ups DROP made_by;
            ALTER TABLE calls DROP arm;
            ALTER TABLE calls DROP attempt;
            ALTER TABLE totals DROP stopped_early;
            DROP INDEX calls_unanswered;
            DELETE FROM lanemeter_version WHERE version > 2;
        """)
    return path


async def ledger_of(rows, run_rows, sample, folder, prices=None):
    """Return a fresh copy of a ledger of calls like `sample`: one a second, in three lanes, ten to a case.

    With `prices`, the token counts and the cost vary from call to call.
    """
    name = f"{'varied-' if prices else ''}{rows}-{run_rows}"
    migrations = sorted((files("lanemeter.ledger") / "migrations").glob("*.sql"))
    schema = hashlib.sha256(b"".join(each.read_bytes() for each in migrations)).hexdigest()[:8]
    kept = ENVS / "ledgers" / f"{name}-{schema}.db"
    if not kept.exists():
        print(f"  writing a ledger of {rows:,} rows, once", file=sys.stderr)
        kept.parent.mkdir(parents=True, exist_ok=True)
        for stale in kept.parent.glob(f"{name}-*"):
            stale.unlink()
        await _write(kept.with_suffix(".part"), rows, run_rows, sample, prices)
        kept.with_suffix(".part").rename(kept)
    return shutil.copy(kept, folder)
