"""What each command prints, on the ledger in ledger.sql."""

import re
import shlex

import pytest

from golden.transcripts import check
from lanemeter.reports import watch

ODD_RUN = shlex.quote("<b>café & co")

COMMANDS = {
    "report": [
        "report",
        *(f"report --by {key}" for key in ("model", "provider", "run", "key", "day", "tag:arm")),
        "report --by case --run baseline",
        "report --by run,lane,model --sort cost --top 5",
        "report --lane judge --since 2025-06-03 --until 2025-06-04T09:30",
        "report --run cut --format json",
        "report --by run,lane --format csv",
        f"report --run {ODD_RUN} --by case --format csv",
        "report --since 2h",
        "report --by model --reprice",
        "report --run misc --by model --prices prices.toml",
        "report --run misc --by model --as-provider openai",
        "report --run baseline --no-cache-discount",
        "report --by colour",
        "report --since yesterdayish",
        "report --run baselin",
        "report --ledger absent.db",
        "report --config bad.toml",
        "report --format xml",
    ],
    "report_html": ["report --format html", "report --run cut --format html"],
    "calls": [
        "calls",
        "calls --run misc --format jsonl",
        "calls --run troubled --format csv",
        f"calls --run {ODD_RUN} --case =1+1 --format csv",
    ],
    "cases": [
        "cases",
        "cases --run baseline --top 2 --solved-at 0.5 --format json",
        "cases --format csv",
        "cases --top 0",
    ],
    "runs": ["runs", "runs --format json", "runs --since 2025-06-04 --solved-at 0.5 --format csv"],
    "receipt": [
        *(f"receipt {run}" for run in ("baseline", "candidate", "cut", "troubled", "misc", ODD_RUN)),
        "receipt baseline --solved-at 0.5 --format json",
        "receipt cut --format json",
        "receipt troubled --format json",
        "receipt nowhere",
    ],
    "markdown": [
        *(f"receipt {run} --format markdown" for run in ("baseline", "troubled", ODD_RUN)),
        "compare candidate baseline --fail-above 10% --fail-score-below 0.9 --format markdown",
    ],
    "compare": [
        "compare baseline candidate",
        "compare baseline candidate --fail-above 10% --fail-score-below -0.05 --format json",
        "compare candidate baseline --fail-above 10% --fail-score-below 0.9",
        "compare baseline candidate --lane judge --fail-above 50%",
        "compare baseline cut --fail-above 10%",
        "compare long short --tag arm",
        "compare baseline misc",
        "compare baseline candidate --fail-above lots",
    ],
    "forecast": [
        "forecast baseline --cases 100",
        "forecast candidate --cases 50 --format json",
        "forecast troubled --cases 20",
        "forecast misc --cases 10",
        "forecast baseline --usd 20",
        "forecast troubled --usd 20",
        "forecast baseline",
    ],
    "budget_list": [
        "budget list",
        "budget list --run cut",
        "budget list --run cut --format json",
        "budget list --since 2025-06-01",
    ],
    "reconcile": [
        "reconcile openai_usage.csv openai_costs.csv",
        "reconcile openai_usage.csv openai_costs.csv --format json",
        "reconcile openai_costs.csv --tolerance 90%",
        "reconcile scores.csv",
    ],
    "export": [
        "export --format atif --run cut",
        "export --format atif --run troubled --lane judge",
        "export --format kiln --run troubled",
    ],
    "prices": [
        "prices show large",
        "prices show gpt-4o --provider openai",
        "prices show mystery",
        "prices update --from absent.json",
    ],
    "watch": ["watch --once", "watch --once --run cut"],
    "help": [
        "--help",
        "--version",
        "reprot",
        *(f"{name} --help" for name in ("serve", "run", "report", "calls", "cases", "watch", "runs", "receipt")),
        *(f"{name} --help" for name in ("compare", "forecast", "reconcile", "export")),
        *(f"budget {name} --help" for name in ("list", "add", "release")),
        *(f"{name} --help" for name in ("scores import", "prices show", "prices update")),
        *(f"ledger {name} --help" for name in ("copy", "migrate")),
    ],
    "budget_add": [
        "budget add cli:all-per-run 0.25 --run cut",
        "budget add cli:all-per-run -0.1 --run cut",
        "budget add agent-per-case -0.1 --run baseline --case task-1",
        "budget add daily 2Mtok",
        "budget add judge-per-run 5",
        "budget add nothing 5",
        "budget list --run cut",
    ],
    "budget_release": ["budget release", "budget release batch_open", "budget release batch_booked"],
    "scores": [
        "scores import scores.csv --run candidate",
        "scores import scores.jsonl --run candidate --keep-unmatched",
        "scores import bad_scores.csv --run candidate",
        "cases --run candidate",
    ],
    "ledger": [
        "ledger migrate --ledger old.db",
        "ledger migrate --ledger old.db",
        "runs --ledger old.db",
        "ledger copy old.db copy.db",
        "ledger copy lanemeter.db copy.db",
        "runs --ledger copy.db",
        "ledger copy absent.db copy.db",
    ],
    "run": [
        "run --name empty --no-adapters -- sh -c 'exit 7'",
        "run --budget judge=lots -- true",
        "serve --budget judge=5/fortnight",
    ],
}


# These start an event loop or a proxy, or read the terminal's width on import. The rest need no process of their own.
FORKED = ("help", "budget_add", "budget_release", "scores", "ledger", "run", "prices")


@pytest.fixture
def in_process(site, cli, monkeypatch):
    monkeypatch.chdir(site.folder)
    monkeypatch.setattr(watch, "_SECONDS_APART", 0.01)

    async def run(*words):
        for name, value in site.env.items():
            monkeypatch.setenv(name, value)
        return cli(*words)

    return run


async def entry(run, line):
    status, output, errors = await run(*shlex.split(line))
    if line == "budget release":
        output = without_ages(output)
    errors = f"[stderr]\n{errors}" if errors else ""
    return f"$ lanemeter {line}\n{output}{errors}[exit {status}]\n"


def without_ages(table):
    """An age grows, and its column with it."""
    table = re.sub(r"[\d,.]+ (d|h|days?)\b( \d+ (h|min)\b)?", "<age>", table)
    return re.sub(r"( {2}|─{2})[ ─]+", r"\1", table)


@pytest.mark.parametrize("name", COMMANDS)
async def test_a_command(site, old_ledger, in_process, name):
    """One at a time: some write, and forks that run at once can lose their exit status."""
    run = site.cli if name in FORKED else in_process
    check(site.folder, {name: [await entry(run, line) for line in COMMANDS[name]]})


async def test_a_narrow_terminal(site, in_process):
    site.env["COLUMNS"] = "60"
    lines = ["report --by run,model", "receipt troubled", "cases --run baseline"]
    check(site.folder, {"narrow": [await entry(in_process, line) for line in lines]})
