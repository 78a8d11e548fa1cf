"""Real harnesses under `--stop-early`, for a candidate that passes and for one that fails."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from optin.provider import WEAK_MODEL
from optin.sweeps import EVALS, answer, sweep
from rig import LANEMETER

pytestmark = [pytest.mark.optin, pytest.mark.isolated]
ENVIRONMENT = "inspect"

SAMPLES = 120
STRONG_MODEL = "gpt-4o"
GATE = ("--against", "base", "--fail-score-below", "-0.05", "--stop-early")
BOTH_VERDICTS = pytest.mark.parametrize(
    ("baseline", "candidate", "status"),
    [(WEAK_MODEL, STRONG_MODEL, 0), (STRONG_MODEL, WEAK_MODEL, 1)],
    ids=["pass", "fail"],
)


async def stopped_sweep(site, status, *words, cases=SAMPLES):
    stopped = await sweep(site, "new", *GATE, *words)
    verdict = stopped.receipt["verdict"]
    assert (stopped.status, verdict["passes"], verdict["stopped_early"]) == (status, status == 0, True)
    served = {row.case for row in stopped.rows if row.outcome == "ok"}
    assert served == stopped.scores.keys() == stopped.reports.keys()  # all that started were scored, and no other
    assert len(served) < cases == stopped.expected_cases
    assert not re.search("lanemeter: (cannot follow|calls may|a report|a score)", stopped.errors)
    turned_away = sum(row.outcome == "refused" for row in stopped.rows)
    print("MEASURED verdict on", verdict["cases"], "ran", len(served), "of", cases, "turned away", turned_away)
    return stopped


async def finish(site, stopped, cases=SAMPLES):
    """Run the receipt's command. Return its status, and the cases that it ran."""
    [resume] = re.findall(r"^  (lanemeter run .*)", stopped.errors, re.MULTILINE)
    site.env["PATH"] = os.pathsep.join([str(Path(LANEMETER).parent), os.environ["PATH"]])
    status, output, errors = await site.execute("sh", "-c", resume)
    print(resume, output[-2000:], errors[-4000:])
    receipt = await answer(site, "receipt", "new")
    assert (receipt["total"]["score"]["scored"], receipt["total"]["score_is_complete"]) == (cases, True)
    assert (receipt["verdict"]["passes"], receipt["verdict"]["stopped_early"]) == (stopped.status == 0, False)
    earlier = {row.id for row in stopped.rows}
    return status, {row.case for row in await site.rows(run="new") if row.id not in earlier}


@pytest.fixture
def inspect(sealed, programs):
    shutil.copy(EVALS / "inspect_task.py", sealed.folder)

    def command(model, *words, verb="eval", logs="logs", count=SAMPLES):
        options = f"--model openai/{model} -T count={count} --log-dir {logs} --log-format json --display plain"
        return ("--", programs / "inspect", verb, "inspect_task.py", *options.split(), "--max-samples", "8", *words)

    return command


def logged_samples(site):
    logs = [json.loads(path.read_text()) for path in (site.folder / "logs").glob("2*.json")]
    assert {log["status"] for log in logs} == {"success"}
    return [sample for log in logs for sample in log.get("samples") or ()]


@BOTH_VERDICTS
async def test_inspect_ends_with_a_clean_log_and_a_retry_runs_the_rest(sealed, inspect, baseline, candidate, status):
    await sweep(sealed, "base", *inspect(baseline, logs="base"))
    shuffle = ("--sample-shuffle", "1") if status else ()
    stopped = await stopped_sweep(sealed, status, *inspect(candidate, *shuffle))
    samples = logged_samples(sealed)
    assert {f"refunds/{sample['id']}" for sample in samples} == stopped.scores.keys()
    assert not any(sample.get("error") for sample in samples)
    assert not re.search("Sample error|had errors", stopped.output + stopped.errors)
    assert ("To shuffle them: --sample-shuffle" in " ".join(stopped.errors.split())) is not bool(shuffle)

    final_status, run_later = await finish(sealed, stopped)
    assert final_status == status
    assert run_later.isdisjoint(stopped.scores)


async def test_an_inspect_set_does_not_retry_what_was_stopped_until_it_is_run_again(sealed, inspect):
    (sealed.folder / "more.py").write_text((EVALS / "inspect_task.py").read_text().replace("def refunds", "def more"))
    options = ("more.py", "--max-tasks", "1", "--retry-on-error=1", "--score-on-error", "--retry-wait", "1")
    await sweep(sealed, "base", *inspect(STRONG_MODEL, "more.py", logs="base", count=80))
    stopped = await stopped_sweep(sealed, 1, *inspect(WEAK_MODEL, *options, verb="eval-set", count=80), cases=160)
    samples = logged_samples(sealed)
    assert len(samples) == len(stopped.scores) and not any(sample.get("error") for sample in samples)
    _, run_later = await finish(sealed, stopped, cases=160)
    assert run_later.isdisjoint(stopped.scores)


@BOTH_VERDICTS
@pytest.mark.parametrize("workers", ["0", "3"])
async def test_pytest_skips_the_rest(sealed, baseline, candidate, status, workers):
    shutil.copy(EVALS / "pytest_eval.py", sealed.folder)
    command = (
        "--lane",
        "agent",
        "--",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=no",
        "pytest_eval.py",
        "-n",
        workers,
    )
    sealed.env |= {"ORDERS": str(SAMPLES), "MODEL": baseline}
    await sweep(sealed, "base", *command)
    sealed.env["MODEL"] = candidate
    stopped = await stopped_sweep(sealed, status, *command)
    passed = int(sum(stopped.scores.values()))
    assert (
        f"{len(stopped.scores) - passed} failed, {passed} passed, {SAMPLES - len(stopped.scores)} skipped"
        in stopped.output
    )
    await finish(sealed, stopped)
