"""Report workers. Those of a spawned proxy are real processes, and the others are threads (see warm.py)."""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from lanemeter.config.loading import load_config
from lanemeter.config.prices import load_catalogue, saved_path
from lanemeter.errors import UserError
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.selection import Selection
from lanemeter.web import worker
from reports.calls import row
from rig import LANEMETER, eventually
from warm import real_run_process
from web.markup import BROWSER, record, visit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")]


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    pids = [int(pid) for each in children for pid in each.read_text().split()]
    return [pid for pid in pids if b"lanemeter.web.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def has_exited(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    return True


async def test_a_killed_worker_is_replaced_and_none_outlives_a_killed_proxy(site, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(site.folder))
    (site.folder / "pickle.py").write_text("raise SystemExit('imported from the current folder')")
    proxy = await site.spawn("--ledger", "relative.db")
    await site.call(run="r", case="a")
    page = asyncio.create_task(visit(site, "/lanemeter/", 503))
    (first,) = await eventually(lambda: workers_of(proxy))
    os.kill(first, signal.SIGKILL)
    assert "Its log says why" in (await page).text
    assert "a report failed: its worker process died" in site.log

    # The proxy books calls at the prices that it started with, so its page must show those too.
    saved = saved_path()
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text("not what the proxy read")
    assert "Total $0.10" in (await visit(site, "/lanemeter/?run=r&reprice=true")).text

    (second,) = workers_of(proxy)
    log = site.log
    await site.stop(signal.SIGKILL)
    await eventually(lambda: has_exited(second))
    assert site.log == log


@pytest.mark.parametrize(
    ("command", "how", "worker_is"),
    [
        ("serve", signal.SIGINT, "idle"),
        ("serve", signal.SIGINT, "starting"),
        ("serve", signal.SIGKILL, "starting"),
        ("module", signal.SIGTERM, "idle"),
        ("run", signal.SIGINT, "idle"),
        ("run", signal.SIGKILL, "idle"),
    ],
)
async def test_workers_end_quietly_with_the_proxy(site, command, how, worker_is):
    (site.folder / "own_module.py").write_text("from lanemeter.cli.main import main\nmain()")
    commands = {
        "serve": [LANEMETER, "serve", "--port", 0],
        "module": [sys.executable, "-m", "own_module", "serve", "--port", 0],
        "run": [LANEMETER, "run", "--no-adapters", "--", "sh", "-c", "echo $LANEMETER_URL; exec cat"],
    }
    pipe = asyncio.subprocess.PIPE
    proxy = await site.start(*commands[command], stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)
    site.url = "http://" + (await proxy.stdout.readline()).decode().partition("http://")[2].split()[0]
    report = asyncio.create_task(site.get("/lanemeter/report"))
    (pid,) = await eventually(lambda: workers_of(proxy))
    if worker_is == "idle":
        assert (await report).status == 200
    os.killpg(proxy.pid, how)  # as a terminal sends Ctrl-C
    errors = (await proxy.stderr.read()).decode()  # which ends only when the worker has closed it too
    await asyncio.gather(report, proxy.wait(), return_exceptions=True)
    await eventually(lambda: has_exited(pid))
    assert "Traceback" not in errors and "Warning" not in errors and "report" not in errors, errors


async def test_a_missing_ledger_gives_503_and_one_line_of_log(site, caplog):
    await site.serve()
    await record(site, row(run="r"))
    ledger = site.folder / "lanemeter.db"
    moved = ledger.rename(site.folder / "moved.db")
    for _ in range(2):
        assert "Its log says why" in (await visit(site, "/lanemeter/", 503)).text
    assert (await site.get("/lanemeter/report")).error["code"] == "ledger_unavailable"
    moved.rename(ledger)
    assert "$0.10" in (await visit(site, "/lanemeter/")).text
    (line,) = [message for message in caplog.messages if "a report failed" in message]
    assert "lanemeter.db" in line


async def test_a_worker_outlasts_an_outage_of_postgresql(site, postgres):
    site.configure(f"ledger = {json.dumps(postgres.new_schema())}")
    proxy = await site.spawn()
    await site.call(run="r")
    await visit(site, "/lanemeter/?run=r")
    before = workers_of(proxy)
    postgres.stop()
    try:
        await visit(site, "/lanemeter/?run=r", 503)
    finally:
        postgres.start()
    assert "a report failed: cannot" in site.log
    assert "Total $0.10" in (await visit(site, "/lanemeter/?run=r")).text
    assert workers_of(proxy) == before and "Traceback" not in site.log


async def test_a_large_answer_arrives_whole(site):
    await site.serve()
    await record(site, *(row(case=str(number)) for number in range(600)))
    reply = await site.get("/lanemeter/report?by=case")
    assert len(reply.json["groups"]) == 600 and len(reply.body) > 3 * 2**16


def held_report(context, folder, name):
    """Add a letter to the file `started`, and answer with it once the file `released` exists."""
    with (folder / "started").open("a") as started:
        started.write(name)
    while not (folder / "released").exists():
        time.sleep(0.01)
    return name.encode()


def held_view(context, page):
    return held_report(context, Path(context.config.ledger).parent, page.get("find"))


def own_pid(context):
    return b"%d" % os.getpid()


def faulty_report(context):
    raise KeyError("a bug")


def started(site):
    path = site.folder / "started"
    return path.read_text() if path.exists() else ""


def stays():
    return False


@pytest.fixture
async def pool(site, monkeypatch):
    monkeypatch.setattr(worker, "_CLIENT_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(worker, "MAX_WORKERS", 1)
    await site.serve()
    with closing(worker.WorkerPool(load_config(site.config), load_catalogue())) as workers:
        yield workers
        (site.folder / "released").touch()


async def test_equal_reports_share_an_answer_and_the_queue_is_in_order_and_bounded(site, pool, monkeypatch):
    monkeypatch.setattr(worker, "MAX_JOBS", 3)
    reports = [partial(held_report, folder=site.folder, name=name) for name in "abacd"]
    waiting = [asyncio.create_task(pool.run(report, stays)) for report in reports]
    with pytest.raises(LedgerError, match="3 other reports"):
        await waiting.pop()
    (site.folder / "released").touch()
    assert await asyncio.gather(*waiting) == [[b"a"], [b"b"], [b"a"], [b"c"]]
    assert started(site) == "abc"


def held_totals(context, query):
    """Read the ledger, and answer with its number of calls once the file `released` exists."""
    calls = len(list(context.ledger.calls(Selection())))
    held_report(context, Path(context.config.ledger).parent, "a")
    return b"%d" % calls


async def test_the_json_report_has_every_call_that_ended_before_it_was_asked_for(site, monkeypatch):
    monkeypatch.setattr("lanemeter.web.routes._report_json", held_totals)
    await site.serve()
    earlier = asyncio.create_task(site.get("/lanemeter/report"))
    try:
        await eventually(lambda: started(site) == "a")
        await site.call()
        later = asyncio.create_task(site.get("/lanemeter/report"))
        await eventually(lambda: started(site) == "aa", seconds=10)
    finally:
        (site.folder / "released").touch()
    assert [(await earlier).json, (await later).json] == [0, 1]


async def test_json_reports_wait_their_turn_however_many_there_are(site, monkeypatch):
    monkeypatch.setattr(worker, "MAX_JOBS", 1)
    await site.serve()
    replies = await asyncio.gather(*(site.get(f"/lanemeter/report?case={name}") for name in "abcdef"))
    assert {reply.status for reply in replies} == {200}


async def test_a_browser_that_leaves_makes_room_for_the_next(site, pool, monkeypatch):
    monkeypatch.setattr("lanemeter.web.routes._view_html", held_view)
    first = asyncio.create_task(site.get("/lanemeter/?find=a", headers=BROWSER))
    await eventually(lambda: started(site) == "a")
    first.cancel()
    second = asyncio.create_task(site.get("/lanemeter/?find=b", headers=BROWSER))
    await eventually(lambda: started(site) == "ab")
    assert (await site.call()).status == 200
    (site.folder / "released").touch()
    assert (await second).body == b"b"


async def test_a_bug_in_a_report_comes_back_with_its_traceback(pool):
    with pytest.raises(RuntimeError, match=r"(?s)faulty_report.*a bug"):
        await pool.run(faulty_report, stays)


async def test_a_worker_exits_when_it_is_idle_and_when_its_report_is_abandoned(site, pool, monkeypatch):
    monkeypatch.setattr(worker, "run_process", real_run_process)
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.2)
    (idle,) = await pool.run(own_pid, stays)
    await eventually(lambda: has_exited(int(idle)))

    monkeypatch.setattr(worker, "IDLE_SECONDS", 60)
    (killed,) = await pool.run(own_pid, stays)
    os.kill(int(killed), signal.SIGKILL)
    await eventually(lambda: not Path(f"/proc/{int(killed)}").exists())
    await asyncio.sleep(0.01)  # for the event loop to see its socket close

    (busy,) = await pool.run(own_pid, stays)
    with pytest.raises(UserError, match="client left"):
        await pool.run(partial(held_report, folder=site.folder, name="a"), lambda: started(site) == "a")
    await eventually(lambda: has_exited(int(busy)))
