"""Real harnesses under `--stop-early`, for a candidate that passes and for one that fails."""

import json
import re
import shutil
import sys

import pytest

from optin.provider import WEAK_MODEL
from optin.sweeps import EVALS, finish_stopped, stopped_sweep, sweep

pytestmark = [pytest.mark.optin, pytest.mark.isolated]
ENVIRONMENT = "inspect"

SAMPLES = 120
STRONG_MODEL = "gpt-4o"
BOTH_VERDICTS = pytest.mark.parametrize(
    ("baseline", "candidate", "status"),
    [(WEAK_MODEL, STRONG_MODEL, 0), (STRONG_MODEL, WEAK_MODEL, 1)],
    ids=["pass", "fail"],
)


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
    stopped = await stopped_sweep(sealed, status, *inspect(candidate, *shuffle), cases=SAMPLES)
    samples = logged_samples(sealed)
    assert {f"refunds/{sample['id']}" for sample in samples} == stopped.scores.keys()
    assert not any(sample.get("error") for sample in samples)
    assert not re.search("Sample error|had errors", stopped.output + stopped.errors)
    assert ("To shuffle them: --sample-shuffle" in " ".join(stopped.errors.split())) is not bool(shuffle)

    final_status, run_later = await finish_stopped(sealed, stopped, SAMPLES)
    assert final_status == status
    assert run_later.isdisjoint(stopped.scores)


async def test_an_inspect_set_does_not_retry_what_was_stopped_until_it_is_run_again(sealed, inspect):
    (sealed.folder / "more.py").write_text((EVALS / "inspect_task.py").read_text().replace("def refunds", "def more"))
    options = ("more.py", "--max-tasks", "1", "--retry-on-error=1", "--score-on-error", "--retry-wait", "1")
    await sweep(sealed, "base", *inspect(STRONG_MODEL, "more.py", logs="base", count=80))
    stopped = await stopped_sweep(sealed, 1, *inspect(WEAK_MODEL, *options, verb="eval-set", count=80), cases=160)
    samples = logged_samples(sealed)
    assert len(samples) == len(stopped.scores) and not any(sample.get("error") for sample in samples)
    _, run_later = await finish_stopped(sealed, stopped, 160)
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
    stopped = await stopped_sweep(sealed, status, *command, cases=SAMPLES)
    passed = int(sum(stopped.scores.values()))
    assert (
        f"{len(stopped.scores) - passed} failed, {passed} passed, {SAMPLES - len(stopped.scores)} skipped"
        in stopped.output
    )
    await finish_stopped(sealed, stopped, SAMPLES)
