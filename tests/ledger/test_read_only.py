"""Commands run in a process of their own here, since root has to give up its right to write anything."""

import os
import sqlite3
import subprocess
import sys
from contextlib import aclosing, closing, nullcontext

import pytest

from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import connect, read_ledger
from lanemeter.ledger.migrations import MIGRATIONS, migrate
from ledger.records import restored

READ = """
import sys
from lanemeter.errors import UserError
from lanemeter.ledger.ledger import read_ledger

for path in sys.argv[1:]:
    try:
        with read_ledger(path) as reader:
            print(f"{len(reader.totals())} totals")
    except UserError as error:
        print(error)
"""
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", "--ambient-caps=-all"]


def read_only_copy(folder, number, *, is_logged=False, folder_too=False):
    """`is_logged` puts it in WAL mode, as any proxy leaves it."""
    folder.mkdir()
    path = restored(folder, number)
    if is_logged:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    path.chmod(0o444)
    if folder_too:
        folder.chmod(0o555)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv")
def test_a_read_only_file_is_read_or_the_way_out_is_named(tmp_path):
    to_migrate = "has to be migrated to format 3 before it can be read, but it is read-only"
    expected = {
        read_only_copy(tmp_path / "a", 3, is_logged=True): "1 totals",
        read_only_copy(tmp_path / "b", 3, folder_too=True): "1 totals",
        read_only_copy(tmp_path / "c", 1, is_logged=True): to_migrate,
        read_only_copy(tmp_path / "d", 2, folder_too=True): to_migrate,
        read_only_copy(tmp_path / "e", 2, is_logged=True, folder_too=True): "its folder is read-only",
    }
    before = [path.read_bytes() for path in expected]
    prefix = UNPRIVILEGED if os.access(next(iter(expected)), os.W_OK) else []
    printed = subprocess.check_output([*prefix, sys.executable, "-c", READ, *expected], text=True)
    for line, words in zip(printed.splitlines(), expected.values(), strict=True):
        assert words in line
    assert [path.read_bytes() for path in expected] == before


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.slow
async def test_a_read_only_database_is_read_or_the_way_out_is_named(postgres, number):
    url = postgres.new_database()
    async with aclosing(connect(url)) as database:
        await migrate(database, MIGRATIONS[:number])
        await database.write(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    outcome = nullcontext() if number == 3 else pytest.raises(LedgerError, match="lanemeter ledger migrate")
    with outcome, read_ledger(url) as reader:
        assert reader.totals() == []
